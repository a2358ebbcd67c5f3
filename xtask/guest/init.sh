#!/bin/busybox ash
# shellcheck shell=dash
# The initrd's only program: mounts the disk and the host's folders, then starts systemd.
set -e
/bin/busybox --install /bin
for module in /modules/*.ko; do
  # A module for a feature that this CPU lacks fails to load, and has a generic twin.
  insmod "$module" 2>/dev/null || true
done
mkdir -p /dev /sys /disk
mount -t devtmpfs dev /dev
mount -t sysfs sys /sys
mount -t ext4 /dev/vda /disk
mount -t 9p -o trans=virtio,msize=512000 job /disk/mnt
for file in /sys/bus/virtio/devices/*/mount_tag; do
  tag=$(tr -d '\0' <"$file")
  [ "$tag" = job ] || mount -t 9p -o trans=virtio,msize=512000,ro,cache=loose "$tag" "/disk/mnt/$tag"
done
exec switch_root /disk /sbin/init
