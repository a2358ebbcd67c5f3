#!/bin/sh
# Builds the disk, kernel and initrd of the guest that is a Kubernetes node, and has Docker and Podman too.
set -eu
# shellcheck source=xtask/guest/common.sh
. "$(dirname "$0")/common.sh"

modules="$modules virtio_net"
mmdebstrap --quiet --variant=apt --skip=cleanup/apt/lists --dpkgopt=force-unsafe-io \
  --include="systemd systemd-sysv dbus kmod util-linux procps iproute2 jq busybox-static socat bpftool" \
  --include="apparmor ca-certificates runc containernetworking-plugins docker.io podman" bookworm "$root"
cp --remove-destination /etc/resolv.conf "$root/etc/"

# Unpacks a package into a folder of the guest.
unpack() {
  mkdir -p "$root/var/tmp/package"
  chroot "$root" env -i -C /var/tmp/package PATH=/usr/bin apt-get -qq -o APT::Sandbox::User=root download "$1"
  dpkg-deb --extract "$root"/var/tmp/package/*.deb "$root$2"
  rm -r "$root/var/tmp/package"
}

unpack "$(chroot "$root" apt-cache depends linux-image-6.12-amd64 | sed -n 's/.*Depends: //p' | head -1)" /var/tmp/kernel
# virtio_net needs this module, whose own folder is left out.
find "$root/var/tmp/kernel" -path '*/net/core/failover.ko*' -execdir cp {} ../../drivers/net/ \;
pack_kernel 6.12 "$root/var/tmp/kernel"
# Debian 12's containerd is older than NRI.
sed -n '1s/ bookworm .*/ trixie main/p' "$root/etc/apt/sources.list" >"$root/etc/apt/sources.list.d/new.list"
chroot "$root" apt-get -qq update
unpack containerd/trixie /var/tmp/containerd
cp "$root"/var/tmp/containerd/usr/bin/* "$root/usr/bin/"
rm -r "$root/var/tmp/kernel" "$root/var/tmp/containerd" "$root/var/lib/apt/lists"
chroot "$root" sh -c 'systemctl list-unit-files --no-legend "docker*" "podman*" "containerd*" "cni*" |
  cut -d" " -f1 | xargs systemctl --quiet disable'
write_disk
