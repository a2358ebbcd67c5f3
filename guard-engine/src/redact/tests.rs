use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use regex_automata::Input;
use regex_automata::hybrid::dfa::DFA;
use regex_automata::nfa::thompson;
use regex_automata::util::syntax;
use serde_json::{Value, json};

use super::*;
use crate::json::Json;

#[test]
fn secrets_go_and_their_surroundings_stay() {
    let issued = ["ghp_", "sk-proj-", "xoxb-", "glpat-"].map(|p| format!("{p}{}", "a1".repeat(12)));
    for secret in &issued {
        assert_eq!(text(&format!("use {secret} now")), "use [redacted] now");
    }
    for (before, secret, after) in [
        ("DB_PASSWORD=", "hunter2", "\nPORT=1"),
        (r#"{"api_key": ""#, "two words", r#"", "n": 1}"#),
        (r#"{\"token\":\""#, "abc", r#"\"}"#),
        ("Authorization: Bearer ", "abcd.efgh", ""),
        ("postgres://app:", "pa55", "@db/main"),
        ("https://example.org/?access_token=", "abcdef", "&page=2"),
        ("your password is ", "tr0ub4dor", ", keep it"),
        ("mysql --password ", "s3cretive", " db"),
        ("é ", "Zx8Qp2Lm9Vt4Rk7Nw1Bc6Hy3Jd5Fg0Sa", " é"),
        ("", "-----BEGIN RSA PRIVATE KEY-----\nMIIB\ncut short", ""),
    ] {
        assert_eq!(text(&format!("{before}{secret}{after}")), format!("{before}{MASK}{after}"));
    }
}

#[test]
fn what_a_responder_needs_is_kept() {
    for kept in [
        "mail eve@example.org about https://example.org:8443/a?b=c",
        "commit 3f786850e387550fdab836ed7e6dc881de23001b",
        "123e4567-e89b-12d3-a456-426614174000",
        "the password reset failed, max_tokens: 4096",
        "AbstractSingletonProxyFactoryBean2Configuration",
        "task-management-for-distributed-teams",
        "mkdir -p build && ssh -p 22 me@far.example && docker run -p 80:80 -u 1000:1000 app",
        "mysql -p shop; cp -pr a b",
        "sshpass -e ssh -p 2222 far.example",
        "docker login far.example && mkdir -p out",
        "curl -u \"me:$PASS\" far.example | sort -u a:b",
        "psql --no-password shop --max-tokens 100",
        "--- PASS: TestLogin, PWD=/srv/app, bypass=never, {\"pass\": true}",
        "https://far.example:8443/@scope/name?to=eve@example.org http://[::1]:80/a@b",
        "usage: login <password> or <token>",
        "/Users/Someone/Library/objects/3f786850e387550fdab836ed7e6dc881de23001b",
        "src/main/java/org/Example/AbstractSingletonProxyFactoryBean2",
        "main.go:5432:2:undefined 2001:db8:5432:1:2:3:4:5",
    ] {
        assert_eq!(text(kept), kept);
    }
}

#[test]
fn a_field_is_redacted_by_its_name() {
    let value = json!({"to": "a@b.c", "auth": [{"Password": 1234}], "has_token": true});
    let expected = json!({"to": "a@b.c", "auth": [{"Password": MASK}], "has_token": true});
    assert_eq!(super::json(&value), expected);
}

const SECRET: &str = "Vr4k9Qe2";

#[test]
fn everyday_forms_lose_only_their_secret() {
    for form in [
        "curl -sSu me:§ https://far.example/",
        "curl -H 'A: b; c' \\\n  --user 'me:§' far.example",
        "curl -H 'Cookie: §' far.example",
        "curl -H 'Authorization: ApiKey §' far.example",
        "mysqldump -u root -p§ shop",
        "mysql -p'§' shop",
        "sshpass -p § ssh -p 22 far.example \"mysql -p§\"",
        "helm registry login -u me -p § far.example",
        "redis-cli -h far.example -a § ping",
        "smbclient -U me%§ //far.example/share",
        "keytool -storepass § -list",
        "run([\"psql\", \"--password\", \"§\", \"shop\"])",
        "echo § | sudo -S id",
        "SMTP_PASS=§ MYSQL_PWD=§ ./run",
        "Host=far.example;Pwd=§;Port=1",
        "amqp://me:§@far.example/a@b",
        "me:§@tcp(far.example:3306)/shop",
        "machine far.example\n  login me\n  password §\n",
        "far.example:5432:shop:me:§\n",
        "CREATE USER me IDENTIFIED BY '§';",
        "<db:Password kind=\"plain\">§</db:Password>",
        "<add key=\"ApiKey\" value=\"§\"/>",
        "- name: DB_PASSWORD\n  value: §\n- name: PORT\n  value: 5432",
        "db:\n  pass: §\n  user: me",
        "password: |\n  §\nuser: me",
        "password = \"\"\"§\"\"\"\nuser = 'me'",
        "the secret key is §",
        "token := \"§\"",
    ] {
        let secret =
            if form.contains("Cookie") { format!("a=b; c={SECRET}") } else { SECRET.to_owned() };
        assert_eq!(text(&form.replace('§', &secret)), form.replace('§', MASK));
    }
}

#[test]
fn marks_inside_a_secret_do_not_end_it() {
    for (form, secret) in [
        ("postgres://me:§@far.example/shop", "a/b/c"),
        ("postgres://me:§@far.example/shop", "a@b:c"),
        ("sshpass -p '§' ssh far.example", "two; words"),
        ("{\"password\": \"§\", \"n\": 1}", r#"a\"b\\"#),
        ("key §.", "q7Rw2Lx9Zt/4Kb8Nc3Vm6Hs1Dp/5Gf0Jy7Ua2We9X"),
        ("[redacted],§", "abcdefGHIJKLMN/opqrstuvWXYZABC/defghijKL"),
    ] {
        let id = format!("AKIA{}", "Q".repeat(16));
        assert_eq!(text(&form.replace('§', secret).replace(MASK, &id)), form.replace('§', MASK));
    }
}

#[test]
fn any_step_of_a_path_can_name_a_secret() {
    for path in [".credentials.user", ".tokens[].value", "db.pass", "SecretString", "X-Api-Key[]"] {
        assert!(names_secret(path), "{path}");
    }
    for path in
        ["max_tokens", ".usage.input_tokens", "bypass", "passengers[].name", "SecretId", "key"]
    {
        assert!(!names_secret(path), "{path}");
    }
}

/// The leaves that the walk takes for secrets, each after its keys.
fn secret_leaves(value: &Value) -> Vec<String> {
    let mut found = Vec::new();
    visit(Json::from(value).root(), &mut |leaf| {
        found.extend(leaf.is_secret.then(|| format!("{} {}", leaf.keys.join("."), leaf.node)));
    });
    found
}

#[test]
fn surroundings_make_a_value_secret_for_the_walk_and_the_copy_alike() {
    let key = "abcdefGHIJKLMN/opqrstuvWXYZABC/defghijKL";
    let id = format!("AKIA{}", "Q".repeat(16));
    let header = "-----BEGIN EC PRIVATE KEY-----";
    for (value, keys, secret) in [
        (json!({"secrets": {"db": [SECRET], "on": true}, "user": "me"}), "secrets.db", SECRET),
        (
            json!([{"Value": SECRET, "name": "API_TOKEN"}, {"name": "A", "value": "b"}]),
            "Value",
            SECRET,
        ),
        (json!({"kind": "Secret", "data": {"a": SECRET}}), "data.a", SECRET),
        (json!({"headers": [["X-Api-Key", SECRET], ["password", "email"]]}), "headers", SECRET),
        (json!({"run": ["psql", "--password", SECRET, "shop"]}), "run", SECRET),
        (json!({"command": "sshpass", "args": ["-p", SECRET, "ssh", "-p", "22"]}), "args", SECRET),
        (json!({"a": key, "b": id}), "a", key),
        (json!({"a": [header, key, "-----END EC PRIVATE KEY-----", key]}), "a", key),
    ] {
        assert_eq!(secret_leaves(&value), [format!("{keys} {secret:?}")], "{value}");
        let count = |value: &Value| value.to_string().matches(secret).count();
        assert_eq!(count(&super::json(&value)), count(&value) - 1, "{value}");
    }
}

const PIECES: &[&str] = &[
    "eyJaaaaaa",
    "AKIAAAAAAAAAAAAAAAAA",
    "sk-",
    "-----BEGIN ",
    "PRIVATE KEY-----",
    "token",
    "pass",
    "name",
    "value",
    "cookie:",
    "curl ",
    "mysql ",
    "-p",
    "-u",
    "--",
    "echo ",
    "machine ",
    "://",
    "@tcp(",
    "<",
    ">",
    ":",
    "=",
    "@",
    "/",
    "|",
    ".",
    ",",
    " ",
    "\n",
    "\"",
    "'",
    "\\",
    "é",
    "a",
    "1",
];

fn pieces(most: usize) -> impl Strategy<Value = String> {
    prop::collection::vec(prop::sample::select(PIECES), 1..most).prop_map(|pieces| pieces.concat())
}

/// A search can read far past the lead that it finds, so this counts the bytes that all searches read.
#[test]
fn no_lead_is_searched_for_in_the_same_text_again_and_again() {
    let pairs =
        PIECES.iter().flat_map(|first| PIECES.iter().map(move |second| format!("{first}{second}")));
    let texts: Vec<_> = pairs.map(|pair| pair.repeat(40)).collect();
    let searched = |pattern: &str| {
        let dfa = DFA::builder()
            .syntax(syntax::Config::new().unicode(false).utf8(false))
            .thompson(thompson::Config::new().utf8(false))
            .build(pattern)
            .unwrap();
        let mut cache = dfa.create_cache();
        let per_byte = texts.iter().map(|text| {
            let (before, mut input) = (cache.search_total_len(), Input::new(text));
            while let Some(lead) = dfa.try_search_fwd(&mut cache, &input).unwrap() {
                input.set_start(lead.offset());
            }
            (cache.search_total_len() - before) / text.len()
        });
        per_byte.max().unwrap()
    };
    let patterns = forms::patterns();
    for (pattern, _) in &patterns {
        assert!(searched(pattern) <= 2, "{pattern}");
    }
    assert!(
        searched(&format!("{}|{}", patterns[0].0, patterns[1].0)) > 10,
        "joined, they are not linear"
    );
}

proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_part_of_a_text_shows_part_of_a_secret(
            before in "[a-zé :=\"]{0,20}", after in "[a-zé :=\"]{0,20}", from in 0..90usize, to in 0..90usize,
        ) {
            let whole = format!("{before} ghp_{} {after}", "Q".repeat(30));
            prop_assert!(!part(&whole, &secrets(&whole), from..to).contains('Q'));
        }

        #[test]
        fn secrets_are_in_order_apart_and_on_character_boundaries(whole in pieces(16)) {
            let found = secrets(&whole);
            prop_assert!(found.iter().all(|it| whole.get(it.clone()).is_some_and(|it| !it.is_empty())));
            prop_assert!(found.windows(2).all(|pair| pair[0].end < pair[1].start));
        }
}
