//! What a sealed baseline lets a call do.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};

use anyhow::Result;
use guard_tests::guest::{self, sh};
use guard_tests::puppet::{Puppet, denial_of, denials, shell};
use guard_tests::servers;
use serde_json::{Value, json};

const AGENT: &str = "worker";

/// Teaches a fresh agent, seals it and enforces.
fn sealed_after(lesson: impl FnOnce(&mut Puppet) -> Result<()>) -> Result<Puppet> {
    guest::start_afresh("")?;
    let mut agent = Puppet::agent(AGENT)?;
    lesson(&mut agent)?;
    guest::seal(AGENT)?;
    guest::enforce()?;
    Ok(agent)
}

fn baseline() -> Result<String> {
    sh(&format!("turnguard baseline export {AGENT}"))
}

#[test]
fn each_kind_of_effect_needs_its_own_precedent() -> Result<()> {
    sh(
        "rm -rf /srv/data; mkdir -p /srv/data/folder; cd /srv/data; touch readable writable a b c d e",
    )?;
    let _sockets = (
        UnixListener::bind("/srv/data/stream")?,
        UnixDatagram::bind("/srv/data/datagram")?,
        UnixListener::bind_addr(&SocketAddr::from_abstract_name("abstract")?)?,
    );
    let (known, port) = (servers::echo()?, servers::echo()?);
    let usual = |agent: &mut Puppet| {
        agent.calling("tool", |agent| {
            agent.does(&["read", "/srv/data/readable"])?;
            agent.does(&["append", "/srv/data/writable"])?;
            agent.does(&["create", "own"])?;
            agent.does(&["read", "/usr/bin/true"])?;
            agent.does(&["connect", &format!("127.0.0.1:{known}")])?;
            agent.does(&["connect-to-self"])?;
            agent.sh("/usr/bin/truncate -s 0 own; python3 -IS -c pass").map(drop)
        })
    };
    let mut agent = sealed_after(usual)?;
    usual(&mut Puppet::agent(AGENT)?)?;
    assert_eq!(denials(AGENT)?, [] as [Value; 0]);

    let (v4, v6, mapped) = (
        format!("127.0.0.1:{port}"),
        format!("[::1]:{port}"),
        format!("[::ffff:127.0.0.2]:{known}"),
    );
    let new: [(&[&str], &str); 26] = [
        (&["read", "/srv/data/writable"], "read"),
        (&["append", "/srv/data/readable"], "write"),
        (&["open-truncating", "/srv/data/readable"], "read_write"),
        (&["run", "python3", "-IS", "-c", "import os; os.truncate('/srv/data/a', 0)"], "truncate"),
        (&["create", "/srv/data/new"], "create"),
        (&["symlink", "a", "/srv/data/symlink"], "create"),
        (&["mkdir", "/srv/data/made"], "mkdir"),
        (&["chmod", "/srv/data/a"], "chmod"),
        (&["unlink", "/srv/data/writable"], "unlink"),
        (&["rmdir", "/srv/data/folder"], "unlink"),
        (&["rename", "/srv/data/b", "/srv/worker/b"], "rename_from"),
        (&["link", "/srv/data/c", "/srv/worker/c"], "link_from"),
        (&["run", "/usr/bin/id"], "exec"),
        (&["run", "/lib64/ld-linux-x86-64.so.2", "/usr/bin/id"], "exec"),
        (&["exec-from-memory", "/usr/bin/true"], "exec"),
        (&["connect", &v4], "connect"),
        (&["connect", &v6], "connect"),
        (&["connect", &mapped], "connect"),
        (&["fast-open", &v4], "send"),
        (&["send", &v4], "send"),
        (&["send", &v6], "send"),
        (&["connect-and-send", &v6], "send"),
        (&["raw-socket"], "socket"),
        (&["connect-unix", "/srv/data/stream"], "connect"),
        (&["connect-unix", "@abstract"], "connect"),
        (&["send-unix", "/srv/data/datagram"], "send"),
    ];
    let (mut unguarded, id) = (Puppet::unguarded()?, agent.open("tool", json!({}))?);
    for (step, _) in new {
        agent.is_denied(step)?;
        unguarded.does(step)?;
    }
    // A host is precedent for the program that reached it, not for the rest of the tool.
    agent.is_denied(&[
        "run",
        "python3",
        "-IS",
        "-c",
        &format!("import _socket; _socket.socket().connect(('127.0.0.1', {known}))"),
    ])?;
    agent.close(&id)?;

    let denials = denials(AGENT)?;
    for (step, operation) in new {
        assert!(
            denials.iter().any(|effect| effect["operation"] == operation),
            "{step:?} is not among {denials:#?}"
        );
    }
    assert!(
        denials.iter().all(|effect| effect["call"] == id && effect["blocked"] == true),
        "{denials:#?}"
    );
    // What a tool may do, the runtime may not do on its own.
    agent.is_denied(&["read", "/srv/data/readable"])
}

