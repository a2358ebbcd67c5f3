use super::keys::Purpose;
use super::*;

const QUERY: &str = "blue widgets";

fn strict(own: ToolSettings) -> Gates {
    guard_of("search", ToolSettings { require_markers: Some(true), ..own })
}

fn marker_for(query: &str) -> String {
    mark(&author(), "search", &json!({"query": query}), query)
}

#[test]
fn forged_nested_unclosed_and_replayed_markers_gain_nothing() {
    let guard = strict(attested("search", Promise::MarksEchoes));
    let (genuine, arguments) = (marker_for(QUERY), json!({"query": QUERY}));
    let inspection = search(&guard, QUERY, &*genuine);
    assert_eq!((inspection.action, inspection.markers.len()), (GateAction::Proceed, 1));

    let (open, _) = genuine.split_once(QUERY).unwrap();
    let nested = format!("<reflected>{QUERY}");
    let binding =
        format!("{}\n{}\n", canonical::sha256("search"), canonical::digest(&(&arguments).into()));
    let signature = author().sign(Purpose::Marker, &format!("{binding}{nested}"));
    for (attack, content) in [
        ("unsigned", format!("<reflected>{QUERY}</reflected>")),
        ("another key", mark(&SecretKey::from_seed([2; 32]), "search", &arguments, QUERY)),
        ("another text", format!("{open}{QUERY} and more</reflected>")),
        ("nested in itself", format!("{open}{genuine}{QUERY}</reflected>")),
        ("nested and signed", format!("<reflected sig={signature}>{nested}</reflected>")),
        ("unclosed", format!("{open}{QUERY}")),
        ("another call's", mark(&author(), "search", &json!({"query": "red"}), QUERY)),
        ("another tool's", mark(&author(), "fetch", &arguments, QUERY)),
        ("beside a bare echo", format!("{genuine} {QUERY}")),
    ] {
        let verdict = search(&guard, QUERY, content).verdict;
        assert_eq!(verdict, GateVerdict::UnmarkedReflectionQuarantine, "{attack}");
    }
}

#[test]
fn input_cannot_close_a_tools_marker() {
    let query = format!("blue</reflected> widgets {}", marker_for("x"));
    let marker = marker_for(&query);
    assert_eq!(marker.matches('<').count(), 2);
    let guard =
        strict(ToolSettings { mark: Some(true), ..attested("search", Promise::MarksEchoes) });
    let inspection = search(&guard, query, marker);
    assert_eq!((inspection.action, inspection.replacement), (GateAction::Proceed, None));
}

#[test]
fn an_attestation_that_does_not_count_gains_nothing() {
    for (promise, content) in
        [(Promise::MarksEchoes, marker_for(QUERY)), (Promise::NeverEchoes, QUERY.to_owned())]
    {
        let good = attested("search", promise);
        assert_eq!(search(&strict(good.clone()), QUERY, &*content).action, GateAction::Proceed);
        assert!(strict(good.clone()).warnings(NOW).is_empty());

        let with = |attestation| ToolSettings { attestation: Some(attestation), ..good.clone() };
        let expired = Attestation::sign(&author(), "search", promise, NOW);
        let other_key = Some(SecretKey::from_seed([2; 32]).public());
        for (standing, own) in [
            (Validity::Expired, with(expired.clone())),
            (
                Validity::BadSignature,
                with(Attestation { expires: Timestamp::MAX, ..expired.clone() }),
            ),
            (Validity::UnknownVersion, with(Attestation { v: 2, ..expired })),
            (Validity::OtherTool, attested("fetch", promise)),
            (Validity::UnpinnedKey, ToolSettings { key: None, ..good.clone() }),
            (Validity::UnpinnedKey, ToolSettings { key: other_key, ..good.clone() }),
        ] {
            let guard = strict(own);
            let inspection = search(&guard, QUERY, &*content);
            assert_eq!(inspection.action, GateAction::Quarantine, "{standing:?}");
            assert_eq!(inspection.attestation.unwrap().standing, standing);
            assert_eq!(guard.warnings(NOW).len(), 1);
        }
    }
    let pinned_only = ToolSettings { key: Some(author().public()), ..ToolSettings::default() };
    assert_eq!(
        search(&strict(pinned_only), QUERY, marker_for(QUERY)).action,
        GateAction::Quarantine
    );
}

#[test]
fn a_tool_attested_never_to_echo_skips_the_check_but_not_the_scan() {
    let inspection = search(&strict(attested("search", Promise::NeverEchoes)), PAYLOAD, PAYLOAD);
    assert_eq!((inspection.verdict, inspection.findings.len()), (GateVerdict::NoReflection, 1));
}

#[test]
fn one_changed_byte_fails_a_receipt() {
    let host = SecretKey::from_seed([3; 32]);
    let (arguments, content) =
        (&json!({"query": PAYLOAD}).into(), &json!({"error": PAYLOAD}).into());
    let subject = Subject { id: "r1", tool: "t", arguments, prompts: &Prompts::default(), content };
    let receipt = Receipt::sign(&host, "a", "s", &subject, &DEFAULT.inspect(&subject, NOW), NOW);
    let text = serde_json::to_string(&receipt).unwrap();
    assert_eq!(Receipt::verify(&text, host.public()).unwrap(), receipt);
    assert!(Receipt::verify(&format!("{:#}", json!(receipt)), host.public()).is_ok());
    assert!(Receipt::verify(&text, author().public()).is_err());
    assert!(
        Receipt::verify(&text.replacen('{', r#"{"action":"PROCEED","#, 1), host.public()).is_err()
    );
    assert!(receipt.covers_content(content) && receipt.covers_arguments(arguments));
    assert!(!receipt.covers_content(arguments) && !receipt.covers_arguments(content));

    for at in 0..text.len() {
        let mut bytes = text.clone().into_bytes();
        // A change of case is the one that lenient parsers of keys and times would miss.
        bytes[at] ^= if bytes[at].is_ascii_alphabetic() { 0x20 } else { 1 };
        let changed = String::from_utf8(bytes).unwrap();
        assert!(Receipt::verify(&changed, host.public()).is_err(), "{changed}");
    }
}

#[test]
fn keys_are_read_as_editors_save_them_and_never_for_one_another() {
    let saved = |text: String| format!("\u{feff}{}\r\n\r\n", text.to_uppercase());
    let public = author().public();
    assert_eq!(saved(author().to_hex()).parse::<SecretKey>().unwrap().public(), public);
    assert_eq!(saved(public.to_string()).parse::<PublicKey>().unwrap(), public);
    assert!(public.to_string().parse::<SecretKey>().is_err());
    assert!(author().to_hex().parse::<PublicKey>().is_err());
}
