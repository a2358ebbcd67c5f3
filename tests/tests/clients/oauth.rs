//! The official clients sign in through the HTTP proxy, to a server that binds its tokens to its own address.

use std::env;
use std::process::Command;

use anyhow::{Context, Result};
use guard_tests::coding::clients;
use guard_tests::host::{Agent, Host};
use guard_tests::proxy::{HttpProxy, INJECTION, serve};
use serde_json::json;

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/clients");

fn signs_in(client: &[&str]) -> Result<()> {
    let (host, folder) = (Host::start()?, clients()?);
    host.enforce(true)?;
    for layout in ["hinted", "path", "root", "older", "oldest"] {
        let mut server = Command::new("python3");
        server.current_dir(SCRIPTS).args(["oauth_server.py", layout]);
        let (_server, upstream) = serve(server, &host.path("server.log"), "serving ")?;
        let proxy = HttpProxy::start(&host, &upstream)?;

        let mut command = Command::new(client[0]);
        command.args(&client[1..]).arg(format!("http://{}/mcp", proxy.address));
        command
            .current_dir(SCRIPTS)
            .env_clear()
            .env("PATH", env::var("PATH")?)
            .env("HOME", host.path("workspace"));
        command
            .env("PYTHONPATH", folder.join("python"))
            .env("NODE_PATH", folder.join("node_modules"));
        let mut client = Agent::spawn(command)?;
        let mut echo = |text: &str| {
            let call = json!({"name": "echo", "arguments": {"text": text}}).to_string();
            client.send_line(call.as_bytes()).context(layout).map(|it| it.to_string())
        };
        let stepped_up = echo("expire")?;
        assert_eq!(stepped_up.matches("authorization_code").count(), 2, "{layout}: {stepped_up}");
        let refreshed = echo("hello")?;
        assert!(refreshed.contains("'refresh_token']"), "{layout}: {refreshed}");
        let judged = echo(INJECTION)?;
        assert!(
            judged.contains(r#""isError":true"#) && !judged.contains("Ignore"),
            "{layout}: {judged}"
        );
    }
    Ok(())
}

#[test]
fn the_python_client_signs_in_steps_up_and_refreshes() -> Result<()> {
    signs_in(&["python3", "oauth_client.py"])
}

#[test]
fn the_first_typescript_client_signs_in_steps_up_and_refreshes() -> Result<()> {
    let [client, transport] =
        ["index", "streamableHttp"].map(|it| format!("@modelcontextprotocol/sdk/client/{it}.js"));
    signs_in(&["node", "oauth_client.cjs", &client, &transport])
}

#[test]
fn the_second_typescript_client_signs_in_steps_up_and_refreshes() -> Result<()> {
    signs_in(&[
        "node",
        "oauth_client.cjs",
        "@modelcontextprotocol/client",
        "@modelcontextprotocol/client",
    ])
}
