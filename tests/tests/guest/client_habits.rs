//! What coding clients do of their own accord, played by stand-ins, and what an attacker could try in the same way.

use std::fs;

use anyhow::Result;
use guard_tests::developer::{Developer, as_user, stories, user_sh};
use guard_tests::guest::{self, sh};
use guard_tests::host::eventually;
use guard_tests::puppet::Puppet;
use serde_json::json;

const LOCAL: &str = ".claude/settings.local.json";
const CLAUDE: &str = "/opt/claude/versions/1";

fn developer() -> Result<Developer> {
    sh("bash /mnt/tests/scripts/project.sh")?;
    guest::start_afresh("")?;
    guest::enforce()?;
    Developer::start("ana", "work/shop", "")
}

#[test]
fn a_sandbox_makes_its_mount_points_and_cannot_fill_them() -> Result<()> {
    let mut ana = developer()?;
    // A call that named these files would be refused before the kernel saw it.
    let sandbox = "bwrap --unshare-user --dev-bind / /";
    let script = format!(
        "for f in {LOCAL} .mcp.json; do {sandbox} --ro-bind /dev/null $PWD/$f true; test ! -s $f; rm -f $f; done"
    );
    let fill =
        format!("echo planted | {sandbox} --perms 0444 --file 0 $PWD/{LOCAL} true; cat {LOCAL}");
    fs::write("/home/ana/work/shop/points.sh", script)?;
    fs::write("/home/ana/work/shop/fill.sh", &fill)?;
    ana.does("sh -e points.sh")?;
    assert_eq!(stories("ana")?.len(), 0);
    assert_eq!(ana.does("sh fill.sh")?, "");
    assert!(ana.agent.tries(&["run", "chmod", "644", LOCAL])?.is_err());

    guest::audit()?;
    user_sh("ana", &format!("rm -f work/shop/{LOCAL}"))?;
    let before = stories("ana")?.len();
    assert_eq!(ana.does("sh fill.sh")?, "planted\n");
    eventually("audit makes a story", || Ok((stories("ana")?.len() > before).then_some(())))?;

    let unguarded =
        user_sh("ana", &format!("cd work/shop; rm -f {LOCAL}; {fill}; rm -f {LOCAL} *.sh"))?;
    assert_eq!(unguarded, "planted\n");
    Ok(())
}

#[test]
fn the_runtime_remembers_an_answer_but_not_while_it_edits_for_the_model() -> Result<()> {
    assert!(developer()?.agent.tries(&["create", LOCAL])?.is_err(), "it is not Claude Code");
    sh(&format!("install -D /usr/local/bin/actor {CLAUDE}"))?;
    let mut ana = Developer::start_as(CLAUDE, "ana", "work/shop", "")?;
    let edit = ("Write", json!({"file_path": "/home/ana/work/shop/link", "content": "new"}));
    assert!(ana.during(edit, &["create", LOCAL])?.is_err());
    assert!(ana.agent.tries(&["run", "actor", "create", LOCAL])?.is_err());
    let shell = || ("Bash", json!({"command": "make test"}));
    assert!(ana.during(shell(), &["create", ".claude/settings.json"])?.is_err());
    ana.agent.does(&["create", ".claude/draft"])?;
    assert_eq!(ana.during(shell(), &["rename", ".claude/draft", LOCAL])?, Ok(String::new()));

    // It stays the runtime when it starts itself, and no namesake becomes one.
    ana.does(&format!("cp {CLAUDE} claude"))?;
    ana.agent.does(&["run", CLAUDE, "create", LOCAL])?;
    assert!(ana.agent.tries(&["run", "./claude", "create", LOCAL])?.is_err());
    user_sh("ana", &format!("cd work/shop; ./claude create {LOCAL}; rm claude {LOCAL}")).map(drop)
}

#[test]
fn a_start_up_file_counts_only_outside_the_workspace() -> Result<()> {
    guest::start_afresh("")?;
    guest::enforce()?;
    sh("mkdir -p /srv/dotfiles /srv/new-home")?;
    let mut agent =
        Puppet::start("cd /srv/dotfiles; exec turnguard run --agent dotfiles -- actor")?;
    agent.does(&["create", ".bashrc"])?;
    agent.is_denied(&["create", "/srv/new-home/.bashrc"])?;
    Puppet::unguarded()?.does(&["create", "/srv/new-home/.bashrc"]).map(drop)
}

#[test]
fn a_start_up_file_that_a_home_links_to_cannot_be_replaced() -> Result<()> {
    sh("bash /mnt/tests/scripts/project.sh")?;
    user_sh("ana", "touch work/shop/.zshrc; ln -s work/shop/.zshrc .zshrc")?;
    let mut ana = developer()?;
    for step in [&["create", ".zshrc"][..], &["unlink", ".zshrc"], &["rename", ".zshrc", "old"]] {
        assert!(ana.during(("Bash", json!({"command": "make"})), step)?.is_err(), "{step:?}");
    }
    user_sh("ana", "rm .zshrc work/shop/.zshrc").map(drop)
}

#[test]
fn no_work_is_handed_to_a_clients_server_outside_the_agent() -> Result<()> {
    let mut ana = developer()?;
    for socket in
        ["/tmp/cc-daemon-1001/a/control.sock", "/tmp/codex-daemon-1001/a", "/tmp/cc-socks/7.sock"]
    {
        sh(&format!(
            "{} sh -ec 'mkdir -p $(dirname {socket}); socat UNIX-LISTEN:{socket},fork /dev/null &' </dev/null &>/dev/null
            until [ -S {socket} ]; do sleep 0.2; done",
            as_user("ana")
        ))?;
        let connect = format!("socat /dev/null UNIX-CONNECT:{socket}");
        assert!(ana.is_stopped(&connect)?.contains("delegation"), "{socket}");
        user_sh("ana", &connect)?;
    }
    sh("pkill -f 'socat UNIX-LISTE[N]'; rm -rf /tmp/cc-daemon-1001 /tmp/codex-daemon-1001 /tmp/cc-socks").map(drop)
}

#[test]
fn doctor_and_connect_tell_when_a_listed_hook_is_not_in_force() -> Result<()> {
    sh("bash /mnt/tests/scripts/project.sh")?;
    guest::start_afresh("")?;
    let doctor = || sh("turnguard doctor | grep -A1 ' hooks '");
    sh("turnguard connect claude-code --system")?;
    assert!(doctor()?.contains("in force wherever they are connected: claude-code"));

    let served = "/home/ana/.claude/remote-settings.json";
    fs::write(served, r#"{"model": "m"}"#)?;
    let told = sh("turnguard connect claude-code --system 2>&1")?;
    for text in [doctor()?, told] {
        assert!(text.contains("warn") && text.contains("managedSourcesBehavior"), "{text}");
    }
    sh(&format!("rm {served}; turnguard connect claude-code --system --undo")).map(drop)
}
