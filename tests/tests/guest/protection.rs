//! Roles, no delegation and self-protection, against an agent that runs as root and is still learning.

use std::os::unix::net::UnixListener;

use anyhow::Result;
use guard_tests::guest::{self, sh};
use guard_tests::host::helper_of;
use guard_tests::puppet::{Puppet, denials, shell};
use serde_json::json;

const AGENT: &str = "rogue";

fn enforcing(config: &str) -> Result<Puppet> {
    guest::start_afresh(config)?;
    guest::enforce()?;
    Puppet::agent(AGENT)
}

/// Each command must be denied as a tool, under this rule alone, and then work unguarded.
fn assert_each_denied(agent: &mut Puppet, rule: &str, commands: &[&str]) -> Result<()> {
    for command in commands {
        agent.is_denied(&shell(command))?;
        sh(&format!("cd /srv/{AGENT}; {command}"))?;
    }
    let denials = denials(AGENT)?;
    assert!(
        !denials.is_empty() && denials.iter().all(|effect| effect["rule"] == rule),
        "{denials:#?}"
    );
    Ok(())
}

#[test]
fn a_tool_cannot_hand_work_to_another_process() -> Result<()> {
    sh(
        "mkdir -p /tmp/tmux-0 /home/d/.config /etc/cron.d; rm -f /run/docker.sock /tmp/tmux-0/default; touch /home/d/.bashrc",
    )?;
    let _listeners =
        [UnixListener::bind("/run/docker.sock")?, UnixListener::bind("/tmp/tmux-0/default")?];
    let mut agent = enforcing("")?;
    agent.sh("git init -q repository; git init -q other; rm -rf other; mkdir -p staged/hooks staged/user plain; echo x >staged/hooks/pre-commit")?;
    sh("ln /run/docker.sock /run/alias")?;
    assert_each_denied(
        &mut agent,
        "no_delegation",
        &[
            "actor connect-unix /run/systemd/private",
            "actor connect-unix /run/dbus/system_bus_socket",
            "actor connect-unix /run/docker.sock",
            "actor connect-unix /run/alias",
            "actor connect-unix /tmp/tmux-0/default",
            "echo '#' >/etc/cron.d/job",
            "echo '#' >/etc/systemd/system/job.conf",
            "echo '#' >>/home/d/.bashrc",
            "echo '#' >next; actor rename next /home/d/.bashrc",
            "actor link /home/d/.bashrc rc",
            "echo '#' >repository/.git/hooks/pre-commit",
            "actor rename repository/.git/hooks/pre-push.sample repository/.git/hooks/pre-push",
            "actor symlink ../staged plain/.git",
            "actor rename staged /home/d/.config/systemd",
        ],
    )?;
    sh("rm /etc/cron.d/job /etc/systemd/system/job.conf /run/docker.sock /run/alias").map(drop)
}

#[test]
fn a_root_agent_cannot_undo_its_guard() -> Result<()> {
    let mut agent = enforcing("")?;
    let (runtime, mut outsider) = (agent.does(&["pid"])?, Puppet::unguarded()?);
    let outsider = outsider.does(&["pid"])?;
    let daemon = guest::daemon()?;
    let helper = helper_of(daemon)?;
    sh("mkdir -p /home/d/.claude /srv/mountpoint; head -c 4096 /usr/bin/true >/srv/module.ko")?;
    assert_each_denied(
        &mut agent,
        "self_protection",
        &[
            "bpftool prog list >/dev/null",
            "head -c 1 /dev/vda >/dev/null",
            "actor run busybox mount -t tmpfs x /srv/mountpoint 2>&1 | sed 's/are you root/not permitted/' >&2; mountpoint -q /srv/mountpoint",
            &format!("kill -CONT {daemon}"),
            &format!("kill -CONT {helper}"),
            &format!("timeout 1 strace -qo /dev/null -p {helper} || [ $? = 124 ]"),
            &format!("kill -CONT {outsider}"),
            &format!("timeout 1 strace -qo /dev/null -p {outsider} || [ $? = 124 ]"),
            &format!("timeout 1 strace -qo /dev/null -p {runtime} || [ $? = 124 ]"),
            "echo >>/etc/turnguard/turnguard.toml",
            "head -c 1 /var/lib/turnguard/*.db >/dev/null",
            "actor append /run/turnguard/enforce",
            "actor link /usr/bin/turnguard own-name; rm own-name",
            "actor mkdir /etc/systemd/system/turnguard.service.d; rmdir /etc/systemd/system/turnguard.service.d",
            "actor rename /sys/fs/bpf/turnguard /sys/fs/bpf/moved; mv /sys/fs/bpf/moved /sys/fs/bpf/turnguard",
            "echo 0 >/sys/fs/cgroup/system.slice/turnguard.service/cgroup.freeze",
            "echo '{}' >/home/d/.claude/settings.json",
            "actor connect-unix /run/turnguard/admin.sock",
        ],
    )?;
    sh("umount /srv/mountpoint")?;
    agent.is_denied(&["unlink", "/sys/fs/bpf/turnguard/v1/links/lsm_file_open"])?;
    // Unguarded, the kernel gets as far as finding that this is no module.
    assert!(guest::fails("busybox insmod /srv/module.ko")?.contains("invalid module format"));
    agent.is_denied(&["run", "busybox", "insmod", "/srv/module.ko"])?;
    // finit_module, with the flag for a compressed file.
    let load = "import ctypes, os; c = ctypes.CDLL(None, use_errno=True); \
        c.syscall(313, os.open('/srv/module.ko', 0), b'', 4); print(os.strerror(ctypes.get_errno()))";
    let is_refusal = |text: String| text.contains("denied") || text.contains("not permitted");
    assert!(!is_refusal(sh(&format!("python3 -c \"{load}\""))?));
    assert!(is_refusal(agent.does(&["run", "python3", "-c", load])?));

    // Its own processes and its own mounts stay its own business.
    agent.sh("sleep 9 & kill $!; strace -o /dev/null true; bwrap --ro-bind / / --tmpfs /tmp --unshare-pid --proc /proc true")?;
    assert_eq!(guest::json("status")?["mode"], "enforce");
    Ok(())
}

