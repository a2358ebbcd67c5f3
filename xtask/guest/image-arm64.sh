#!/bin/sh
# Builds the arm64 guest's disk, kernel and initrd. Its programs cannot run here, so the packages are only unpacked, and
# this does the little that the tests need of their scripts.
set -eu
# shellcheck source=xtask/guest/common.sh
. "$(dirname "$0")/common.sh"

# shellcheck disable=SC2016 # The hooks are expanded by mmdebstrap's shell.
mmdebstrap --quiet --variant=extract --architectures=arm64 \
  --include='?essential' --include="$(echo "$packages passwd mawk linux-image-6.12-arm64" | xargs)" \
  --setup-hook='for name in bin lib sbin; do mkdir -p "$1/usr/$name"; ln -s "usr/$name" "$1/$name"; done' \
  --extract-hook='mkdir -p "$1/var/lib/dpkg/info"; for package in "$1"/var/cache/apt/archives/*.deb; do
    dpkg-deb --field "$package" Package Version Architecture Multi-Arch Maintainer Description
    printf "Status: install ok installed\n\n"; done >"$1/var/lib/dpkg/status"' \
  bookworm "$root"

sed -En 's/^Package: //p' "$root/var/lib/dpkg/status" | while read -r package; do
  touch "$root/var/lib/dpkg/info/$package.list"
done
pack_kernel arm64 "$root"

cd "$root"
cp usr/share/base-passwd/passwd.master etc/passwd
cp usr/share/base-passwd/group.master etc/group
echo 'sshd:*:100:65534::/run/sshd:/usr/sbin/nologin' >>etc/passwd
echo 'messagebus:*:101:65534::/nonexistent:/usr/sbin/nologin' >>etc/passwd
cp usr/share/libc-bin/nsswitch.conf etc/
touch etc/ssh/sshd_config
ln -s mawk usr/bin/awk
rm -rf var/run
ln -s /run var/run
mkdir -p mnt srv opt usr/local/bin
# With an id this is no first boot, which would turn on every unit and ask questions.
echo 0123456789abcdef0123456789abcdef >etc/machine-id
cd /
write_disk
