#!/bin/sh
# Builds the guests' disk and, for each kernel, its image and initrd. Runs as root.
# usage: image.sh OUT, where OUT/wheels holds the Python packages for /opt/mcp
set -eu
out=$1
here=$(dirname "$0")
root=$out/root
trap 'rm -rf --one-file-system "$root"' EXIT

packages="systemd systemd-sysv dbus kmod xz-utils util-linux procps iproute2 jq strace curl git
  python3 python3-venv python3-pip python3-setuptools python3-wheel nodejs npm gcc libc6-dev make
  openssh-client openssh-server runc bubblewrap busybox-static btrfs-progs e2fsprogs bpftool auditd
  socat tmux"
modules="virtio_pci virtio_blk crc32c_generic ext4 9pnet_virtio 9p overlay btrfs loop dummy veth"

inside() {
  chroot "$root" env -i PATH=/usr/sbin:/usr/bin "$@"
}

# Takes the newest kernel of a series, and packs the modules that guests need into an initrd.
add_kernel() {
  series=$1
  release=$(inside apt-cache depends "$2" | sed -n 's/^ *Depends: linux-image-//p')
  work=/var/tmp/kernel
  mkdir -p "$root$work/initrd/bin" "$root$work/initrd/modules" "$out/$series"
  inside env -C $work apt-get -qq -o APT::Sandbox::User=root download "linux-image-$release"
  dpkg-deb --extract "$root$work"/*.deb "$root$work/tree"
  [ -d "$root$work/tree/lib" ] || ln -s usr/lib "$root$work/tree/lib"
  inside depmod --basedir $work/tree "$release"
  order=100
  # shellcheck disable=SC2086 # The list is meant to be split.
  for module in $(inside modprobe -d $work/tree -S "$release" --all --show-depends $modules |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
    order=$((order + 1))
    inside xz --decompress --stdout --force "$module" >"$root$work/initrd/modules/$order.ko"
  done
  cp "$root/bin/busybox" "$root$work/initrd/bin/"
  install -m 755 "$here/init.sh" "$root$work/initrd/init"
  inside env -C $work/initrd sh -c 'find . | busybox cpio -o -H newc' >"$out/$series/initrd"
  cp "$root$work/tree/boot/vmlinuz-$release" "$out/$series/vmlinuz"
  rm -r "${root:?}$work"
}

mmdebstrap --quiet --variant=apt --skip=cleanup/apt/lists --dpkgopt=force-unsafe-io \
  --include="$(echo "$packages" | xargs)" bookworm "$root"
add_kernel 6.1 linux-image-amd64
add_kernel 6.12 linux-image-6.12-amd64

cp -r "$out/wheels" "$root/var/tmp/wheels"
inside python3 -m venv /opt/mcp
inside sh -c '/opt/mcp/bin/pip install --quiet --no-index --no-cache-dir /var/tmp/wheels/*'
rm -r "$root/var/tmp/wheels" "$root/var/lib/apt/lists"

cp "$here/job.service" "$root/etc/systemd/system/"
inside systemctl --quiet enable job.service
inside systemctl --quiet disable ssh.service auditd.service
inside systemctl --quiet mask getty.target e2scrub_reap.service timers.target
echo guest >"$root/etc/hostname"
printf '127.0.0.1 localhost guest\n::1 localhost\n' >"$root/etc/hosts"
echo 'nameserver 127.0.0.1' >"$root/etc/resolv.conf"
# The tests refuse to run on a machine without this file.
touch "$root/etc/turnguard-guest"

mke2fs -q -t ext4 -d "$root" "$out/disk" 6G
chmod -R a+rX "$out/disk" "$out/6.1" "$out/6.12"
