//! docs/containers.md, on Docker and Podman.

use anyhow::{Context, Result};
use guard_tests::manual;
use serde_json::Value;

use crate::node::{on_node, page};

#[test]
fn the_page_on_containers_runs_as_written() -> Result<()> {
    let page = page("containers")?;
    // The guest has no bridge.
    on_node(&format!(
        r#"echo '{{"iptables": false, "bridge": "none"}}' >/etc/docker/daemon.json
        printf '[containers]\nnetns = "none"\n' >/etc/containers/containers.conf
        systemctl start docker; sh /mnt/tests/node/image.sh; docker load </srv/agent.tar
        docker tag localhost/my-agent my-agent; dpkg --install /mnt/turnguard.deb
        echo '{}' >/etc/turnguard/turnguard.toml"#,
        manual::blocks(&page, "toml")[0]
    ))?;
    let outcome = check(&page);
    on_node("dpkg --purge turnguard; systemctl stop docker.socket docker")?;
    outcome
}

fn check(page: &str) -> Result<()> {
    let printed = on_node(&format!("sudo() {{ \"$@\"; }}\n{}", manual::script(page)))?;
    assert!(printed.contains("blocked") && printed.contains("/etc/shadow"), "{printed}");

    let file: Value = serde_json::from_str(manual::blocks(page, "json")[0])?;
    let arguments = Vec::from_iter(
        file["runArgs"].as_array().context("no runArgs")?.iter().map(Value::to_string),
    )
    .join(" ");
    let hook = r#"{"hook_event_name": "PreToolUse", "session_id": "s", "tool_use_id": "t", "tool_name": "Bash", "tool_input": {"command": "ls"}}"#;
    let step = serde_json::json!(["hook", "claude-code", hook]);
    for engine in ["docker", "podman"] {
        assert_eq!(
            on_node(&format!("{engine} run --rm --network none my-agent cat /etc/shadow"))?,
            "kept\n"
        );
    }
    let printed = on_node(&format!(
        "id=$(docker run --detach {arguments} my-agent sleep 999)
        docker exec $id cat /etc/shadow || true; echo '{step}' | docker exec -i $id actor
        docker rm --force $id; turnguard status"
    ))?;
    assert!(
        printed.contains("Permission denied") && printed.contains("channels   hook"),
        "{printed}"
    );
    Ok(())
}
