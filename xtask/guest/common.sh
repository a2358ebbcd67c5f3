# shellcheck shell=sh
# What the guests' images share. Their scripts source this, and run as root with the output folder as their argument.
out=$1
here=$(dirname "$0")
root=$out/root
PATH=$PATH:/usr/sbin:/sbin
trap 'rm -rf --one-file-system "$root"' EXIT

# shellcheck disable=SC2034 # The sourcing script installs them.
packages="systemd systemd-sysv dbus kmod util-linux procps iproute2 jq strace curl git python3 python3-pip nodejs npm
  openssh-client openssh-server busybox-static btrfs-progs e2fsprogs libnss-extrausers"
modules="virtio_pci virtio_blk crc32c_generic ext4 9pnet_virtio 9p overlay btrfs loop dummy veth tcp_diag"

# Takes a kernel from its unpacked packages, and packs the modules that guests need into an initrd.
pack_kernel() {
  name=$1
  tree=$2
  initrd=$root/var/tmp/initrd
  mkdir -p "$initrd/bin" "$initrd/modules" "$out/$name"
  [ -d "$tree/lib" ] || ln -s usr/lib "$tree/lib"
  release=$(ls "$tree/lib/modules")
  # Indexing the drivers of hardware that no guest has would take most of the time.
  all=$tree/lib/modules/$release/kernel
  find "$all/drivers" "$all/net" -mindepth 1 -maxdepth 1 ! -name virtio ! -name block ! -name net ! -name 9p ! -name ipv4 -exec rm -r {} +
  rm -r "$all/sound" "$all"/drivers/net/*/
  depmod --basedir "$tree" "$release"
  order=100
  # shellcheck disable=SC2086 # The list is meant to be split.
  for module in $(modprobe -C /dev/null -d "$tree" -S "$release" --all --show-depends $modules |
    awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
    order=$((order + 1))
    xz --decompress --stdout --force "$module" >"$initrd/modules/$order.ko"
  done
  cp "$root/bin/busybox" "$initrd/bin/"
  install -m 755 "$here/init.sh" "$initrd/init"
  (cd "$initrd" && find . | cpio --quiet -o -H newc) >"$out/$name/initrd"
  cp "$(find "$tree" -type f -name 'vmlinuz*' | head -1)" "$out/$name/vmlinuz"
  chmod -R a+rX "${out:?}/$name"
  rm -r "$initrd" "$tree/lib/modules"
}

write_disk() {
  units=$root/etc/systemd/system
  mkdir -p "$units/multi-user.target.wants"
  cp "$here/job.service" "$units/"
  ln -s ../job.service "$units/multi-user.target.wants/"
  for unit in getty.target e2scrub_reap.service timers.target; do
    ln -s /dev/null "$units/$unit"
  done
  echo guest >"$root/etc/hostname"
  printf '127.0.0.1 localhost guest\n::1 localhost\n' >"$root/etc/hosts"
  rm -f "$root/etc/resolv.conf"
  echo 'nameserver 127.0.0.1' >"$root/etc/resolv.conf"
  # The tests refuse to run on a machine without this file.
  touch "$root/etc/turnguard-guest"
  mke2fs -q -t ext4 -d "$root" "$out/disk" 6G
  chmod a+r "$out/disk"
}
