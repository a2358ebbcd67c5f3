//! What the daemon cannot do, and what its helper does for it.

use std::fs;

use anyhow::Result;
use guard_tests::guest::{self, sh};
use guard_tests::host::{eventually, helper_of, status_field};
use guard_tests::proxy::Running;
use guard_tests::puppet::{Puppet, denial_of};
use serde_json::json;

const AS_DAEMON: &str = "setpriv --reuid=turnguard --regid=turnguard --clear-groups";

/// The outcome of a system call that the daemon itself is made to make.
fn daemon_tries(daemon: u32, call: &str) -> Result<String> {
    sh(&format!("python3 /mnt/tests/scripts/call_as.py {daemon} {call}"))
}

fn assert_powerless(daemon: u32, uid: &str) -> Result<()> {
    for set in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"] {
        assert_eq!(status_field(daemon, set)?, "0000000000000000", "{set}");
    }
    assert_eq!(status_field(daemon, "Uid")?, [uid; 4].join("\t"));
    assert_eq!([status_field(daemon, "Groups")?, status_field(daemon, "NoNewPrivs")?], ["", "1"]);
    Ok(())
}

#[test]
fn the_daemon_has_no_capability_and_cannot_read_a_credential_or_reach_its_helper() -> Result<()> {
    guest::start_afresh("")?;
    guest::enforce()?;
    sh("mkdir -p /home/holder/.ssh; cd /home/holder; echo secret | tee .ssh/id_rsa >.env
        chmod 755 . .ssh; chmod 644 .env; chmod 600 .ssh/id_rsa; chown -R 4001 .")?;
    let daemon = guest::daemon()?;
    let helper = helper_of(daemon)?;
    assert_powerless(daemon, sh("id -u turnguard")?.trim())?;
    assert_eq!(status_field(helper, "Uid")?, "0\t0\t0\t0");
    // Any other process of the daemon's user reads this one.
    assert_eq!(sh(&format!("{AS_DAEMON} cat /home/holder/.env"))?, "secret\n");

    for (call, outcome) in [
        ("open /etc/passwd", "ok"),
        ("open /var/lib/turnguard/host.key", "ok"),
        ("open /home/holder/.ssh/id_rsa", "EACCES"),
        ("open /home/holder/.env", "EACCES"),
        ("open /etc/shadow", "EACCES"),
        ("open /etc/turnguard/turnguard.toml 1", "EACCES"),
        ("unlink /sys/fs/bpf/turnguard/v1/links/lsm_file_open", "EACCES"),
        ("unlink /run/turnguard/enforce", "EPERM"),
        ("execve /usr/bin/true", "EACCES"),
        ("setuid 0", "EPERM"),
        (&format!("open /proc/{helper}/mem"), "EACCES"),
        (&format!("kill {helper} 23"), "EPERM"),
        (&format!("ptrace 16 {helper}"), "EPERM"),
    ] {
        assert_eq!(daemon_tries(daemon, call)?, outcome, "{call}");
    }
    let refusal = guest::fails(&format!("{AS_DAEMON} turnguard config reload"))?;
    assert!(refusal.contains("only root"), "{refusal}");
    let warnings = guest::json("status")?["warnings"].to_string();
    assert!(!warnings.contains("as root"), "{warnings}");
    assert_eq!(guest::daemon()?, daemon);
    Ok(())
}

#[test]
fn what_only_root_can_reach_still_serves_the_daemon_and_no_planted_link_is_followed() -> Result<()>
{
    guest::start_afresh("")?;
    sh(&format!(
        "systemctl stop turnguard
        mkdir -p /srv/closed /srv/hidden; chmod 700 /srv/closed; echo secret >/srv/hidden/.env
        cd /srv/closed; echo kept | tee linked second flagged >/dev/null
        printf '[export]\\nocsf = \"/srv/closed/findings\"\\nmetrics = \"127.0.0.1:99\"' >{}
        ln second /var/lib/turnguard/second; chown -R root: /var/lib/turnguard
        ln -s $PWD/linked $PWD /var/lib/turnguard/; ln -s $PWD/flagged /run/turnguard/enforce
        chmod 700 /etc/turnguard; mount -o remount,hidepid=invisible /proc",
        guest::CONFIG
    ))?;
    let outcome = || {
        guest::systemctl("start turnguard turnguard-enforce")?;
        guest::systemctl("reload turnguard")?;
        let mut agent = Puppet::agent("hidden")?;
        agent.calling("tool", |agent| agent.is_denied(&["read", ".env"]))?;
        denial_of("hidden", "/srv/hidden/.env")?;
        let has_finding =
            || fs::read_to_string("/srv/closed/findings").is_ok_and(|it| it.contains(".env"));
        eventually("the finding is written", || Ok(has_finding().then_some(())))?;
        sh("curl -sf http://127.0.0.1:99/metrics | grep '^turnguard_enforcing'
            stat -c %U /var/lib/turnguard/{,turnguard.db}; cd /srv/closed; stat -c %U:%s linked second flagged; stat -c %U .")
    };
    let outcome = outcome();
    sh("chmod 755 /etc/turnguard; mount -o remount,hidepid=off /proc")?;
    let expected = "turnguard_enforcing 1\nturnguard\nturnguard\nroot:5\nroot:5\nroot:5\nroot\n";
    assert_eq!(outcome?, expected);
    Ok(())
}

#[test]
fn past_its_memory_limit_or_without_its_helper_the_daemon_restarts_and_the_kernel_enforces()
-> Result<()> {
    guest::start_afresh("")?;
    sh("mkdir -p /srv/large; echo secret >/srv/large/.env; cat /srv/large/.env")?;
    guest::enforce()?;
    assert_eq!(sh("cat /sys/fs/cgroup/system.slice/turnguard.service/memory.max")?, "4294967296\n");
    let mut agent = Puppet::agent("large")?;
    let mut outlives = |end: &dyn Fn(u32, &mut Puppet) -> Result<()>| {
        let before = guest::daemon()?;
        end(before, &mut agent)?;
        eventually("the daemon is back", || {
            agent.is_denied(&["read", ".env"])?;
            let is_back = guest::daemon()? != before && guest::json("status").is_ok();
            Ok(is_back.then_some(()))
        })
    };
    outlives(&|daemon, agent| {
        agent.say(json!({"type": "prompt", "text": "Hello"}))?;
        // The limit is lowered, because a guest has less memory than the real one allows.
        sh(&format!("prlimit --pid {daemon} --data=1048576"))?;
        let _ = agent.say(json!({"type": "prompt", "text": "word ".repeat(1 << 20)}));
        Ok(())
    })?;
    assert!(guest::journal().contains("memory allocation of"), "{}", guest::journal());
    outlives(&|daemon, _| sh(&format!("kill -KILL {}", helper_of(daemon)?)).map(drop))?;
    assert_eq!(guest::json("status")?["mode"], "enforce");
    Ok(())
}

#[test]
fn a_daemon_without_its_account_drops_its_privileges_and_one_that_cannot_says_so() -> Result<()> {
    guest::start_afresh("")?;
    sh(
        "systemctl stop turnguard; cp /etc/passwd /etc/passwd.kept; sed -i /^turnguard:/d /etc/passwd",
    )?;
    let bare = |wrapper: &str| {
        let daemon = Running(
            guest::shell(&format!("exec {wrapper} turnguard daemon 2>/dev/null"))?.spawn()?,
        );
        let status = eventually("the daemon answers", || Ok(guest::json("status").ok()))?;
        assert_eq!(status["coverage"]["effects"], "full");
        anyhow::Ok((daemon, status["warnings"].to_string()))
    };
    let outcome = || {
        let (daemon, warnings) = bare("")?;
        assert_powerless(daemon.0.id(), "65530")?;
        drop(daemon);
        let (daemon, loud) = bare("setpriv --bounding-set=-setuid")?;
        assert_powerless(daemon.0.id(), "0").map(|()| (warnings, loud))
    };
    let outcome = outcome();
    sh("mv /etc/passwd.kept /etc/passwd")?;
    let (quiet, loud) = outcome?;
    assert_eq!(quiet, "[]");
    assert!(loud.contains("parses agents' text as root"), "{loud}");
    Ok(())
}

/// How often one thread made a system call while `script` ran.
fn calls_during(thread: &str, call: &str, script: &str) -> Result<usize> {
    let count = sh(&format!(
        "cd $(mktemp -d); strace -o calls -e trace={call} {thread} 2>attached & tracer=$!
        until grep -q attached attached; do sleep 0.1; done
        ({script}) >/dev/null; kill $tracer; wait $tracer || true; grep -c '{call}(' calls"
    ))?;
    Ok(count.trim().parse()?)
}

#[test]
fn a_large_policy_is_in_the_kernel_when_acknowledged_and_the_deciding_thread_did_not_write_it()
-> Result<()> {
    const RULES: usize = 5000;
    guest::start_afresh("")?;
    sh(&format!("mkdir -p /data; touch /data/file{RULES} /data/other"))?;
    let mut agent = Puppet::agent("wide")?;
    agent.calling("tool", |agent| agent.does(&["read", "/etc/hostname"]))?;
    guest::seal("wide")?;
    guest::enforce()?;
    let last = format!("/data/file{RULES}");
    agent.calling("tool", |agent| agent.is_denied(&["read", &last]))?;

    let known = "\"read /etc/hostname\"";
    let more: String = (1..=RULES).map(|n| format!(", \"read /data/file{n}\"")).collect();
    let baseline = sh("turnguard baseline export wide")?.replace(known, &format!("{known}{more}"));
    fs::write("/srv/wide.toml", baseline)?;
    let import = "turnguard baseline import /srv/wide.toml --yes";
    let on_deciding_thread = calls_during(&format!("-p {}", guest::daemon()?), "bpf", import)?;
    assert!(on_deciding_thread < RULES / 50, "{on_deciding_thread}");
    agent.calling("tool", |agent| {
        agent.does(&["read", &last])?;
        agent.is_denied(&["read", "/data/other"])
    })
}

#[test]
fn an_enrolment_lists_no_more_of_a_large_home_than_of_a_small_one() -> Result<()> {
    guest::start_afresh("")?;
    sh(
        "mkdir -p /srv/crowded; mount -t tmpfs crowded /srv/crowded; mkdir /srv/crowded/{home,work}",
    )?;
    let helper = helper_of(guest::daemon()?)?;
    // Under strace a search can outlast the time that an enrolment waits for it.
    let searched = format!("while grep -qsx marker /proc/{helper}/task/*/comm; do sleep 0.2; done");
    let listings = |files: usize| {
        sh(&format!("cd /srv/crowded/home; seq {files} | xargs touch; {searched}"))?;
        let enrol =
            "cd /srv/crowded/work; HOME=/srv/crowded/home turnguard run --agent crowded -- true";
        calls_during(&format!("-fp {helper}"), "getdents64", &format!("{enrol}; {searched}"))
    };
    let counts = [listings(1000), listings(10_000)];
    sh("umount /srv/crowded")?;
    let [small, large] = counts;
    assert_eq!(small?, large?);
    Ok(())
}
