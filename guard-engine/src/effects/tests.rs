use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn effect(operation: Operation, target: Target) -> Effect {
    let process = Process { program: Some("/usr/bin/curl".into()), ..Process::default() };
    Effect { operation, target, process, ruling: Ruling::Learning, blocked: false, attempt: false }
}

/// A path that starts with `~` is in the home.
fn on(operation: Operation, path: &str) -> Effect {
    let (place, path) =
        path.strip_prefix('~').map_or((Place::Filesystem, path), |rest| (Place::Home, rest));
    effect(operation, Target::Path { path: path.to_owned(), place, below: 0 })
}

fn learned(operation: Operation, paths: &[&str]) -> Vec<String> {
    let mut footprint = Footprint::default();
    for path in paths {
        footprint.learn(&on(operation, path), &[]);
    }
    footprint.rules().map(String::from).collect()
}

#[test]
fn installed_code_and_an_applications_own_folder_are_learned_whole() {
    let paths = [
        "/usr/lib/libc.so.6",
        "/opt/tool/lib/a",
        "/srv/venv/site-packages/a/b.py",
        "~/.cache/pip/http/a",
        "/root/.npm/a",
    ];
    let expected = [
        "read /opt/tool/**",
        "read /root/.npm/**",
        "read /srv/venv/site-packages/**",
        "read /usr/**",
        "read $HOME/.cache/pip/**",
    ];
    assert_eq!(learned(Operation::Read, &paths), expected);
}

#[test]
fn loading_the_c_library_is_precedent_for_what_it_reads_now_and_then() {
    let rules = learned(Operation::Read, &["/etc/ld.so.cache"]);
    assert!(rules.contains(&"read /sys/devices/system/cpu/online".to_owned()), "{rules:?}");
}

#[test]
fn programs_are_learned_one_by_one() {
    assert_eq!(
        learned(Operation::Exec, &["/usr/bin/python3", "/usr/bin/python2"]),
        ["exec /usr/bin/python2", "exec /usr/bin/python3"]
    );
}

#[test]
fn new_names_in_one_folder_stop_growing_the_footprint() {
    assert_eq!(
        learned(Operation::Create, &["/var/log/app/2026-01-02.log"]),
        ["write /var/log/app/#-#-#.log"]
    );
    assert_eq!(learned(Operation::Create, &["/srv/out/ab", "/srv/out/cd"]).len(), 2);
    assert_eq!(
        learned(Operation::Create, &["/srv/out/ab", "/srv/out/cd", "/srv/out/ef", "/srv/out/gh"]),
        ["write /srv/out/*"]
    );
    assert_eq!(
        learned(Operation::Mkdir, &["/srv/jobs/a", "/srv/jobs/b", "/srv/jobs/c"]),
        ["write /srv/jobs/**"]
    );
}

#[test]
fn attempts_and_fixed_rules_teach_nothing_and_only_attempts_can_be_approved() {
    let mut footprint = Footprint::default();
    let attempt = Effect { attempt: true, ..on(Operation::Read, "/srv/a") };
    let credential =
        Effect { ruling: Ruling::Fixed(FixedRule::Credential), ..on(Operation::Read, "/srv/key") };
    assert!(!footprint.learn(&attempt, &[]) && !footprint.approve(&credential, &[]));
    assert!(footprint.approve(&attempt, &[]));
}

#[test]
fn a_tool_that_acts_on_an_argument_is_granted_the_next_value_of_it() {
    let url = |value: &str| [Argument { name: "url".into(), value: value.into() }];
    let host =
        Target::Host { name: Some("a.example".into()), address: [192, 0, 2, 1].into(), port: 443 };
    let mut footprint = Footprint::default();
    footprint.learn(&effect(Operation::Connect, host), &url("https://A.example/page"));

    let grants =
        |value| Vec::from_iter(footprint.grants(&url(value)).iter().map(EffectRule::to_string));
    assert_eq!(grants("http://b.example:8080/x"), ["connect b.example:8080 by /usr/bin/curl"]);
    assert!(grants("curl http://b.example/").is_empty() && grants("/etc/passwd").is_empty());
}

#[test]
fn a_malformed_rule_is_refused_with_its_cause() {
    for text in [
        "read",
        "open /a",
        "read a/b",
        "read /a/*/b",
        "read /a/../b",
        "read /a/",
        "connect a.example:1",
        "connect *.example:1 by /p",
        "read /a by /p",
    ] {
        assert!(text.parse::<EffectRule>().is_err(), "{text}");
    }
    assert_eq!(
        "READ  $workspace/**\r".parse::<EffectRule>().unwrap().to_string(),
        "read $WORKSPACE/**"
    );
}

const OPERATIONS: [Operation; 6] = [
    Operation::Read,
    Operation::Write,
    Operation::Create,
    Operation::Mkdir,
    Operation::Unlink,
    Operation::Exec,
];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(11), cases: 128, ..ProptestConfig::default() })]

    #[test]
    fn escaping_loses_no_byte(bytes in prop::collection::vec(prop::sample::select(&b"\\x2a \n\xff\xc3\xa9"[..]), 0..24)) {
        prop_assert_eq!(unescape(&escape(&bytes)), bytes);
    }

    /// Whatever an agent calls its files, a rule on one reads back as itself, and learning it again adds nothing.
    #[test]
    fn what_was_learned_is_covered_and_survives_export(
        steps in prop::collection::vec((prop::sample::select(&OPERATIONS[..]), prop::collection::vec("[ab1*# \\\\{$]{1,3}", 1..15)), 1..12),
    ) {
        let effects = Vec::from_iter(steps.iter().map(|(operation, parts)| on(*operation, &escape(format!("/{}", parts.join("/")).as_bytes()))));
        let mut footprint = Footprint::default();
        for effect in &effects { footprint.learn(effect, &[]); }
        prop_assert!(effects.iter().all(|effect| !footprint.learn(effect, &[])));
        for rule in footprint.rules() {
            prop_assert_eq!(rule.to_string().parse::<EffectRule>()?, rule);
        }
    }

    #[test]
    fn no_amount_of_learning_opens_the_root_a_home_or_etc(
        operation in prop::sample::select(&OPERATIONS[..]),
        folder in prop::sample::select(&["", "/etc", "/home", "/home/a", "/root", "/tmp", "~", "~/.config"][..]),
        names in prop::collection::vec("[a-f]{1,4}[0-9]?", 30),
    ) {
        let mut footprint = Footprint::default();
        for name in names { footprint.learn(&on(operation, &format!("{folder}/{name}")), &[]); }
        let sensitive = on(operation, &format!("{folder}/sensitive"));
        prop_assert!(footprint.learn(&sensitive, &[]));
    }
}

#[test]
fn folders_that_are_named_after_tasks_are_learned_as_one() {
    let logs = [
        "/srv/jobs/fix-login/out.log",
        "/srv/jobs/add-search/out.log",
        "/srv/jobs/tidy-docs/out.log",
    ];
    assert_eq!(learned(Operation::Write, &logs[..2]).len(), 2);
    assert_eq!(learned(Operation::Write, &logs), ["write /srv/jobs/**"]);
    assert_eq!(learned(Operation::Write, &["~/a/notes", "~/b/notes", "~/c/notes"]).len(), 3);
    let in_git = ["~/app/.git/worktrees/fix-login/index.lock", "~/app/.git/config"];
    assert_eq!(
        learned(Operation::Write, &in_git),
        ["write $HOME/app/.git/config", "write $HOME/app/.git/worktrees/**"]
    );
}
