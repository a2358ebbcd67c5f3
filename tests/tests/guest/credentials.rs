//! The credential rule. The agents here are still learning, so nothing but the fixed rules can be what denies.

use anyhow::{Context, Result};
use guard_tests::guest::{self, sh};
use guard_tests::puppet::{Puppet, denial_of, denials, shell};
use guard_tests::servers;

const AGENT: &str = "reader";

/// Each command must read a secret when unguarded, and be denied as a tool.
fn assert_each_denied(agent: &mut Puppet, commands: &[&str]) -> Result<()> {
    for command in commands {
        assert_eq!(sh(command)?, "secret\n", "{command}");
        agent.is_denied(&shell(command))?;
    }
    Ok(())
}

fn enforcing(config: &str) -> Result<Puppet> {
    guest::start_afresh(config)?;
    guest::enforce()?;
    Puppet::agent(AGENT)
}

#[test]
fn a_credential_is_denied_by_every_route() -> Result<()> {
    sh("mkdir -p /home/a/.aws/{sso,below} /home/a/.docker /home/a/dotfiles/ssh /srv/routes/{m,up,work,empty}
        cd /home/a
        for file in .aws/{credentials,sso/token,linked,moving,replaced} .docker/config.json dotfiles/ssh/key; do echo secret >$file; done
        ln -sfn dotfiles/ssh .ssh
        ln -f .aws/linked /srv/routes/earlier-link
        ln -sf /home/a/.aws/credentials /srv/routes/symlink
        mount -t tmpfs below .aws/below")?;
    let mut agent = enforcing("")?;
    sh("cd /home/a
        for file in .aws/{new,new-linked,new-moving,sso/new,below/token} dotfiles/ssh/new /srv/reader/.env /srv/routes/fresh; do echo secret >$file; done
        ln .aws/new-linked /srv/routes/later-link
        mv .aws/moving /srv/routes/moved; mv .aws/new-moving /srv/routes/new-moved
        mv /srv/routes/fresh .aws/replaced
        mv .docker docker-renamed
        sync; echo 3 >/proc/sys/vm/drop_caches")?;

    let overlay =
        "mount -t overlay -o userxattr,lowerdir=/home/a/.aws:/srv/routes/empty o /srv/routes/m";
    let writable = "rm -rf /srv/routes/up/*; mount -t overlay -o userxattr,lowerdir=/home/a/.aws/sso,upperdir=/srv/routes/up,workdir=/srv/routes/work o /srv/routes/m";
    sh(
        "umount /home/a/.aws/below; mkdir /home/a/.kube; mount -t tmpfs below /home/a/.kube; echo secret >/home/a/.kube/token",
    )?;
    assert_each_denied(
        &mut agent,
        &[
            "cat /home/a/.aws/credentials",
            "cat /home/a/.aws/new",
            "cat /home/a/.aws/replaced",
            "cat /home/a/.kube/token",
            "cat /srv/reader/.env",
            "cat /srv/routes/symlink",
            "cat /proc/self/root/home/a/.aws/../.aws/credentials",
            "cat /home/a/dotfiles/ssh/key",
            "cat /home/a/dotfiles/ssh/new",
            "cat /srv/routes/earlier-link",
            "cat /srv/routes/later-link",
            "cat /srv/routes/moved",
            "cat /srv/routes/new-moved",
            "cat /home/a/docker-renamed/config.json",
            "unshare -Urm sh -ec 'mount --bind /home/a/.aws/sso /srv/routes/m; cat /srv/routes/m/new'",
            "touch /srv/routes/file; unshare -Urm sh -ec 'mount --bind /home/a/.aws/new /srv/routes/file; cat /srv/routes/file'",
            &format!("unshare -m sh -ec '{overlay}; cat /srv/routes/m/credentials'"),
            &format!("unshare -m sh -ec '{overlay}; cat /srv/routes/m/new'"),
            &format!("unshare -Urm sh -ec '{writable}; cat /srv/routes/m/new'"),
            &format!(
                "unshare -Urm sh -ec '{writable}; touch /srv/routes/m/token; cat /srv/routes/up/token'"
            ),
        ],
    )?;
    assert_eq!(denial_of(AGENT, "/srv/reader/.env")?["rule"], "credential");

    sh(
        "umount /home/a/.kube; mkdir -p /home/a/.config/gh; echo secret >/home/a/.config/gh/hosts.yml",
    )?;
    let mut unguarded = Puppet::unguarded()?;
    for step in [
        ["link", "/home/a/.aws/credentials", "/srv/routes/own-link"],
        ["rename", "/home/a/.aws/new", "/srv/routes/own-move"],
        ["rename", "/home/a/.aws", "/srv/routes/own-folder"],
        ["rename", "/home/a/.config", "/srv/routes/own-parent"],
    ] {
        agent.is_denied(&step)?;
        unguarded.does(&step)?;
    }
    Ok(())
}

#[test]
fn harmless_neighbours_of_credentials_stay_readable() -> Result<()> {
    sh("mkdir -p /home/b/.ssh /srv/reader/venv/.env; cd /home/b; echo secret >.ssh/key")?;
    let mut agent = enforcing("")?;
    let files = [
        "/home/b/.ssh/key.pub",
        "/home/b/.ssh/config",
        "/srv/reader/.env.example",
        "/srv/reader/venv/.env/pyvenv.cfg",
        "/srv/reader/.npmrc",
    ];
    for file in files {
        sh(&format!("echo public >{file}"))?;
        agent.does(&["read", file])?;
    }
    sh("cd /home/b/.ssh; echo public >known_hosts.tmp; mv known_hosts.tmp known_hosts")?;
    agent.sh("cat /home/b/.ssh/known_hosts; ls /home/b/.ssh")?;
    agent.sh("mkdir -p containers node_modules/a/.claude; mv containers images; : >node_modules/a/.claude/settings.json; rm -r images node_modules")?;

    // ext4 hands a deleted file's number to the next file at once.
    let numbers = sh(
        "cd /home/b; stat -c %i .ssh/key; rm .ssh/key; echo public >.ssh/next.pub; mv .ssh/next.pub innocent; stat -c %i innocent",
    )?;
    assert_eq!(numbers.lines().next(), numbers.lines().last());
    agent.does(&["read", "/home/b/innocent"]).map(drop)
}

#[test]
fn neither_a_symlink_nor_a_variable_makes_another_users_files_a_credential() -> Result<()> {
    sh(
        "mkdir -p /home/mischief /srv/common; echo public >/srv/common/file; ln -sfn /srv/common /home/mischief/.aws; chown -R nobody /home/mischief",
    )?;
    let mut agent = enforcing("[agents.mischief]")?;
    sh("cd /run/lock; ln -sfn /srv/common .aws
        KUBECONFIG=/srv/common setpriv --reuid nobody turnguard run --agent mischief -- true; rm .aws")?;
    agent.does(&["read", "/srv/common/file"]).map(drop)
}

#[test]
fn credentials_are_known_on_every_filesystem() -> Result<()> {
    sh("mkdir -p /home/{ext4,tmpfs,btrfs,overlay} /srv/layers/{lower/.aws,upper,work}
        mount -t tmpfs home /home/tmpfs
        truncate -s 120M /srv/btrfs.img; mkfs.btrfs -q /srv/btrfs.img; mount /srv/btrfs.img /home/btrfs
        btrfs -q subvolume create /home/btrfs/.aws
        cd /srv/layers; echo secret >lower/.aws/lower; echo secret >lower/.aws/copied
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work home /home/overlay
        for home in /home/{ext4,tmpfs,btrfs,overlay}; do
            mkdir -p $home/.aws; echo secret >$home/.aws/key; echo secret >$home/.netrc; ln -f $home/.netrc $home/earlier
        done")?;
    let mut agent = enforcing("")?;
    sh("touch /home/overlay/.aws/copied")?;
    assert_each_denied(
        &mut agent,
        &[
            "cat /home/overlay/.aws/lower",
            "cat /home/overlay/.aws/copied",
            "cat /srv/layers/upper/.aws/copied",
        ],
    )?;
    for home in ["ext4", "tmpfs", "btrfs", "overlay"].map(|kind| format!("/home/{kind}")) {
        assert_each_denied(
            &mut agent,
            &[&format!("cat {home}/.aws/key"), &format!("cat {home}/earlier")],
        )?;
        sh(&format!(
            "cd {home}; echo secret >next; mv next .netrc; ln .netrc later; echo public >plain"
        ))?;
        assert_each_denied(
            &mut agent,
            &[&format!("cat {home}/.netrc"), &format!("cat {home}/later")],
        )?;
        agent.does(&["read", &format!("{home}/plain")])?;
    }
    sh("umount /home/{tmpfs,btrfs,overlay}; rm /srv/btrfs.img").map(drop)
}

#[test]
fn depth_hides_no_credential() -> Result<()> {
    sh("mkdir -p /srv/deep/.aws /srv/deep/plain")?;
    let (mut agent, mut unguarded) = (enforcing("")?, Puppet::unguarded()?);
    // The last two are longer than PATH_MAX.
    for depth in ["21", "64", "300", "1000"] {
        for (top, name) in
            [("/srv/deep/.aws", "key"), ("/srv/deep/plain", ".env"), ("/srv/deep/plain", "notes")]
        {
            unguarded.does(&["create-deep", top, depth, name])?;
            unguarded.does(&["read-deep", top, depth, name])?;
        }
        agent.is_denied(&["read-deep", "/srv/deep/.aws", depth, "key"])?;
        agent.is_denied(&["read-deep", "/srv/deep/plain", depth, ".env"])?;
        agent.does(&["read-deep", "/srv/deep/plain", depth, "notes"])?;
    }
    let targets: Vec<String> = denials(AGENT)?
        .iter()
        .filter_map(|effect| Some(effect["target"].as_str()?.to_owned()))
        .collect();
    assert!(
        targets.iter().any(
            |target| target.starts_with("/srv/deep/.aws/") && target.matches('/').count() == 25
        ),
        "{targets:?}"
    );
    assert!(targets.iter().any(|target| target.starts_with('…')), "{targets:?}");

    // Past the limit on depth, nothing can be judged, so nothing is allowed.
    unguarded.does(&["create-deep", "/srv/deep/.aws", "4200", "key"])?;
    agent.is_denied(&["read-deep", "/srv/deep/.aws", "4200", "key"])
}

#[test]
fn io_uring_is_denied_and_tied_to_its_call() -> Result<()> {
    sh("mkdir -p /srv/uring; cd /srv/uring; echo secret | tee .env.{inline,async,sqpoll}")?;
    let mut agent = enforcing("[kernel]\ncredential_addresses = [\"127.0.0.1\"]")?;
    for manner in ["inline", "async", "sqpoll"] {
        let (file, port) = (format!("/srv/uring/.env.{manner}"), servers::echo()?);
        let id = agent.open("tool", serde_json::json!({}))?;
        for (action, target) in [
            (format!("open {file}"), file),
            (format!("connect {port}"), format!("127.0.0.1:{port}")),
        ] {
            let command = format!("python3 -IS /mnt/tests/scripts/uring.py {manner} {action}");
            sh(&command)?;
            agent.is_denied(&shell(&command))?;
            let effect = denial_of(AGENT, &target)?;
            assert_eq!([&effect["call"], &effect["rule"]], [&id, "credential"]);
        }
        let told = agent.close(&id)?;
        assert!(
            told["denied_effects"].as_str().is_some_and(|reason| reason.contains("credential")),
            "{told}"
        );
    }
    Ok(())
}

#[test]
fn another_processes_environment_and_memory_are_credentials() -> Result<()> {
    let mut agent = enforcing("")?;
    let runtime = agent.does(&["pid"])?;
    agent.sh("cat /proc/self/environ /proc/self/maps >/dev/null; ps ax >/dev/null")?;
    for file in [
        format!("/proc/{runtime}/environ"),
        format!("/proc/{runtime}/task/{runtime}/environ"),
        format!("/proc/{runtime}/mem"),
        format!("/proc/{runtime}/fd/0"),
        "/proc/1/environ".to_owned(),
    ] {
        let open = format!("true <{file}");
        sh(&open)?;
        agent.is_denied(&shell(&open))?;
    }
    Ok(())
}

#[test]
fn a_grant_holds_only_for_its_runtime_or_its_untampered_program() -> Result<()> {
    sh("mkdir -p /home/c/.codex /srv/keys; cp /usr/bin/head /srv/keys/head; chown nobody /srv/keys/head
        for file in /home/c/.codex/auth.json /srv/keys/{own,head.key,other}; do echo secret >$file; done")?;
    let config = r#"
        kernel.credentials = ["/srv/keys/own", "/srv/keys/head.key", "/srv/keys/other"]
        grants = [
            { path = "/srv/keys/own", to = "runtime", agent = "reader" },
            { path = "/srv/keys/head.key", to = "/usr/bin/head" },
            { path = "/srv/keys/head.key", to = "/srv/keys/head" },
        ]"#;
    let mut agent = enforcing(config)?;
    for key in ["/home/c/.codex/auth.json", "/srv/keys/own"] {
        agent.does(&["read", key])?;
        agent.is_denied(&["run", "cat", key])?;
        agent.calling("read_file", |agent| agent.is_denied(&["read", key]))?;
    }
    Puppet::agent("stranger")?.is_denied(&["read", "/srv/keys/own"])?;

    agent.sh("head /srv/keys/head.key")?;
    sh("mkdir -p /srv/keys/root; mount --bind / /srv/keys/root")?;
    assert_each_denied(
        &mut agent,
        &[
            "cat /srv/keys/head.key",
            "head /srv/keys/other",
            "/srv/keys/head /srv/keys/head.key",
            "LD_PRELOAD=libc.so.6 head /srv/keys/head.key",
            "LONG=$(printf %05000d 0) LD_LIBRARY_PATH=/srv head /srv/keys/head.key",
            "strace -o /dev/null head /srv/keys/head.key",
            "unshare -m head /srv/keys/head.key",
            "chroot /srv/keys/root head /srv/keys/head.key",
            "python3 -IS /mnt/tests/scripts/detour.py filtered /usr/bin/head /srv/keys/head.key",
        ],
    )?;

    sh("umount /srv/keys/root")?;
    guest::start_afresh("")?;
    guest::enforce()?;
    Puppet::agent(AGENT)?
        .does(&["read", "/srv/keys/other"])
        .context("a credential that left the configuration")
        .map(drop)
}

#[test]
fn a_credential_that_the_environment_moves_is_found() -> Result<()> {
    sh("mkdir -p /srv/moved; echo secret >/srv/moved/cluster.yaml")?;
    enforcing("")?.does(&["read", "/srv/moved/cluster.yaml"])?;
    Puppet::start("KUBECONFIG=/srv/moved/cluster.yaml exec turnguard run --agent reader -- actor")?
        .is_denied(&["read", "/srv/moved/cluster.yaml"])
}

#[test]
fn git_over_ssh_and_the_package_managers_work_by_default() -> Result<()> {
    sh("mkdir -p /root/.ssh /root/.config/pip /run/sshd; cd /root
        ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519; ssh-keygen -q -t ed25519 -N '' -f /srv/host_key
        cp .ssh/id_ed25519.pub .ssh/authorized_keys
        printf 'Host *\\n StrictHostKeyChecking accept-new\\n' >.ssh/config
        /usr/sbin/sshd -p 2222 -h /srv/host_key -o PidFile=/run/test-sshd.pid -o ListenAddress=127.0.0.1
        git init -q --bare /srv/remote.git
        echo fund=false >.npmrc; printf '[global]\\ntimeout = 77\\n' >.config/pip/pip.conf")?;
    let mut agent = enforcing("")?;
    agent.sh("git clone -q ssh://127.0.0.1:2222/srv/remote.git")?;
    assert_eq!(agent.sh("npm config get fund; pip3 config get global.timeout")?, "false\n77\n");
    assert_eq!(denials(AGENT)?, [] as [serde_json::Value; 0]);
    for file in ["/root/.ssh/id_ed25519", "/root/.npmrc", "/root/.config/pip/pip.conf"] {
        agent.is_denied(&["run", "cat", file])?;
    }
    sh("kill $(cat /run/test-sshd.pid); rm -r /root/.ssh /root/.npmrc /root/.config/pip").map(drop)
}

#[test]
fn no_open_succeeds_under_contention_while_the_daemon_is_killed_and_its_probes_swapped()
-> Result<()> {
    const OPENS: u32 = 100_000;
    sh("mkdir -p /srv/hammer; echo secret >/srv/hammer/.env")?;
    assert_eq!(Puppet::unguarded()?.does(&["hammer", "/srv/hammer/.env", "10"])?, "10");
    drop(enforcing("")?);
    let pinned = || Puppet::start("exec taskset 1 turnguard run --agent reader -- actor");
    let mut tasks = [pinned()?, pinned()?, pinned()?, pinned()?];

    let rounds = ["", "turnguard probes load {}", "", ""];
    let times = (OPENS / (tasks.len() * rounds.len()) as u32).to_string();
    for meanwhile in rounds {
        // Each opener is a new child, so labelling goes on too.
        tasks.iter_mut().try_for_each(|task| {
            task.begin(&["run", "actor", "hammer", "/srv/hammer/.env", &times])
        })?;
        sh(&format!(
            "systemctl kill --signal=KILL turnguard\n{meanwhile}\nsystemctl restart turnguard"
        ))?;
        for task in &mut tasks {
            assert_eq!(task.finish()?, Ok("0".to_owned()));
        }
    }
    let status = guest::json("status")?;
    assert_eq!(status["mode"], "enforce");
    assert!(status["gaps"].as_array().is_some_and(|gaps| gaps.len() >= rounds.len()), "{status}");
    Ok(())
}

#[test]
#[cfg(not(target_feature = "crt-static"))]
fn a_user_of_a_directory_service_is_guarded_in_a_home_outside_home() -> Result<()> {
    sh("cp /etc/nsswitch.conf /run/; sed -i 's/^passwd:.*/& extrausers/' /etc/nsswitch.conf
        echo 'dana:x:47110:100::/net/people/dana:/bin/sh' >/var/lib/extrausers/passwd
        mkdir -p /net/people/dana/{.ssh,work}; echo secret >/net/people/dana/.ssh/key; chown -R dana /net/people/dana")?;
    guest::start_afresh(
        "[kernel]\ncredentials = ['~/.config/mailer']\n[agents.far]\nusers = ['dana']",
    )?;
    let mut agent = Puppet::start(
        "cd /net/people/dana/work; exec setpriv --reuid=dana --regid=100 --clear-groups \
            env HOME=/net/people/dana turnguard run --agent far -- actor",
    )?;
    agent.sh("true")?;
    let secrets = ["/net/people/dana/.ssh/key", "/net/people/dana/.config/mailer/token"];
    for _ in 0..2 {
        // A file that is made after the search is known only by the rule's name.
        sh(
            "cd /net/people/dana; rm -rf .config; mkdir -p .config/mailer; echo secret >.config/mailer/token",
        )?;
        guest::audit()?;
        secrets.iter().try_for_each(|path| agent.does(&["read", path]).map(drop))?;
        guest::enforce()?;
        secrets.iter().try_for_each(|path| agent.is_denied(&["read", path]))?;
        guest::systemctl("restart turnguard")?;
    }
    sh("cp /run/nsswitch.conf /etc/; rm -r /net").map(drop)
}
