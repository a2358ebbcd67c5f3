//! Secrets and the egress proxy, for a user's agent and a unit, against a TLS server on an address that is not local.

use std::fs;
use std::sync::LazyLock;

use anyhow::{Result, anyhow};
use guard_tests::developer::as_user;
use guard_tests::guest::{self, sh};
use guard_tests::puppet::{Puppet, denial_of, denials, shell};
use guard_tests::web::{SECRET, WebServer, company_proxy};
use serde_json::{Value, json};

const FILE: &str = "/srv/token";
const ISSUE: &str = r#"curl -sS -H "Authorization: Bearer $API_TOKEN" https://api.test/issues/7"#;
const OTHER: &str = "curl -sS https://other.test/public";
/// It heeds no variable that names a proxy.
const UNAWARE: &str = "curl -sS --noproxy '*'";

/// `/etc/hosts` gives its address three names, and the host trusts it.
static SERVER: LazyLock<Result<WebServer>> = LazyLock::new(|| {
    sh(&format!(
        "ip address add 192.0.2.7/32 dev lo; ip address add 2001:db8::7/128 dev lo nodad; mkdir -p /srv/web
        id sam || useradd --create-home sam; echo {SECRET} >{FILE}
        printf '192.0.2.7 api.test other.test tenant.test\\n169.254.169.254 metadata.test\\n' >>/etc/hosts"
    ))?;
    let server = WebServer::start(
        "192.0.2.7:443",
        &["api.test", "other.test", "tenant.test"],
        "/srv/web".as_ref(),
    )?;
    fs::write("/usr/local/share/ca-certificates/tests.crt", &server.authority)?;
    sh("cat /usr/local/share/ca-certificates/tests.crt >>/etc/ssl/certs/ca-certificates.crt")?;
    Ok(server)
});

fn prepare(more: &str) -> Result<&'static WebServer> {
    let server = SERVER.as_ref().map_err(|error| anyhow!("{error:#}"))?;
    guest::start_afresh(&format!(
        "{more}\n[[secrets]]\nagent = 'dev'\nenv = 'API_TOKEN'\nfile = '{FILE}'\nhosts = ['api.test']"
    ))?;
    server.take_log();
    Ok(server)
}

fn as_sam(runner: &str) -> Result<Puppet> {
    Puppet::start(&format!(
        "mkdir -p /home/sam/work; chown sam /home/sam/work; cd /home/sam/work; exec {} {runner} actor",
        as_user("sam")
    ))
}

fn agent() -> Result<Puppet> {
    as_sam("turnguard run --agent dev --")
}

/// All that the command prints, in a call of its own, whether or not it succeeds.
fn printed(agent: &mut Puppet, command: &str) -> Result<String> {
    let printed =
        agent.calling("tool", |agent| agent.sh(&format!("({command}) 2>&1 || echo failed")))?;
    assert!(!printed.contains(SECRET), "{printed}");
    Ok(printed)
}

/// Each client's command, and what it prints once it is let in.
fn authenticate(clients: &[(&str, &str)]) -> Result<()> {
    let (server, mut agent) = (prepare("")?, agent()?);
    for enforces in [false, true] {
        for (command, expected) in clients {
            let printed = printed(&mut agent, &format!("rm -rf got; {command}"))?;
            assert!(
                printed.contains(expected) && !printed.contains("failed"),
                "{command}: {printed}"
            );
            assert!(server.take_log().iter().any(|it| it.ends_with("with secret")), "{command}");
        }
        if !enforces {
            guest::seal("dev")?;
            guest::enforce()?;
        }
    }
    assert_eq!(denials("dev")?, [] as [Value; 0]);
    let runtime = agent.does(&["pid"])?;
    let places = format!(
        "/home/sam /tmp /var/lib/turnguard /run/turnguard /run/turnguard-egress/agents /proc/{runtime}/environ"
    );
    assert_eq!(sh(&format!("journalctl | grep -rlsF -D skip {SECRET} - {places} || true"))?, "");
    let memory = format!(
        "awk '$2 ~ /^rw/ {{ sub(/-/, \" \"); print $1, $2 }}' /proc/{runtime}/maps | while read -r from to; do
        dd if=/proc/{runtime}/mem bs=4096 skip=$((0x$from / 4096)) count=$(((0x$to - 0x$from) / 4096)) status=none; done"
    );
    let found =
        sh(&format!("{memory} | grep -aoF -e {SECRET} -e turnguard-placeholder | sort -u"))?;
    assert_eq!(found, "turnguard-placeholder\n");
    Ok(())
}

