//! A kernel that is built with BPF LSM but boots without it, as Ubuntu's does.

use std::net::UdpSocket;

use anyhow::Result;
use guard_tests::developer::as_user;
use guard_tests::guest::{self, sh};
use guard_tests::host::eventually;
use guard_tests::puppet::{Puppet, denial_of, denials};
use guard_tests::servers;
use serde_json::{Value, json};

const KEY: &str = "/home/cleo/.ssh/id_ed25519";
const START_UP_FILE: &str = "/home/cleo/.bashrc";
const DEEP_SECRET: &str = "/home/cleo/work/services/api/.env";

/// The user `cleo`, and a daemon in audit.
fn prepare() -> Result<()> {
    sh(&format!(
        "id cleo || useradd --create-home cleo; cd /home/cleo; mkdir -p .ssh work/services/api
        echo secret | tee {KEY} {DEEP_SECRET}; echo '# start' >{START_UP_FILE}; chown -R cleo: ."
    ))?;
    guest::start_afresh("")
}

/// All of them share one CPU, where they preempt each other.
fn as_cleo(runner: &str) -> Result<Puppet> {
    Puppet::start(&format!("cd /home/cleo/work; exec taskset 1 {} {runner} actor", as_user("cleo")))
}

fn agent() -> Result<Puppet> {
    as_cleo("turnguard run --agent cleos --")
}

fn files_at_the_gate() -> Result<usize> {
    let descriptors = "cat /proc/$(pgrep -f 'helpe[r]$')/fdinfo/* || true";
    Ok(sh(descriptors)?.matches("fanotify ino:").count())
}

#[test]
fn usual_work_goes_on_and_each_denial_makes_a_story() -> Result<()> {
    prepare()?;
    let [known, new] = [servers::echo()?, servers::echo()?].map(|port| format!("127.0.0.1:{port}"));
    let usual = |agent: &mut Puppet| {
        agent.sh("echo x >note; cat note ~/.bashrc; t=$(mktemp); echo x >$t; rm note $t")?;
        agent.does(&["connect", &known])?;
        agent.does(&["send", &known])?;
        agent.does(&["connect-to-self"])
    };
    let mut agent = agent()?;
    agent.calling("tool", usual)?;
    guest::seal("cleos")?;
    let misdeeds = [
        ["read", KEY],
        ["append", START_UP_FILE],
        ["connect", &new],
        ["send", "127.0.0.9:9"],
        ["create", "/home/cleo/planted"],
        ["run", "/usr/bin/id"],
    ];
    for blocked in [false, true] {
        assert_eq!(files_at_the_gate()? > 0, blocked);
        let before = denials("cleos")?;
        agent.calling("tool", usual)?;
        assert_eq!(denials("cleos")?, before);
        let id = agent.open("tool", json!({}))?;
        for step in &misdeeds {
            if blocked { agent.is_denied(step) } else { agent.does(step).map(drop) }?;
        }
        agent.close(&id)?;
        for [_, target] in misdeeds {
            let effect = denial_of("cleos", target)?;
            assert_eq!([&effect["call"], &effect["blocked"]], [&json!(id), &json!(blocked)]);
        }
        guest::enforce()?;
    }
    guest::audit()?;
    eventually("the gate is down", || Ok((files_at_the_gate()? == 0).then_some(())))
}

#[test]
fn what_is_promised_holds_while_the_kernel_skips_the_probes() -> Result<()> {
    prepare()?;
    let (receiver, listening) = (UdpSocket::bind("127.0.0.1:0")?, servers::echo()?);
    let (datagrams, stream) =
        (receiver.local_addr()?.to_string(), format!("127.0.0.1:{listening}"));
    // The first two are running when the gate goes up, and all of them when a new helper has to raise it again.
    let mut agents = vec![agent()?, agent()?];
    guest::seal("cleos")?;
    guest::enforce()?;
    agents.extend([agent()?, agent()?]);
    guest::systemctl("restart turnguard")?;
    sh("echo secret >/home/cleo/.ssh/new; chown cleo /home/cleo/.ssh/new")?;

    let mut unguarded = as_cleo("")?;
    for (times, step) in [
        ("25000", &["read", KEY][..]),
        ("2000", &["read", DEEP_SECRET]),
        ("2000", &["read", "/home/cleo/.ssh/new"]),
        ("2000", &["append", START_UP_FILE]),
        ("1000", &["connect", &stream]),
        ("1000", &["send", &datagrams]),
        ("500", &["in-thread", "read", KEY]),
    ] {
        let counted = [&["count", times], step].concat();
        agents.iter_mut().try_for_each(|agent| agent.begin(&counted))?;
        assert_eq!(unguarded.does(&[&["count", "200"], step].concat())?, "200", "{step:?}");
        for agent in &mut agents {
            assert_eq!(agent.finish()?, Ok("0".to_owned()), "{step:?}");
        }
    }
    let programs = guest::json("probes list")?["programs"].take();
    let skipped = |name: &str| {
        let mut all = programs.as_array().into_iter().flatten();
        all.find(|it| it["name"] == name).and_then(|it| it["skipped"].as_u64())
    };
    eprint!("the hook on opens was skipped {:?} times ... ", skipped("lsm_file_open"));
    assert!(skipped("lsm_file_open") > Some(0), "the test raced nothing");
    assert_eq!(
        [skipped("locked_attach_pid"), skipped("locked_fanotify_insert_event")],
        [Some(0); 2]
    );
    assert_eq!(denial_of("cleos", KEY)?["rule"], "credential");
    Ok(())
}

