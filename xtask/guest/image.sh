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
  socat tmux rpm grub2-common libnss-extrausers"
modules="virtio_pci virtio_blk crc32c_generic ext4 9pnet_virtio 9p overlay btrfs loop dummy veth"

inside() {
  chroot "$root" env -i PATH=/usr/sbin:/usr/bin "$@"
}

# Takes one release of the kernel, and packs the modules that guests need into an initrd.
add_kernel() {
  series=$1
  release=$2
  work=/var/tmp/kernel-$series
  mkdir -p "$root$work/initrd/bin" "$root$work/initrd/modules" "$out/$series"
  parts=linux-image-$release
  # From Linux 6.19 the kernel and its modules are packages of their own.
  if inside apt-cache show "linux-binary-$release" >/dev/null 2>&1; then
    parts="linux-binary-$release linux-modules-$release"
  fi
  # shellcheck disable=SC2086 # The list is meant to be split.
  inside env -C "$work" apt-get -qq -o APT::Sandbox::User=root download $parts
  for part in "$root$work"/*.deb; do
    dpkg-deb --extract "$part" "$root$work/tree"
  done
  [ -d "$root$work/tree/lib" ] || ln -s usr/lib "$root$work/tree/lib"
  # Indexing the drivers of hardware that no guest has would take most of the time.
  all=$root$work/tree/lib/modules/$release/kernel
  find "$all/drivers" "$all/net" -mindepth 1 -maxdepth 1 ! -name virtio ! -name block ! -name net ! -name 9p -exec rm -r {} +
  rm -r "$all/sound" "$all"/drivers/net/*/
  inside depmod --basedir "$work/tree" "$release"
  order=100
  # shellcheck disable=SC2086 # The list is meant to be split.
  for module in $(inside modprobe -d "$work/tree" -S "$release" --all --show-depends $modules |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
    order=$((order + 1))
    inside xz --decompress --stdout --force "$module" >"$root$work/initrd/modules/$order.ko"
  done
  cp "$root/bin/busybox" "$root$work/initrd/bin/"
  install -m 755 "$here/init.sh" "$root$work/initrd/init"
  inside env -C "$work/initrd" sh -c 'find . | busybox cpio -o -H newc' >"$out/$series/initrd"
  cp "$(find "$root$work/tree" -type f -name 'vmlinuz*' | head -1)" "$out/$series/vmlinuz"
  rm -r "${root:?}$work"
}

# The latest release of the series that match.
latest() {
  inside apt-cache pkgnames linux-image- | sed -En "s/^linux-image-($1\\.[0-9][-0-9.+deb]*-amd64)$/\\1/p" | sort -V | tail -1
}

mmdebstrap --quiet --variant=apt --skip=cleanup/apt/lists --dpkgopt=force-unsafe-io \
  --include="$(echo "$packages" | xargs)" bookworm "$root"
add_kernel 6.1 "$(latest '6\.1')"
add_kernel 6.12 "$(latest '6\.12')"
sed -n '1s/ bookworm .*/ trixie-backports main/p' "$root/etc/apt/sources.list" >"$root/etc/apt/sources.list.d/new.list"
inside apt-get -qq update
add_kernel newest "$(latest '[0-9]+\.[0-9]+')"
# Backports drop a series in time. Only a run that asks for it should fail then.
if [ -n "$(latest '6\.18')" ]; then
  add_kernel 6.18 "$(latest '6\.18')"
fi
rm "$root/etc/apt/sources.list.d/new.list"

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
chmod -R a+rX "$out/disk" "$out"/6.* "$out/newest"
