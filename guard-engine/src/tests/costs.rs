//! The work that a message costs, counted in the steps of its budget, and the memory that stays.

use super::*;
use crate::reflection::{Prompts, Subject};

const SMALL: usize = 6_000;

/// Makes the JSON of about so many bytes.
type MakeJson = fn(usize) -> String;

const SHAPES: [(&str, MakeJson); 16] = [
    ("prose", |size| text("the quick brown fox jumps. ", size)),
    ("one letter", |size| text("a ", size)),
    ("one word", |size| text("a", size)),
    ("escapes", |size| text("%41\\n&amp;é", size)),
    ("secrets", |size| text("eyJaaaaaaAKIAAAAAAAAAAAAAAAAA token=abcd ", size)),
    ("addresses", |size| {
        json!(numbered(size / 24, |it| format!("u{it}@outside.example")).join(" ")).to_string()
    }),
    ("links", |size| {
        json!(numbered(size / 20, |it| format!("see h{it}.example.com")).join("\n")).to_string()
    }),
    ("digits", |size| format!("[{}0]", "0,1,".repeat(size / 4))),
    ("numbers", |size| format!("[{}]", numbered(size / 7, |it| it.to_string()).join(","))),
    ("tiny objects", |size| format!("[{}0]", r#"{"":0},"#.repeat(size / 7))),
    ("keys", |size| format!("{{{}}}", numbered(size / 12, |it| format!(r#""k{it}":1"#)).join(","))),
    ("JSON in a string", |size| json!(format!("[{}0]", r#"{"":0},"#.repeat(size / 9))).to_string()),
    ("YAML", |size| json!(numbered(size / 12, |it| format!("- a: {it}")).join("\n")).to_string()),
    ("nested commands", |size| text("eval ${x:-$(", size)),
    ("a script", |size| text("ls -l a | grep b; ", size)),
    ("nested arrays", |size| format!("{}{}", "[".repeat(size / 2), "]".repeat(size / 2))),
];

fn text(piece: &str, size: usize) -> String {
    json!(piece.repeat(size / piece.len())).to_string()
}

fn numbered(count: usize, item: impl Fn(usize) -> String) -> Vec<String> {
    (100_000..100_000 + count).map(item).collect()
}

/// The steps of a result with this content, and of calls that send it back under each kind of name.
fn steps(content: &str) -> [u64; 5] {
    let (mut session, content) = (SessionMemory::default(), Json::parse(content).unwrap());
    let (size, prompts) = (content.to_string().len(), &Prompts::default());
    let budget = Budget::for_message(2 * content.root().size());
    let subject = Subject { id: "1", tool: "t", arguments: &content, prompts, content: &content };
    assert!(GATES.inspect_within(&subject, Timestamp::UNIX_EPOCH, &budget).scanned);
    assert!(session.result(&DESK, SentCall::new(&"0".into(), ""), &content, &budget));
    assert!(session.bytes() < 5 * size + (256 << 10), "{} bytes for {size}", session.bytes());
    let [a, b, c, d] = ["x", "to", "body", "command"].map(|name| {
        let arguments = Json::parse(&format!(r#"{{"{name}":{content}}}"#)).unwrap();
        let budget = Budget::for_message(arguments.root().size()).and_searching(session.bytes());
        session.call(
            &DESK,
            (&"1".into(), "delete_draft", &arguments),
            (Tracing::AllValues, None),
            &budget,
        );
        assert!(!budget.is_spent(), "{name}: {:.60}", content.to_string());
        budget.steps()
    });
    [budget.steps(), a, b, c, d]
}

#[test]
fn ten_times_the_input_costs_at_most_twelve_times_the_work_and_fits_its_budget() {
    for (name, make) in SHAPES {
        let [small, large] = [SMALL, 10 * SMALL].map(|size| steps(&make(size)));
        let is_linear = small.iter().zip(large).all(|(small, large)| large <= 12 * small);
        assert!(is_linear, "{name}: {small:?} and {large:?}");
    }
}

#[test]
fn a_search_for_a_rare_value_reads_few_blocks_of_a_long_session() {
    let mut session = SessionMemory::default();
    for number in 0..2000 {
        read(
            &mut session,
            &json!({"body": format!("Parcel {number} is late. {}", "So it goes. ".repeat(20))}),
        );
    }
    let (arguments, budget) =
        (Json::from(json!({"name": "parcel 1234"})), Budget::for_message(1 << 20));
    let (call, _) = session.call(
        &DESK,
        (&"1".into(), "delete_draft", &arguments),
        (Tracing::NewValues, None),
        &budget,
    );
    assert_eq!(call.values[0].sightings.len(), 1);
    assert!(budget.steps() < session.bytes() as u64 / 8, "{}", budget.steps());
}

#[test]
fn a_few_values_that_start_at_every_word_of_a_session_fit_the_budget() {
    let mut session = SessionMemory::default();
    for number in 0..300 {
        read(&mut session, &json!({"body": format!("{}{number}", "late ".repeat(20 + number))}));
    }
    let values = (1..=24).map(|it| (format!("name{it}"), json!("late ".repeat(it).trim_end())));
    let arguments = Json::from(serde_json::Value::Object(values.collect()));
    let budget = Budget::for_message(arguments.root().size()).and_searching(session.bytes());
    let (call, _) = session.call(
        &DESK,
        (&"1".into(), "delete_draft", &arguments),
        (Tracing::NewValues, None),
        &budget,
    );
    assert!(!budget.is_spent(), "{} steps for {} bytes", budget.steps(), session.bytes());
    assert!(call.values.iter().any(|it| !it.sightings.is_empty()));
}