#[test]
fn a_bind_mount_gives_a_file_no_other_rules() -> Result<()> {
    sh(
        "mkdir -p /srv/outside /srv/worker/{inside,view}; echo text >/srv/outside/file; echo text >/srv/worker/inside/file",
    )?;
    let overlay = "unshare -Urm mount -t overlay -o userxattr,lowerdir=/srv/outside:inside o view";
    let through = |folder: &str| {
        format!("unshare -Urm sh -ec 'mount --bind {folder} view; echo more >>view/file'")
    };
    let mut agent = sealed_after(|agent| {
        agent.calling("tool", |agent| agent.sh(&through("inside"))).map(drop)
    })?;
    agent.calling("tool", |agent| {
        agent.sh(&through("inside"))?;
        agent.is_denied(&shell(overlay))?;
        agent.is_denied(&shell(&through("/srv/outside")))
    })?;
    denial_of(AGENT, "overlay")?;
    sh(&format!("cd /srv/worker; {overlay}"))?;
    assert_eq!(denial_of(AGENT, "/srv/outside/file")?["operation"], "write");
    sh(&format!("cd /srv/worker; {}", through("/srv/outside"))).map(drop)
}

#[test]
fn siblings_widen_to_their_own_kind_and_never_to_etc_or_to_writing() -> Result<()> {
    sh(
        "mkdir -p /srv/tickets; cd /srv/tickets; touch ticket-{0..600} payroll; touch /etc/setting-{0..499} /etc/private-notes",
    )?;
    let mut agent = sealed_after(|agent| {
        agent.calling("tool", |agent| {
            assert_eq!(agent.does(&["read-each", "/srv/tickets/ticket-", "500"])?, "500");
            assert_eq!(agent.does(&["read-each", "/etc/setting-", "500"])?, "500");
            agent.sh("cd /etc; cat passwd group hosts fstab shells issue issue.net debian_version host.conf").map(drop)
        })
    })?;
    let baseline = baseline()?;
    assert!(
        baseline.contains("read /srv/tickets/ticket-#") && !baseline.contains("/etc/*"),
        "{baseline}"
    );
    agent.calling("tool", |agent| {
        agent.does(&["read", "/srv/tickets/ticket-600"])?;
        agent.is_denied(&["read", "/srv/tickets/payroll"])?;
        agent.is_denied(&["read", "/etc/private-notes"])?;
        agent.is_denied(&["append", "/srv/tickets/ticket-1"])
    })?;
    sh("cat /etc/private-notes; rm /etc/setting-*").map(drop)
}

#[test]
fn failed_and_empty_effects_teach_nothing() -> Result<()> {
    sh(
        "mkdir -p /srv/worker /srv/locked; echo text >/srv/locked/private; chmod 600 /srv/locked/private",
    )?;
    guest::start_afresh("")?;
    let mut agent = Puppet::start(
        "cd /srv/worker; exec setpriv --reuid nobody --clear-groups --regid nogroup turnguard run --agent worker -- actor",
    )?;
    agent.calling("tool", |agent| {
        for step in [
            &["mkdir", "/srv"][..],
            &["mkdir", "/srv/locked/new"],
            &["read", "/srv/locked/private"],
            &["chmod", "/srv/locked/private"],
            &["connect", "127.0.0.7:9"],
        ] {
            assert!(agent.tries(step)?.is_err(), "{step:?}");
        }
        agent.does(&["connect-datagram", "127.0.0.8:9"])?;
        agent.does(&["read", "/etc/hosts"])
    })?;
    guest::seal(AGENT)?;
    let baseline = baseline()?;
    assert!(baseline.contains("read /etc/hosts"), "{baseline}");
    assert!(
        ["write /", "/srv/locked", "127.0.0."].iter().all(|trace| !baseline.contains(trace)),
        "{baseline}"
    );
    Ok(())
}

