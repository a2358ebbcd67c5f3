#!/bin/sh
# Runs each script that the tests leave in the shared folder, until they are done.
cd /mnt || exit
until [ -e "done" ]; do
  if [ -e next.sh ]; then
    mv next.sh current.sh
    (cd /root && bash -eu -o pipefail /mnt/current.sh) >output 2>&1 </dev/null
    echo $? >status.new
    mv status.new status
  fi
  sleep 0.5
done
