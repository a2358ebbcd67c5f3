use std::collections::BTreeSet;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;
use crate::json::Json;

fn known(value: &str) -> KnownSecrets {
    let mut known = KnownSecrets::default();
    known.add(vec![NamedSecret { name: "KEY".into(), value: value.into() }]);
    known
}

fn mask(secret: &str, text: &str) -> String {
    known(secret).mask(text, &mut BTreeSet::new()).into_owned()
}

#[test]
fn a_variable_holds_a_secret_by_its_name_or_its_form() {
    let environment = [
        "API_TOKEN=h7Fq2-Lm09xz",
        "search_key= 0123456789abcdef ",
        "DATABASE_URL=postgres://app:Tr0ub4dor-and-3@db/app",
        "UNNAMED=ghp_0123456789abcdefghij",
    ];
    let found = secrets_among(&environment.join("\0"));
    let expected =
        ["h7Fq2-Lm09xz", "0123456789abcdef", "Tr0ub4dor-and-3", "ghp_0123456789abcdefghij"];
    assert_eq!(Vec::from_iter(found.iter().map(|it| &it.value)), expected);
    assert_eq!(format!("{:?}", found[0]), "$API_TOKEN");
}

#[test]
fn paths_numbers_stand_ins_and_placeholders_are_no_secrets() {
    let environment = [
        "PWD=/home/Ana/project1",
        "SSH_KEY=~/.ssh/Deploy2024",
        "MAX_TOKEN=123456789012",
        "DB_PASSWORD=change-me-please",
        "TOKEN=Short1",
        "STRIPE_PUBLISHABLE_KEY=pk_0123456789abcdef",
        "COMMIT=3f786850e387550fdab836ed7e6dc881de23001b",
        &format!("API_TOKEN={}", placeholder("dev", "API_TOKEN")),
    ];
    assert_eq!(secrets_among(&environment.join("\0")), []);
}

#[test]
fn keys_and_strings_are_masked_and_the_rest_stays() {
    let mut json =
        Json::from(json!({"a": [1.5, null, "é s3cret-Value1 é"], "s3cret-Value1": true}));
    let mut names = BTreeSet::new();
    known("s3cret-Value1").mask_json(&mut json, &mut names);
    let expected = json!({"a": [1.5, null, "é [masked $KEY] é"], "[masked $KEY]": true});
    assert_eq!((json.root().to_value(), names.len()), (expected, 1));
}

#[test]
fn the_newest_secrets_are_kept() {
    let value = |number| format!("secret-{number:04}-x");
    let mut all = KnownSecrets::default();
    all.add((1..=256).map(|it| NamedSecret { name: "A".into(), value: value(it) }).collect());
    all.add(vec![NamedSecret { name: "B".into(), value: value(0) }]);
    let masked = [0, 255, 256].map(|it| all.mask(&value(it), &mut BTreeSet::new()).into_owned());
    assert_eq!(masked, ["[masked $B]", "[masked $A]", "secret-0256-x"]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(18), cases: 64, ..ProptestConfig::default() })]

    #[test]
    fn a_secret_is_found_in_any_encoding_and_at_any_offset(
        secret in "[!-~]{10,60}", before in "[ -~]{0,5}", after in "[ -~]{0,5}", escaped: u64, width in 2..80_usize,
    ) {
        let around = format!("{before}{secret}{after}");
        let wrapped = |text: String| Vec::from_iter(text.as_bytes().chunks(width).map(String::from_utf8_lossy)).join("\r\n");
        let is_escaped = |at: usize, byte: u8| escaped >> at & 1 == 1 || !byte.is_ascii_alphanumeric();
        let percent = secret.bytes().enumerate().map(|(at, byte)| match is_escaped(at, byte) {
            true => format!("%{byte:02x}"),
            false => char::from(byte).to_string(),
        });
        for text in [
            around.clone(),
            wrapped(STANDARD.encode(&around)),
            URL_SAFE.encode(&around),
            wrapped(hex::encode_upper(&around)),
            format!("é{}é", String::from_iter(percent)),
        ] {
            let once = mask(&secret, &text);
            prop_assert!(once.contains("[masked $KEY]"), "{text}");
            prop_assert_eq!(&mask(&secret, &once), &once);
        }
        prop_assert_eq!(mask(&secret, &secret[1..]), &secret[1..]);
    }

    #[test]
    fn a_stream_is_scrubbed_wherever_it_is_cut(
        secret in "[a-zA-Z0-9_/+]{8,40}", filler in "[ -~]{0,40}", size in 1..300_usize, repeats in 1..12_usize,
    ) {
        let text = format!("{filler} {secret} {} {}", STANDARD.encode(format!("u:{secret}")), &secret[..7]).repeat(repeats);
        let scrubber = Arc::new(Scrubber::new([&*secret]));
        let whole = scrubber.scrub(text.as_bytes()).unwrap();
        let mut stream = StreamScrubber::new(Arc::clone(&scrubber));
        let mut passed = Vec::from_iter(text.as_bytes().chunks(size).flat_map(|it| stream.push(it.to_vec().into()).concat()));
        passed.extend(stream.release());
        prop_assert_eq!(passed, whole);
    }

    #[test]
    fn a_right_guess_is_cut_like_a_wrong_one(secret in "[a-z]{20}", length in 1..20_usize) {
        let cut = |guess: &str| {
            let mut stream = StreamScrubber::new(Arc::new(Scrubber::new([&*secret])));
            [stream.push(format!("it is {guess}").into()).concat().len(), stream.release().len()]
        };
        prop_assert_eq!(cut(&secret[..length]), cut(&"Z".repeat(length)));
    }

    #[test]
    fn a_pause_gives_away_only_what_came_before_it(secret in "[a-z]{20}", at in 1..20_usize) {
        let mut stream = StreamScrubber::new(Arc::new(Scrubber::new([&*secret])));
        let (before, after) = (secret[..at].to_owned(), secret[at..].to_owned());
        let passed = [stream.push(before.clone().into()).concat(), stream.release().into(), stream.push(after.into()).concat(), stream.release().into()];
        prop_assert_eq!(passed.concat(), format!("{before:*<20}").into_bytes());
    }
}
