use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

fn outline(text: &[u8]) -> Value {
    Outline::of(text).view().source().parse().unwrap()
}

#[test]
fn a_repeated_key_is_refused_at_any_depth_however_it_is_spelled() {
    assert!(read(br#"[{"p":{"to":1,"t\u006f":2}}]"#).is_err());
    assert!(read(br#"{"to":{"to":"to","}":"{"},"cc":[{"to":1},"to"]}"#).is_ok());
    let deep = format!(r#"{}{{"a":0,"b":{{}},"a" :1}}{}"#, "[".repeat(1000), "]".repeat(1000));
    assert!(read(deep.as_bytes()).is_err());
}

#[test]
fn half_a_surrogate_pair_is_read_as_the_replacement_character() {
    let list = read(br#"["a\ud83d", "\ude00\ud83d\ude00", "\\ud83d"]"#).unwrap();
    let texts = Vec::from_iter(list.items().map(JsonView::text));
    assert_eq!(texts, ["a\u{fffd}", "\u{fffd}😀", "\\ud83d"]);
}

#[test]
fn a_change_leaves_every_other_byte_as_it_was_at_any_depth() {
    let deep = format!("{}1.10{}", "[ ".repeat(100_000), "]".repeat(100_000));
    let text = |b: &str| format!(r#"{{"z": {deep}, "list": [1e3 , {{"b": {b}}}], "a": "\u0041"}}"#);
    let old = text("1");
    let change = |item: JsonView| item.is_object().then(|| item.with("b", "new"));
    let new = read(old.as_bytes()).unwrap().edit("list", |list| list.edit_items(change));
    assert!(new.unwrap().to_string() == text(r#""new""#));
}

#[test]
fn an_outline_finds_the_id_of_broken_json() {
    assert_eq!(outline(br#"{"result":{"id":1,"x":NaN},"id":2}"#)["id"], 2);
    assert_eq!(outline(br#"{"id":"a","result":{"text":"cut"#)["id"], "a");
    assert_eq!(outline(b"Server started"), json!({}));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn viewing_and_outlining_agree_with_the_plain_parser(text in r#"[\\"{}\[\],:ud8é]{0,20}"#, number: i64, size in 1..9usize) {
        let value = json!({"a": [{"id": text}, number, 0.5, null, true], "id": text, "z": {}});
        let bytes = format!("{value:#}").into_bytes();
        let view = read(&bytes).unwrap();
        prop_assert_eq!(view.get("a").items().next().unwrap().get("id").text(), text.clone());
        let rebuilt = view.without("a").with("a", JsonText::array(view.get("a").items()));
        prop_assert_eq!(rebuilt.to_string().parse::<Value>().unwrap(), value);
        let mut outline = Outline::default();
        bytes.chunks(size).for_each(|chunk| outline.push(chunk));
        prop_assert_eq!(outline.finish(), json!({"a": 0, "id": text, "z": 0}).into());
    }
}
