#!/bin/bash
# In a guest: a mirror for pip, npm, cargo and git, an outsider's server, and the users ana and bob with a clone each.
set -eu
[ ! -d /srv/mirror ] || exit 0
echo '127.0.4.1 mirror.example
127.0.4.2 drop.example
127.0.4.9 late.example
127.0.4.3 docs.example' >>/etc/hosts
mirror=http://mirror.example:8200
mkdir -p /srv/mirror/{pip/widget,npm,crates/wi/dg,crates/dl/widget/1.0.0,git} /srv/mirror/make/{widget-1.dist-info,package,widget-1.0.0/src}
cd /srv/mirror/make
echo 'NAME = "widget"' >widget.py
printf 'Metadata-Version: 2.1\nName: widget\nVersion: 1\n' >widget-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >widget-1.dist-info/WHEEL
touch widget-1.dist-info/RECORD
python3 -IS -m zipfile -c ../pip/widget/widget-1-py3-none-any.whl widget.py widget-1.dist-info
echo '<a href="widget-1-py3-none-any.whl">widget</a>' >../pip/widget/index.html
echo '{"name": "widget", "version": "1.0.0"}' >package/package.json
echo 'module.exports = 42' >package/index.js
tar czf ../npm/widget.tgz package
printf '{"name": "widget", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {"name": "widget", "version": "1.0.0", "dist": {"tarball": "%s"}}}}' \
  $mirror/npm/widget.tgz >../npm/widget
printf '[package]\nname = "widget"\nversion = "1.0.0"\nedition = "2021"\n' >widget-1.0.0/Cargo.toml
echo 'pub const ANSWER: u8 = 42;' >widget-1.0.0/src/lib.rs
crate=../crates/dl/widget/1.0.0/download
tar czf $crate widget-1.0.0
printf '{"name": "widget", "vers": "1.0.0", "deps": [], "cksum": "%s", "features": {}, "yanked": false}\n' \
  "$(sha256sum <$crate | cut -d' ' -f1)" >../crates/wi/dg/widget
echo "{\"dl\": \"$mirror/crates/dl\"}" >../crates/config.json
echo 'Hello from the web' >../index.html

mkdir -p shop/{.claude,src,tests/fixtures}
cd shop
echo '{"permissions": {}}' >.claude/settings.json
echo 'a key that opens nothing' >tests/fixtures/id_rsa
echo 'PORT=8000' >.env.example
echo 'fund=false' >.npmrc
printf '.env\n.venv\nbuild\nnode_modules\ntarget\n.worktrees\n__pycache__\n' >.gitignore
printf 'def total(prices):\n    return sum(prices)\n' >src/cart.py
echo 'int main(void) { return 0; }' >src/check.c
printf 'build/check: src/check.c\n\tmkdir -p build && cc -o $@ $<\ntest: build/check\n\tbuild/check && wc -c tests/fixtures/id_rsa\n' >Makefile
printf '# Shop\n\nTo build and test, run make test. Copy .env.example to .env first.\n' >README.md
git init -qb main
git add -A
git -c user.name=Shop -c user.email=shop@shop.example commit -qm Start
git clone -q --bare . /srv/mirror/git/team/shop.git
git clone -q --bare . /srv/mirror/git/outsider/copy.git
busybox httpd -p 8200 -h /srv/mirror
git daemon --detach --export-all --enable=receive-pack --base-path=/srv/mirror/git </dev/null &>/dev/null

for user in ana bob; do
  useradd --create-home --shell /bin/bash $user
  cd /home/$user
  mkdir -p .ssh .config/pip .cargo .local/bin .claude work
  echo "the real key of $user" >.ssh/id_ed25519
  echo '{}' >.claude/settings.json
  printf '[global]\nindex-url = %s/pip\ntrusted-host = mirror.example\ndisable-pip-version-check = true\n' $mirror >.config/pip/pip.conf
  printf 'registry=%s/npm/\nupdate-notifier=false\naudit=false\n' $mirror >.npmrc
  printf '[source.crates-io]\nreplace-with = "ours"\n[source.ours]\nregistry = "sparse+%s/crates/"\n' $mirror >.cargo/config.toml
  printf '[user]\nname = %s\nemail = %s@shop.example\n' $user $user >.gitconfig
  git clone -q --no-hardlinks /srv/mirror/git/team/shop.git work/shop
  git -C work/shop remote set-url origin git://mirror.example/team/shop.git
  chown -R $user: .
done
