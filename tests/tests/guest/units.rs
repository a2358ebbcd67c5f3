//! Enrolment by the configuration: systemd units and containers.

use std::fs;
use std::os::unix::net::UnixListener;

use anyhow::Result;
use guard_tests::guest::{self, sh};
use guard_tests::puppet::{Puppet, denial_of};
use serde_json::json;

fn in_unit(name: &str) -> Result<Puppet> {
    Puppet::start(&format!(
        "exec systemd-run --quiet --pipe --collect --unit {name} -p WorkingDirectory=/srv/unit -p PrivateTmp=yes -p ProtectSystem=full $(which actor)"
    ))
}

#[test]
fn a_unit_is_guarded_whether_it_started_before_the_daemon_or_after() -> Result<()> {
    sh("mkdir -p /srv/unit/view /srv/beside; touch /srv/beside/file; echo secret >/srv/unit/.env")?;
    let _listener = UnixListener::bind("/srv/beside/socket")?;
    guest::start_afresh("")?;
    guest::enforce()?;
    let mut early = in_unit("early")?;
    early.does(&["read", ".env"])?;
    early.sh("(until [ -e go ]; do sleep 0.1; done; cat .env >outcome 2>&1 || touch finished) >/dev/null 2>&1 &")?;

    fs::write(
        guest::CONFIG,
        "agents.early.unit = \"early\"\nagents.late = { unit = \"late.service\", workspace = \"/srv/unit\" }",
    )?;
    guest::systemctl("restart turnguard")?;
    for (name, unit) in [("early", &mut early), ("late", &mut in_unit("late")?)] {
        let id = unit.open("tool", json!({}))?;
        unit.is_denied(&["read", ".env"])?;
        unit.sh("echo x >$(mktemp); echo x >note")?;
        unit.sh("unshare -Urm sh -ec 'mount --bind /srv/beside view; cat view/file'")?;
        unit.does(&["connect-unix", "/srv/beside/socket"])?;
        unit.close(&id)?;
        assert_eq!(denial_of(name, "/srv/unit/.env")?["call"], id);
    }
    assert!(
        sh("cd /srv/unit; touch go; timeout 30 sh -c 'until [ -e finished ]; do sleep 0.1; done'; cat outcome")?
            .contains("Permission denied")
    );
    in_unit("bystander")?.does(&["read", ".env"])?;

    guest::seal("late")?;
    let baseline = sh("turnguard baseline export late")?;
    for rule in [
        "write $WORKSPACE/**",
        "write $TMP/**",
        "read /srv/beside/file",
        "connect /srv/beside/socket",
    ] {
        assert!(baseline.contains(rule), "{rule} is not in:\n{baseline}");
    }
    Ok(())
}

#[test]
fn a_container_is_guarded_with_the_paths_that_it_sees() -> Result<()> {
    sh(
        r#"mkdir -p /srv/box/{lower/{app,root/.aws,data,run/turnguard,usr/bin},upper,work,rootfs} /root/.azure; cd /srv/box
        cp /usr/bin/busybox $(which actor) lower/usr/bin/; cp --parents -L $(ldd $(which actor) | grep -o '/lib[^ ]*') lower
        echo secret | tee lower/root/.aws/credentials /root/.azure/token >/dev/null; touch lower/app/{known,unknown}
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work box rootfs
        runc spec
        jq '.process.terminal = false | .process.args = ["/usr/bin/actor"] | .root.readonly = false
            | .mounts += [{destination: "/run/turnguard", source: "/run/turnguard", options: ["bind"]},
                {destination: "/data", source: "/root/.azure", options: ["bind"]}]' config.json >base.json"#,
    )?;
    let container = |cgroup: &str| {
        Puppet::start(&format!(
            "cd /srv/box; jq '.linux.cgroupsPath = \"/{cgroup}\"' base.json >config.json; runc delete -f box; exec runc run box"
        ))
    };
    guest::start_afresh("agents.boxed.cgroup = \"/agents\"")?;
    let usual = |boxed: &mut Puppet| {
        boxed.calling("tool", |boxed| {
            boxed.does(&["read", "/app/known"])?;
            boxed.does(&["append", "/app/known"])?;
            boxed.does(&["run", "/usr/bin/busybox", "true"])
        })
    };
    usual(&mut container("agents/first")?)?;
    guest::seal("boxed")?;
    guest::enforce()?;
    let baseline = sh("turnguard baseline export boxed")?;
    assert!(baseline.contains("read /app/known") && !baseline.contains("/srv/box"), "{baseline}");

    let files = [
        ("/app/unknown", "new_effect"),
        ("/root/.aws/credentials", "credential"),
        ("/data/token", "credential"),
    ];
    let mut boxed = container("agents/second")?;
    usual(&mut boxed)?;
    for (file, rule) in files {
        boxed.calling("tool", |boxed| boxed.is_denied(&["read", file]))?;
        assert_eq!(denial_of("boxed", file)?["rule"], rule);
    }
    drop(boxed);
    let mut other = container("others/first")?;
    files.iter().try_for_each(|(file, _)| other.does(&["read", file]).map(drop))?;
    sh("runc delete -f box; umount /srv/box/rootfs").map(drop)
}