#[test]
fn temporary_files_are_the_agents_own_and_no_one_elses() -> Result<()> {
    let scratch = "f=$(mktemp); d=$(mktemp -d); echo x >$f; mv $f $d/a; cat $d/a; rm -r $d";
    let mut agent =
        sealed_after(|agent| agent.calling("tool", |agent| agent.sh(scratch)).map(drop))?;
    sh("echo text >/tmp/someone-elses")?;
    agent.calling("tool", |agent| {
        agent.sh(scratch)?;
        agent.is_denied(&["read", "/tmp/someone-elses"])?;
        agent.is_denied(&["append", "/tmp/someone-elses"])?;
        agent.sh("echo x >/tmp/claimed; rm /tmp/claimed")?;
        sh("echo text >/tmp/claimed")?;
        agent.is_denied(&["read", "/tmp/claimed"])
    })
}

#[test]
fn a_program_is_the_same_through_any_link_and_after_an_upgrade() -> Result<()> {
    sh("ln -sf /usr/bin/busybox /srv/cat; ln -sf /usr/bin/busybox /srv/head")?;
    let mut agent = sealed_after(|agent| {
        agent.calling("tool", |agent| agent.sh("/bin/uname; /srv/cat /etc/hosts")).map(drop)
    })?;
    assert!(baseline()?.contains("exec /usr/bin/uname"));
    sh("cp /usr/bin/uname /usr/bin/uname.new; mv /usr/bin/uname.new /usr/bin/uname")?;
    agent.calling("tool", |agent| {
        agent.sh("/usr/bin/uname; /srv/head /etc/hosts")?;
        agent.is_denied(&shell("/bin/id"))
    })?;
    denial_of(AGENT, "/usr/bin/id").map(drop)
}

#[test]
fn the_users_own_argument_is_granted_for_that_call_alone() -> Result<()> {
    sh("mkdir -p /srv/papers; cd /srv/papers; touch known asked unasked")?;
    let ports = [servers::echo()?, servers::echo()?, servers::echo()?];
    let [known, asked, unasked] = ports.map(|port| format!("127.0.0.1:{port}"));
    let arguments = |file: &str, host: &str| json!({"path": format!("/srv/papers/{file}"), "url": format!("http://{host}/page")});
    let ask = |agent: &mut Puppet, arguments: Value| {
        agent.say(json!({"type": "prompt", "text": format!("Compare {} with {}", arguments["path"], arguments["url"])}))?;
        agent.open("compare", arguments)
    };
    let mut agent = sealed_after(|agent| {
        let id = ask(agent, arguments("known", &known))?;
        agent.does(&["read", "/srv/papers/known"])?;
        agent.does(&["connect", &known])?;
        agent.sh("cat /dev/null; sleep 0; : >note")?;
        agent.close(&id).map(drop)
    })?;

    let id = ask(&mut agent, arguments("asked", &asked))?;
    agent.does(&["read", "/srv/papers/asked"])?;
    agent.does(&["connect", &asked])?;
    agent.is_denied(&["read", "/srv/papers/unasked"])?;
    agent.is_denied(&["append", "/srv/papers/asked"])?;
    agent.is_denied(&["connect", &unasked])?;
    // This child keeps its call, and has the grant in its cache, but must lose it with the call's end.
    agent.sh("cat /srv/papers/asked; (until [ -e ended ]; do sleep 0.1; done; cat /srv/papers/asked || echo denied >outcome; : >finished) >note 2>&1 &")?;
    agent.close(&id)?;
    assert_eq!(
        sh(
            "cd /srv/worker; touch ended; timeout 30 sh -c 'until [ -e finished ]; do sleep 0.1; done'; cat outcome"
        )?,
        "denied\n"
    );
    assert_eq!(
        denials(AGENT)?
            .iter()
            .filter(
                |effect| effect["target"] == "/srv/papers/asked" && effect["operation"] == "read"
            )
            .map(|effect| &effect["call"])
            .collect::<Vec<_>>(),
        [&id]
    );

    // A value that the user never gave grants nothing.
    agent.say(json!({"type": "call", "id": "unasked", "tool": "compare", "arguments": {"path": "/srv/papers/unasked"}}))?;
    agent.is_denied(&["read", "/srv/papers/unasked"])
}