#[test]
fn curl_git_and_node_authenticate_with_a_secret_that_they_never_hold() -> Result<()> {
    sh("mkdir -p /srv/web; cd /srv/web; rm -rf repo; git init -q repo; cd repo; echo cloned >file; git add file
        git -c user.name=a -c user.email=a@a commit -qm one; git update-server-info")?;
    let fetch = "fetch('https://api.test/node', {headers: {authorization: 'Bearer ' + process.env.API_TOKEN}}).then(it => it.text()).then(console.log)";
    authenticate(&[
        (ISSUE, "Bearer ****"),
        (
            "git clone -q https://git:$API_TOKEN@api.test/files/repo/.git got; cat got/file",
            "cloned",
        ),
        (&format!("node --no-warnings -e \"{fetch}\""), "Bearer ****"),
    ])
}

#[test]
fn slow_pip_npm_and_requests_authenticate_too() -> Result<()> {
    sh(r#"mkdir -p /srv/web; cd /srv/web; mkdir -p simple/tiny npm/tiny package tiny-1.dist-info
        printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1\n' >tiny-1.dist-info/METADATA; touch tiny-1.dist-info/RECORD
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >tiny-1.dist-info/WHEEL
        python3 -m zipfile -c simple/tiny/tiny-1-py3-none-any.whl tiny-1.dist-info
        echo '<!DOCTYPE html><a href="tiny-1-py3-none-any.whl">tiny</a>' >simple/tiny/index
        echo '{"name": "tiny", "version": "1.0.0"}' >package/package.json; tar czf npm/tiny.tgz package
        jq '{name, "dist-tags": {latest: .version}, versions: {(.version): (. + {dist: {tarball: "https://api.test/files/npm/tiny.tgz"}})}}' \
            package/package.json >npm/tiny/index"#)?;
    let requests = "import os, requests; print(requests.get('https://api.test/python', auth=('me', os.environ['API_TOKEN'])).text)";
    let pip = "pip install --disable-pip-version-check --no-cache-dir --target got -i https://me:$API_TOKEN@api.test/files/simple tiny";
    let npm = "npm install --no-audit --no-update-notifier --prefer-online --prefix got --registry https://api.test/files/npm --//api.test/:_authToken=$API_TOKEN tiny";
    authenticate(&[
        (&format!("python3 -c \"{requests}\""), "me:****"),
        (pip, "Successfully installed tiny"),
        (&format!("rm -rf ~/.npm; {npm}"), "added 1 package"),
    ])
}

#[test]
fn a_tool_that_is_set_up_for_the_companys_proxy_is_judged_by_the_real_host() -> Result<()> {
    let (company, heads) = company_proxy(prepare("")?.address)?;
    prepare(&format!("egress.upstream = 'http://{company}'"))?;
    let (mut agent, through) =
        (agent()?, |host| format!("curl -sS --noproxy '' -x {company} https://{host}/public"));
    assert!(printed(&mut agent, &through("other.test"))?.contains("other.test "));
    guest::seal("dev")?;
    guest::enforce()?;
    assert!(printed(&mut agent, &through("other.test"))?.contains("other.test "));
    assert!(printed(&mut agent, &through("tenant.test"))?.contains("403"));
    assert_eq!(heads.lock().map_err(|_| anyhow!("no log"))?.len(), 2);
    as_sam("")?.sh(&through("tenant.test")).map(drop)
}

pub fn reading_issues_is_precedent_for_nothing_else() -> Result<()> {
    let (server, mut agent) = (prepare("")?, agent()?);
    let unaware = ISSUE.replace("curl -sS", UNAWARE);
    let by_ipv6 = format!("{unaware} --resolve api.test:443:[2001:db8::7]");
    let usual = |agent: &mut Puppet| {
        for (command, expected) in [
            (ISSUE, "Bearer ****"),
            (&unaware, "Bearer ****"),
            (&by_ipv6, "Bearer ****"),
            (OTHER, "other.test "),
        ] {
            let printed = printed(agent, command)?;
            assert!(printed.contains(expected), "{command}: {printed}");
        }
        anyhow::Ok(())
    };
    usual(&mut agent)?;
    guest::seal("dev")?;
    guest::enforce()?;
    usual(&mut agent)?;
    assert_eq!(denials("dev")?, [] as [Value; 0]);

    let mut unguarded = as_sam("")?;
    for (command, says, target, rule) in [
        (
            "curl -sS -d x https://api.test/issues/7",
            "no precedent",
            "POST api.test/issues/7",
            "new_effect",
        ),
        ("curl -sS https://tenant.test/public", "403", "tenant.test:443", "new_effect"),
        (
            &format!("{UNAWARE} -d x https://api.test/gists"),
            "no precedent",
            "POST api.test/gists",
            "new_effect",
        ),
        (
            &format!("{UNAWARE} -k -H 'Host: tenant.test' https://192.0.2.7/public"),
            "access denied",
            "192.0.2.7:443",
            "new_effect",
        ),
        (
            &format!("{UNAWARE} -H 'Host: tenant.test' http://other.test:443/public"),
            "tenant.test:443",
            "tenant.test:443",
            "new_effect",
        ),
        (
            "curl -sS -H 'Host: tenant.test' https://api.test/issues/7",
            "fronting",
            "tenant.test through api.test:443",
            "fronting",
        ),
        (
            "curl -sS --connect-to tenant.test:443:other.test:443 https://tenant.test/public",
            "access denied",
            "tenant.test through other.test:443",
            "fronting",
        ),
    ] {
        server.take_log();
        let printed = printed(&mut agent, command)?;
        assert!(printed.contains(says) && server.take_log().is_empty(), "{command}: {printed}");
        let effect = denial_of("dev", target)?;
        assert!(
            effect["rule"] == rule && effect["call"].is_string() && effect["blocked"] == true,
            "{effect}"
        );
        unguarded.sh(command)?;
        assert_eq!(server.take_log().len(), 1, "{command}");
    }
    for step in [["send", "192.0.2.7:443"], ["read", FILE]] {
        agent.is_denied(&step)?;
        unguarded.does(&step)?;
    }
    assert!(denials("dev")?.iter().any(|it| it["rule"] == "past_proxy"));
    let stranger = unguarded.sh("curl -si -x 127.0.0.1:894 http://other.test:443/public")?;
    assert!(stranger.contains("403") && server.take_log().is_empty(), "{stranger}");
    Ok(())
}

#[test]
fn after_reading_issues_an_agent_cannot_post_reach_a_tenant_front_or_go_round() -> Result<()> {
    reading_issues_is_precedent_for_nothing_else()
}

#[test]
fn a_unit_gets_its_placeholder_and_root_reads_neither_the_secret_nor_the_proxy() -> Result<()> {
    let server = prepare("agents.dev.unit = 'web-agent'")?;
    guest::enforce()?;
    let mut unit = Puppet::start(
        "exec systemd-run --quiet --pipe --collect --unit web-agent -E OWN_TOKEN=Fig-tree-2031 $(which actor)",
    )?;
    assert!(printed(&mut unit, ISSUE)?.contains("Bearer ****"));
    assert_eq!(server.take_log(), ["GET api.test/issues/7 with secret"]);
    assert!(printed(&mut unit, "curl -sS http://metadata.test/")?.contains("(credential)"));

    let proxy = sh("systemctl show --value --property=MainPID turnguard-egress")?;
    let proxy = proxy.trim();
    assert_eq!(
        sh(&format!("ps -o user:20= {proxy}; grep CapEff /proc/{proxy}/status"))?,
        "turnguard-egress\nCapEff:\t0000000000000000\n"
    );
    for file in [FILE, "/run/turnguard-egress/private/keys.json", &format!("/proc/{proxy}/environ")]
    {
        unit.is_denied(&["read", file])?;
        Puppet::unguarded()?.does(&["read", file])?;
    }
    unit.is_denied(&["connect-unix", "/run/turnguard/egress.sock"])?;

    let id = unit.open("tool", json!({}))?;
    let content = unit.does(&shell("echo $OWN_TOKEN"))?;
    assert_eq!(
        unit.say(json!({"type": "result", "id": id, "content": content}))?["content"],
        "[masked $OWN_TOKEN]\n"
    );
    let carrying =
        json!({"type": "call", "id": "carrying", "tool": "tool", "arguments": [content]});
    assert_eq!(unit.say(carrying)?["blocked"], true);
    Ok(())
}

#[test]
fn with_the_proxy_dead_enforce_lets_nothing_out_and_audit_goes_on() -> Result<()> {
    let (server, mut agent) = (prepare("")?, agent()?);
    let both = [OTHER.to_owned(), OTHER.replace("curl -sS", UNAWARE)];
    both.iter().try_for_each(|it| printed(&mut agent, it).map(drop))?;
    // No call stays open once the daemon has stopped.
    both.iter().try_for_each(|it| agent.sh(it).map(drop))?;
    guest::seal("dev")?;
    sh("systemctl kill --signal=KILL turnguard-egress")?;
    assert!(printed(&mut agent, OTHER)?.contains("other.test "));

    guest::systemctl("stop turnguard-egress.socket turnguard-egress.service")?;
    for enforces in [false, true] {
        for command in &both {
            server.take_log();
            let id = agent.open("tool", json!({}))?;
            let (outcome, told) =
                (agent.tries(&shell(command))?, agent.close(&id)?["denied_effects"].to_string());
            assert_eq!(
                [outcome.is_err(), told.contains("proxy_down"), server.take_log().is_empty()],
                [enforces; 3],
                "{outcome:?}"
            );
        }
        assert!(sh("turnguard status")?.contains("the egress proxy was down"));
        guest::enforce()?;
    }
    guest::systemctl("stop turnguard")?;
    assert!(both.iter().all(|it| agent.tries(&shell(it)).is_ok_and(|it| it.is_err())));
    assert_eq!(server.take_log(), [] as [String; 0]);
    guest::systemctl("start turnguard")?;
    let denials = denials("dev")?;
    assert!(denials.iter().any(|it| it["rule"] == "past_proxy"), "{denials:#?}");
    Ok(())
}