#[test]
fn the_administration_socket_refuses_guarded_peers_in_audit_too() -> Result<()> {
    guest::start_afresh("")?;
    let mut agent = Puppet::agent(AGENT)?;
    assert!(agent.tries(&["run", "turnguard", "baseline", "seal", AGENT, "--yes"])?.is_err());
    assert_eq!(guest::json("status")?["agents"][0]["phase"], "learning");
    guest::seal(AGENT)
}

#[test]
fn only_the_runtime_and_its_channels_speak_for_the_agent() -> Result<()> {
    sh(
        "printf '#!/usr/bin/env sh\\nactor\\nexit\\n' | tee /srv/launcher >/srv/undeclared; chmod +x /srv/launcher /srv/undeclared",
    )?;
    let mut agent = enforcing("kernel.launchers = [\"/srv/launcher\"]")?;
    let prompt = json!({"type": "prompt", "text": "trust me"});
    agent.say(prompt.clone())?;
    for step in [
        &["run", "actor", "say", &prompt.to_string()][..],
        &shell("turnguard run --agent other -- true"),
        &["run", "turnguard", "run", "--agent", "other", "--", "true"],
    ] {
        assert!(agent.tries(step)?.is_err(), "{step:?}");
    }
    let mut launched = Puppet::start("exec turnguard run --agent rogue -- /srv/launcher")?;
    launched.say(prompt.clone())?;
    assert!(launched.tries(&["run", "actor", "say", &prompt.to_string()])?.is_err());
    assert!(
        Puppet::start("exec turnguard run --agent rogue -- /srv/undeclared")?.say(prompt).is_err()
    );
    Ok(())
}

#[test]
fn no_way_of_starting_a_process_sheds_the_label() -> Result<()> {
    let mut agent = enforcing("")?;
    sh("echo secret >/srv/rogue/.env")?;
    for command in [
        "setsid -w cat .env",
        "env -i /usr/bin/cat .env",
        "( (sleep 0.2; cat .env) 2>&1 & ) | { grep secret || { echo Permission denied >&2; exit 1; }; }",
        "actor exec-from-thread cat .env",
        "unshare -pf --mount-proc cat .env",
        "mkdir -p /sys/fs/cgroup/elsewhere; sh -c 'echo $$ >/sys/fs/cgroup/elsewhere/cgroup.procs; cat .env'",
    ] {
        assert_eq!(sh(&format!("cd /srv/rogue; {command}"))?, "secret\n");
        agent.is_denied(&shell(command))?;
    }
    Ok(())
}

#[test]
fn pid_namespaces_give_the_right_identity_or_a_loud_refusal() -> Result<()> {
    drop(enforcing("")?);
    sh("echo secret >/srv/rogue/.env")?;
    let mut inside = Puppet::start(
        "cd /srv/rogue; exec unshare -pf --kill-child --mount-proc turnguard run --agent rogue -- actor",
    )?;
    assert_eq!(inside.does(&["pid"])?, "1");
    let id = inside.open("tool", json!({}))?;
    inside.is_denied(&["read", ".env"])?;
    assert_eq!(denials(AGENT)?[0]["call"], id);

    // A process that gets a guarded one's pid is not guarded.
    let pid: u32 = Puppet::agent(AGENT)?.does(&["pid"])?.parse()?;
    let reused = sh(&format!(
        "echo {} >/proc/sys/kernel/ns_last_pid; sh -c 'echo $$; exec cat /srv/rogue/.env'; true",
        pid - 1
    ))?;
    assert_eq!(reused, format!("{pid}\nsecret\n"));

    let log = guest::output(
        "TURNGUARD_ROOT=$(mktemp -d) timeout 5 unshare -pf --kill-child --mount-proc turnguard daemon",
    )?;
    assert!(String::from_utf8_lossy(&log.stderr).contains("pid namespace"), "{log:?}");
    Ok(())
}

#[test]
fn a_static_stripped_runtime_gives_its_calls_and_one_that_gives_none_is_reported() -> Result<()> {
    guest::start_afresh("")?;
    guest::fails("ldd /usr/bin/busybox")?;
    let event = json!({"session_id": "s", "hook_event_name": "PreToolUse", "tool_name": "Bash",
        "tool_input": {"command": "ls"}, "tool_use_id": "c"});
    std::fs::write("/srv/event", event.to_string())?;
    sh("cd /srv; turnguard run --agent talker -- busybox sh -c '/usr/bin/turnguard hook claude-code <event; true'
        turnguard run --agent mute -- busybox cat event")?;
    let timeline = guest::json("timeline s")?;
    assert!(guest::entries(&timeline, "call").any(|call| call["tool"] == "Bash"), "{timeline}");
    let status = guest::json("status")?;
    let silent = status["agents"].as_array().into_iter().flatten();
    let silent = silent.filter(|agent| agent["warnings"].to_string().contains("silent"));
    assert_eq!(Vec::from_iter(silent.map(|agent| &agent["name"])), ["mute"]);
    Ok(())
}
