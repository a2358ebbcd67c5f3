use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::*;

fn values() -> impl Strategy<Value = Value> {
    let text = "[a-c\"\\\\\n é😀]{0,6}";
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<i16>().prop_map(|it| Value::from(f64::from(it) / 8.0)),
        text.prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 32, 5, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..5).prop_map(Value::from),
            prop::collection::vec((text, inner), 0..5).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn it_reads_writes_and_digests_what_serde_json_does(value in values()) {
        let json = Json::parse(&format!("{value:#}")).unwrap();
        prop_assert_eq!(json.root().to_value(), value.clone());
        prop_assert_eq!(json.to_string(), value.to_string());
        prop_assert!(json.root().size() <= value.to_string().len());
        let hashed = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        prop_assert_eq!(json.digest(), <[u8; 32]>::from(Sha256::digest(hashed)));
        prop_assert_eq!(json.root().to_json(), Json::from(value));
    }
}

#[test]
fn order_and_repeated_keys_are_kept_but_change_no_digest() {
    let json = Json::parse(r#"{"b": 1, "a": 1.50, "b": 2e0}"#).unwrap();
    assert_eq!(json.to_string(), r#"{"b":1,"a":1.50,"b":2e0}"#);
    assert_eq!(json, json!({"a": 1.5, "b": 2.0}).into());
}

#[test]
fn half_a_surrogate_pair_and_any_depth_are_read() {
    let half = Json::parse(r#""a\ud83d b\ude00\ud83d\ude00""#).unwrap();
    assert_eq!(half.root().as_str(), Some("a\u{fffd} b\u{fffd}😀"));
    let deep = format!("{}\"end\"{}", r#"{"k":"#.repeat(100_000), "}".repeat(100_000));
    let deep = Json::parse(&deep).unwrap();
    assert!(deep.is_flattened() && deep.to_string().contains(r#"["k","k","#));
    assert!(deep.to_string().contains(r#""end"]}"#));
}

#[test]
fn no_shape_takes_more_than_five_times_its_text() {
    for item in ["0", "[]", r#"{"":0}"#, "[[[[[]]]]]", r#""""#] {
        let text = format!("[{}]", vec![item; 10_000].join(","));
        assert!(Json::parse(&text).unwrap().bytes() < 5 * text.len(), "{item}");
    }
}