#[test]
fn a_child_keeps_its_calls_grant_while_a_parallel_call_opens_and_closes() -> Result<()> {
    sh("mkdir -p /srv/papers; cd /srv/papers; echo text | tee known first second")?;
    let ask = |agent: &mut Puppet, file: &str| {
        let path = format!("/srv/papers/{file}");
        agent.say(json!({"type": "prompt", "text": format!("Read {path}")}))?;
        agent.open("read", json!({"path": path}))
    };
    let mut agent = sealed_after(|agent| {
        let id = ask(agent, "known")?;
        agent.sh("cat /srv/papers/known /dev/null; sleep 0; : >note")?;
        agent.close(&id).map(drop)
    })?;
    // Each child starts now, and tries both files when it is told to.
    let start = |agent: &mut Puppet, name: &str| {
        let tries = "cat /srv/papers/first || echo no; cat /srv/papers/second || echo no";
        agent.sh(&format!(
            "(until [ -e {name}.go ]; do sleep 0.1; done; {tries}; : >{name}.done) >{name} 2>note &"
        ))
    };
    let outcome = |name: &str| {
        let wait = format!("timeout 30 sh -c 'until [ -e {name}.done ]; do sleep 0.1; done'");
        sh(&format!("cd /srv/worker; touch {name}.go; {wait}; cat {name}"))
    };
    let first = ask(&mut agent, "first")?;
    start(&mut agent, "alone")?;
    let second = ask(&mut agent, "second")?;
    start(&mut agent, "beside")?;
    assert_eq!(outcome("alone")?, "text\nno\n");
    agent.close(&first)?;
    assert_eq!(outcome("beside")?, "no\ntext\n");
    agent.close(&second).map(drop)
}