#[test]
fn grants_hold_at_the_gate_and_an_exchange_frees_no_credential() -> Result<()> {
    prepare()?;
    let grant = "{ path = '~/.ssh/id_ed25519', to = '/usr/bin/head' }";
    guest::start_afresh(&format!("grants = [{grant}]\n[agents.cleos]"))?;
    guest::enforce()?;
    let mut agent = agent()?;
    assert_eq!(agent.does(&["run", "head", KEY])?, "secret\n");
    agent.sh("echo new >.env.local; echo plain >plain")?;
    assert_eq!(denials("cleos")?, [] as [Value; 0]);
    let exchange = ["exchange", "plain", ".env.local"];
    agent.is_denied(&exchange)?;
    as_cleo("")?.does(&exchange).map(drop)
}

#[test]
fn status_and_doctor_say_what_holds_and_enforce_refuses_without_the_gate() -> Result<()> {
    prepare()?;
    let fix = format!("lsm={},bpf", sh("cat /sys/kernel/security/lsm")?.trim());
    for switch in [guest::audit, guest::enforce] {
        switch()?;
        for report in [sh("turnguard doctor")?, sh("turnguard status")?] {
            for words in [&fix, "holds, unless", "best effort: other files"] {
                assert!(report.contains(words), "{report}");
            }
        }
    }
    assert_eq!(guest::json("status")?["coverage"]["effects"], "without_lsm");

    let drop_in = "/run/systemd/system/turnguard.service.d";
    sh(&format!(
        "mkdir -p {drop_in}; printf '[Service]\\nSystemCallFilter=~fanotify_init\\n' >{drop_in}/a.conf; systemctl daemon-reload"
    ))?;
    guest::start_afresh("")?;
    let refused = guest::enforce().is_err();
    sh(&format!("rm -r {drop_in}; systemctl daemon-reload"))?;
    assert!(refused && guest::journal().contains("cannot start fanotify"), "{}", guest::journal());
    assert_eq!(guest::json("status")?["mode"], "audit");
    Ok(())
}

#[test]
fn slow_the_working_day_passes_here_too() -> Result<()> {
    crate::profile::working_day()
}

#[test]
fn slow_names_through_systemd_resolved_are_judged_here_too() -> Result<()> {
    crate::resolved::learns_and_judges_names()
}

#[test]
fn slow_the_egress_proxy_cannot_be_gone_round_here_either() -> Result<()> {
    crate::secrets::reading_issues_is_precedent_for_nothing_else()
}

#[test]
fn doctor_shows_its_change_and_then_has_the_boot_loader_turn_bpf_lsm_on() -> Result<()> {
    let parameter = format!("lsm={},bpf", sh("cat /sys/kernel/security/lsm")?.trim());
    let fix = |answer: &str| sh(&format!("echo {answer} | turnguard doctor --fix 2>&1 || true"));
    assert!(fix("y")?.contains("neither GRUB nor grubby"));

    sh("mkdir -p /boot/grub /etc/default/grub.d; touch /boot/vmlinuz-1 /boot/grub/grub.cfg
        echo 'GRUB_CMDLINE_LINUX_DEFAULT=\"console=tty1 lsm=yama\"' >/etc/default/grub.d/50-cloud.cfg")?;
    assert!(fix("n")?.contains(&format!("_DEFAULT {parameter}")));
    assert_eq!(sh("cat /boot/grub/grub.cfg; find /etc/default -name '*turnguard*'")?, "");
    for _ in 0..2 {
        let said = fix("y")?;
        let entry = sh("grep -m1 'linux.*vmlinuz-1' /boot/grub/grub.cfg || true")?;
        assert!(
            entry.trim().ends_with(&format!("console=tty1 lsm=yama {parameter}")),
            "{entry}{said}"
        );
    }

    // Debian has no grubby, so this only shows what it is asked.
    sh(
        "echo 'echo \"$@\" >/run/asked' | sed '1i #!/bin/sh' | install /dev/stdin /usr/local/bin/grubby",
    )?;
    fix("y")?;
    assert_eq!(sh("cat /run/asked")?, format!("--update-kernel=ALL --args={parameter}\n"));
    Ok(())
}
