#!/bin/sh
# Makes the agents' image, with busybox and the tests' actor, as /srv/agent.tar and in Podman.
set -eu
[ ! -e /srv/agent.tar ] || exit 0
root=/srv/agent
mkdir -p $root/usr/bin $root/run $root/var $root/tmp $root/work $root/etc
ln -s usr/bin $root/bin
ln -s /run $root/var/run
cp /bin/busybox /usr/local/bin/actor $root/usr/bin/
chroot $root /usr/bin/busybox --install -s /usr/bin
# turnguard's own binary needs libm too.
{ ldd /usr/local/bin/actor; ldd /usr/bin/jq; } | grep -o '/[^ ]*' | sort -u | xargs cp --parents --target-directory $root
echo kept >$root/etc/shadow
tar -C $root -c . | podman import --quiet --change 'ENV PATH=/usr/bin' --change 'CMD ["sleep", "9999"]' - localhost/my-agent
podman save --quiet --output /srv/agent.tar localhost/my-agent
