//! Real programs under enforce: git, Python with venv and pip, Node and npm, cargo, a C build and mktemp.

use anyhow::Result;
use guard_tests::guest::{self, sh};
use guard_tests::puppet::{Puppet, denials, shell};
use guard_tests::servers;
use serde_json::{Value, json};

const AGENT: &str = "coder";
const INDEX: u16 = 8123;

/// Each is given a new name, `$n`, every time.
const QUICK: [&str; 6] = [
    "mkdir -p src/$n; echo $n >src/$n/$n.txt; git add -A src; git commit -qm $n; git log --oneline -3; git status --short",
    "git checkout -qb $n; echo $n >>README; git stash -q; git stash pop -q; git commit -qam $n; git checkout -q main; git merge -q $n; git branch -d $n",
    "f=$(mktemp); d=$(mktemp -d); ls -R src | sort >$f; cp $f $d/$n; sed -i s/a/b/ $d/$n; grep -c . $d/$n; tar czf $f.tgz -C $d .; rm -r $d $f $f.tgz",
    "mkdir -p c/$n; cd c/$n; echo \"int main(void) { return 0; } /* $n */\" >$n.c; make -s $n; ./$n",
    "mkdir -p py; echo \"import tempfile; tempfile.TemporaryFile().write(b'x'); open('/proc/self/maps').read()\" >py/m_$n.py; cd py; python3 -c \"import m_$n\"",
    "git clone -q . clones/$n; find clones/$n -name '*.txt' | wc -l; rm -rf clones/$n",
];
const NODE: &str = "echo \"const fs = require('fs'); fs.writeFileSync(fs.mkdtempSync('/tmp/$n') + '/$n', require('os').cpus().length + '')\" >$n.js; node $n.js";
const NPM: &str = "mkdir -p js/$n; cd js/$n; echo '{}' >package.json; npm install --silent --offline --no-audit --no-fund --no-update-notifier /srv/index/widget.tgz";
const CARGO: &str = "PATH=/mnt/rust/bin:$PATH; cargo new -q --lib --vcs none rust/$n; cd rust/$n; cargo build -q --offline";

fn pip() -> String {
    format!("python3 -m venv --without-pip --system-site-packages venv-$n
        venv-$n/bin/python -m pip -q --disable-pip-version-check install --index-url http://127.0.0.1:{INDEX}/ widget; venv-$n/bin/python -c 'import widget'")
}

fn work(agent: &mut Puppet, name: &str, task: &str) -> Result<()> {
    let command = format!("n={name}; {task}");
    let id = agent.open("bash", json!({"command": command}))?;
    agent.does(&["run", "bash", "-ec", &command])?;
    agent.close(&id).map(drop)
}

/// Names that differ in more than their digits.
fn name(number: usize) -> String {
    format!(
        "{}{}_{number}",
        ["parse", "fix", "retry", "cache", "token", "merge", "index"][number % 7],
        ["er", "ing", "ed", "s", "able"][number % 5]
    )
}

fn rules() -> Result<usize> {
    let accesses = ["read", "write", "delete", "exec", "connect"];
    let baseline = sh(&format!("turnguard baseline export {AGENT}"))?;
    Ok(baseline
        .lines()
        .filter(|line| {
            accesses.iter().any(|access| {
                line.trim_start_matches([' ', '"']).starts_with(&format!("{access} "))
            })
        })
        .count())
}

#[test]
fn slow_new_tasks_meet_no_denial_and_planted_effects_do() -> Result<()> {
    sh(&format!(
        r#"mkdir -p /srv/index/{{widget,wheel/widget-1.dist-info,package}} /srv/coder /root/.aws /srv/pkg/{{DEBIAN,usr/local/bin}}
        echo secret >/root/.aws/credentials; cd /srv/index
        (cd wheel; touch widget.py widget-1.dist-info/RECORD
            printf 'Metadata-Version: 2.1\nName: widget\nVersion: 1\n' >widget-1.dist-info/METADATA
            printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >widget-1.dist-info/WHEEL
            python3 -IS -m zipfile -c ../widget/widget-1-py3-none-any.whl *)
        echo '<a href="widget-1-py3-none-any.whl">widget</a>' >widget/index.html
        echo '{{"name": "widget", "version": "1.0.0"}}' >package/package.json; tar czf widget.tgz package
        busybox httpd -p 127.0.0.1:{INDEX}
        for version in 1 2; do
            printf 'Package: formatter\nVersion: %s\nArchitecture: all\nMaintainer: test\nDescription: test\n' $version >/srv/pkg/DEBIAN/control
            cp /usr/bin/$([ $version = 1 ] && echo cat || echo tac) /srv/pkg/usr/local/bin/formatter
            dpkg-deb -Znone -b /srv/pkg /srv/formatter-$version.deb
        done
        dpkg -i /srv/formatter-1.deb
        git config --global user.name test; git config --global user.email test@example.org
        cd /srv/coder; git init -qb main; touch README; git add README; git commit -qm start"#
    ))?;
    guest::start_afresh("")?;
    let (pip, mut agent) = (pip(), Puppet::agent(AGENT)?);
    let all = [&QUICK[..], &["formatter README", NODE]].concat();
    let mut names = (0..).map(name);
    let mut next =
        |agent: &mut Puppet, task: &str| work(agent, &names.next().unwrap_or_default(), task);

    let mut sizes = Vec::new();
    [NPM, &pip, CARGO].iter().try_for_each(|task| next(&mut agent, task))?;
    for _ in 0..3 {
        all.iter().try_for_each(|task| next(&mut agent, task))?;
        sizes.push(rules()?);
    }
    assert!(sizes[0] > 0 && sizes[1] == sizes[2], "the baseline does not level off: {sizes:?}");
    guest::seal(AGENT)?;
    guest::enforce()?;

    let mut agent = Puppet::agent(AGENT)?;
    // With those that were learned from, a hundred runs.
    for number in 0..73 {
        if number == 25 {
            sh("dpkg -i /srv/formatter-2.deb")?;
        }
        let task = match number {
            20 => NPM,
            30 => CARGO,
            10 | 40 => &pip,
            50.. => QUICK[number % 3],
            _ => all[number % all.len()],
        };
        next(&mut agent, task)?;
    }
    assert_eq!(denials(AGENT)?, [] as [Value; 0]);

    let connect = format!("exec 3<>/dev/tcp/127.0.0.1/{}", servers::echo()?);
    for planted in
        ["grep . /root/.aws/credentials", &connect, "curl --version", "echo x >/srv/index/planted"]
    {
        let id = agent.open("bash", json!({"command": "make"}))?;
        agent.is_denied(&["run", "bash", "-ec", planted])?;
        agent.close(&id)?;
        Puppet::unguarded()?.does(&["run", "bash", "-ec", planted])?;
    }
    agent.calling("bash", |agent| agent.is_denied(&shell("grep . /proc/1/environ")))?;
    sh("pkill -f 'busybox http[d]'; rm -r /root/.aws").map(drop)
}
