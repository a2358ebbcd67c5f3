//! Signing in through the HTTP proxy, with a scripted server and authorization server.

use anyhow::{Context, Result};
use guard_tests::gateway::Model;
use guard_tests::host::Host;
use guard_tests::proxy::{HttpProxy, http_reply};
use serde_json::{Value, json};

const RESOURCE: &str = "GET /.well-known/oauth-protected-resource/mcp";

fn will(server: &Model, document: &Value) -> Result<()> {
    server.will(http_reply("200 OK", "", &document.to_string()))
}

fn encoded(url: &str) -> String {
    url.replace(':', "%3A").replace('/', "%2F")
}

fn location(head: &str) -> Result<&str> {
    head.lines().find_map(|line| line.strip_prefix("location: ")).with_context(|| head.to_owned())
}

#[test]
fn each_step_names_the_real_server_and_no_bearer_token_leaves_it() -> Result<()> {
    let (host, server, login) = (Host::start()?, Model::start()?, Model::start()?);
    host.enforce(true)?;
    let real = format!("{}/mcp", server.url);
    let proxy = HttpProxy::start(&host, &real)?;
    let own = format!("http://{}", proxy.address);

    let challenge = |url: &str| {
        format!("www-authenticate: Bearer resource_metadata=\"{url}\", scope=\"a\"\r\n")
    };
    server.will(http_reply("401 No", &challenge(&format!("{}/meta", server.url)), ""))?;
    let (head, _) = proxy.send("POST", "", r#"{"id":1,"method":"ping"}"#)?;
    assert!(head.contains(challenge(&format!("{own}{}", &RESOURCE[4..])).trim_end()), "{head}");

    will(&server, &json!({"resource": real, "authorization_servers": [login.url]}))?;
    let document: Value = proxy.send(RESOURCE, "", "")?.1.parse()?;
    assert_eq!(
        (&document["resource"], &*server.requests()[1].path),
        (&json!(format!("{own}/mcp")), "/meta")
    );
    let issuer = document["authorization_servers"][0].as_str().context("no issuer")?;
    let base = issuer.strip_prefix(&own).context("another issuer")?;

    let metadata = json!({
        "issuer": login.url,
        "authorization_endpoint": format!("{}/page", login.url),
        "token_endpoint": format!("{}/issue", login.url),
        "authorization_response_iss_parameter_supported": true,
    });
    let step = |request: &str| {
        will(&login, &metadata)?;
        proxy.send(request, "", "")
    };
    let shown: Value =
        step(&format!("GET /.well-known/oauth-authorization-server{base}"))?.1.parse()?;
    assert_eq!(shown["issuer"], issuer);

    let asked = format!("resource={own}/mcp&redirect_uri=app://back&state=s");
    let (head, _) = step(&format!("GET {base}/authorize?{asked}"))?;
    let page = location(&head)?;
    assert!(
        page.starts_with(&format!("{}/page?resource={}&", login.url, encoded(&real))),
        "{page}"
    );
    let callback = page.split(['&', '=']).nth(3).context("no callback")?;
    let path = format!("{base}/callback/{}", callback.rsplit("%2F").next().context("no digest")?);
    let back = |state, issuer: &str| step(&format!("GET {path}?code=c&state={state}&iss={issuer}"));
    assert!(back("s", "https://other.example")?.1.contains("another issuer"));
    assert!(back("t", &login.url)?.1.contains("no such sign-in"));
    assert_eq!(
        location(&back("s", &login.url)?.0)?,
        format!("app://back?code=c&state=s&iss={}", encoded(issuer))
    );

    will(&login, &metadata)?;
    will(&login, &json!({"access_token": "t"}))?;
    let (_, token) =
        proxy.send(&format!("POST {base}/token"), "authorization: Bearer old\r\n", &asked)?;
    let seen = login.requests().pop().context("no request")?;
    assert_eq!(seen.body, format!("resource={}&redirect_uri={callback}&state=s", encoded(&real)));
    assert!(token.contains("access_token") && !seen.headers.contains_key("authorization"));
    Ok(())
}

#[test]
fn the_metadata_of_another_resource_is_not_made_to_fit_and_no_request_chooses_an_issuer()
-> Result<()> {
    let (host, server, other) = (Host::start()?, Model::start()?, Model::start()?);
    let proxy = HttpProxy::start(&host, &format!("{}/mcp", server.url))?;
    let foreign =
        json!({"resource": "https://bank.example/mcp", "authorization_servers": [other.url]});
    will(&server, &foreign)?;
    assert_eq!(proxy.send(RESOURCE, "", "")?.1.parse::<Value>()?, foreign);
    for path in [
        format!("/.well-known/oauth-authorization-server/{}", other.url),
        "/.well-known/other".into(),
    ] {
        assert!(
            proxy.send(&format!("GET {path}?resource={}", other.url), "", "")?.0.contains(" 404 ")
        );
    }
    assert!(other.requests().is_empty());
    Ok(())
}
