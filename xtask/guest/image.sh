#!/bin/sh
# Builds the guests' disk and, for each kernel, its image and initrd. Runs as root.
# usage: image.sh OUT, where OUT/wheels holds the Python packages for /opt/mcp
set -eu
# shellcheck source=xtask/guest/common.sh
. "$(dirname "$0")/common.sh"

packages="$packages python3-venv python3-requests python3-setuptools python3-wheel gcc libc6-dev make xz-utils runc bubblewrap bpftool
  auditd socat tmux rpm grub2-common systemd-resolved libnss-resolve"

inside() {
  chroot "$root" env -i PATH=/usr/sbin:/usr/bin "$@"
}

add_kernel() {
  series=$1
  release=$2
  work=/var/tmp/kernel-$series
  mkdir -p "$root$work"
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
  pack_kernel "$series" "$root$work/tree"
  rm -r "${root:?}$work"
}

# The latest release of the series that match.
latest() {
  inside apt-cache pkgnames linux-image- | sed -En "s/^linux-image-($1\\.[0-9][-0-9.+deb]*-amd64)$/\\1/p" | sort -V | tail -1
}

mmdebstrap --quiet --variant=apt --skip=cleanup/apt/lists --dpkgopt=force-unsafe-io \
  --include="$(echo "$packages" | xargs)" bookworm "$root"
# The tests of systemd-resolved turn it on themselves.
sed -i 's/^hosts:.*/hosts: files dns/' "$root/etc/nsswitch.conf"
cp --remove-destination /etc/resolv.conf "$root/etc/"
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

inside systemctl --quiet disable ssh.service auditd.service systemd-resolved.service
write_disk