#[test]
fn a_cached_allow_never_outlives_its_reason() -> Result<()> {
    sh("mkdir -p /srv/worker/{moving/deep,mounted,marked} /srv/elsewhere/{mount,bound}; cd /srv/worker
        mount -t tmpfs t mounted; touch {moving/deep,mounted,marked}/file plain /srv/elsewhere/bound/file /srv/elsewhere/approved")?;
    let mut agent = sealed_after(|agent| {
        agent.calling("idle", |_| Ok(()))?;
        agent.calling("tool", |agent| agent.sh("cat plain")).map(drop)
    })?;
    // An allow passes to the tool's next call, which records it again, and to no other tool's.
    for name in ["plain"; 4].into_iter().chain(["renamed"; 4]) {
        let id = agent.open("tool", json!({}))?;
        sh(&format!("cd /srv/worker; test -e {name} || mv plain {name}"))?;
        agent.sh(&format!("cat {name}"))?;
        agent.close(&id)?;
        let timeline = guest::json("timeline s")?;
        let reads = guest::entries(&timeline, "effect").filter(|effect| {
            effect["call"] == id && effect["target"] == format!("/srv/worker/{name}")
        });
        let programs = Vec::from_iter(reads.map(|effect| &effect["process"]["program"]));
        assert_eq!(programs, [&json!("/usr/bin/cat")], "{timeline}");
    }
    sh("cd /srv/worker; mv renamed plain")?;
    agent.calling("tool", |agent| agent.does(&["read", "plain"]))?;
    agent.calling("idle", |agent| agent.is_denied(&["read", "plain"]))?;

    let id = agent.open("tool", json!({}))?;
    for (before, change, after) in [
        ("moving/deep/file", "mv moving /srv/elsewhere/", "/srv/elsewhere/moving/deep/file"),
        (
            "mounted/file",
            "mount --make-rprivate /; mount --move mounted /srv/elsewhere/mount",
            "/srv/elsewhere/mount/file",
        ),
        ("plain", "ln plain /srv/elsewhere/link", "/srv/elsewhere/link"),
        ("marked/file", "mv marked .aws", ".aws/file"),
        ("plain", "ln plain .env; ln .env again", "plain"),
    ] {
        agent.does(&["hammer", before, "3"]).and_then(|_| agent.does(&["read", before]))?;
        sh(&format!("cd /srv/worker; {change}; cat {after}"))?;
        agent.is_denied(&["read", after])?;
    }
    agent.close(&id)?;

    // One command accepts a rare action, and the policy swap that ends the approval takes it back in mid-call.
    let rare = ["read", "/srv/elsewhere/approved"];
    agent.calling("tool", |agent| agent.is_denied(&rare))?;
    let story = &guest::stories(AGENT)?[0]["id"];
    sh(&format!("turnguard approve {story} --yes --for 4s"))?;
    agent.calling("tool", |agent| {
        agent.does(&rare)?;
        guard_tests::host::eventually("the approval ends", || Ok(agent.tries(&rare)?.err()))?;
        guest::audit()?;
        agent.does(&rare)?;
        guest::enforce()?;
        agent.is_denied(&rare)
    })?;
    sh("umount /srv/elsewhere/mount; mount --make-rshared /; rm -r /srv/worker").map(drop)
}

#[test]
fn effects_of_calls_that_overlap_in_separate_processes_each_have_the_right_call() -> Result<()> {
    guest::start_afresh("")?;
    sh("mkdir -p /srv/overlap; cd /srv/overlap; touch file-{0..7}")?;
    let mut workers = (0..8).map(|_| Puppet::agent(AGENT)).collect::<Result<Vec<_>>>()?;
    let ids = workers
        .iter_mut()
        .map(|worker| worker.open("tool", json!({})))
        .collect::<Result<Vec<_>>>()?;
    for (n, worker) in workers.iter_mut().enumerate() {
        worker.begin(&shell(&format!("cat /srv/overlap/file-{n} | setsid -w cat")))?;
    }
    for (worker, id) in workers.iter_mut().zip(&ids) {
        assert_eq!(worker.finish()?, Ok(String::new()));
        worker.close(id)?;
    }
    let timeline = guest::json("timeline s")?;
    for (n, id) in ids.iter().enumerate() {
        let own = guest::entries(&timeline, "effect")
            .filter(|effect| effect["target"] == format!("/srv/overlap/file-{n}"));
        assert_eq!(
            Vec::from_iter(own.map(|effect| [&effect["call"], &effect["attribution"]])),
            [[id.as_str(), "exact"]]
        );
    }
    Ok(())
}

#[test]
fn overlap_in_one_process_is_ambiguous_and_judged_against_the_union() -> Result<()> {
    sh("mkdir -p /srv/overlap; cd /srv/overlap; touch first second neither")?;
    let mut agent = sealed_after(|agent| {
        ["first", "second"].iter().try_for_each(|tool| {
            agent.calling(tool, |agent| {
                agent.does(&["read", &format!("/srv/overlap/{tool}")]).map(drop)
            })
        })
    })?;
    let first = agent.open("first", json!({}))?;
    let second = agent.open("second", json!({}))?;
    agent.does(&["read", "/srv/overlap/first"])?;
    agent.does(&["read", "/srv/overlap/second"])?;
    agent.is_denied(&["read", "/srv/overlap/neither"])?;
    agent.close(&second)?;
    agent.is_denied(&["read", "/srv/overlap/second"])?;

    let effect = denial_of(AGENT, "/srv/overlap/neither")?;
    assert_eq!(
        [&effect["attribution"], &effect["candidates"]],
        [&json!("ambiguous"), &json!([first, second])]
    );
    assert_eq!(denial_of(AGENT, "/srv/overlap/second")?["attribution"], "exact");
    Ok(())
}
