#!/bin/sh
# Runs this boot's script. Reboots if it passed and another follows, or else reports its status.
job=/mnt/.job
echo >>$job/boots
boot=$(wc -l <$job/boots)
bash -eu -o pipefail "$job/$boot.sh" >>$job/output 2>&1
status=$?
if [ $status -eq 0 ] && [ -e "$job/$((boot + 1)).sh" ]; then
  exec systemctl reboot
fi
echo $status >$job/status.new
mv $job/status.new $job/status
