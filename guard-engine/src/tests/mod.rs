//! Whole sessions through the engine: a help desk's agent, learned from its usual work.

mod baselines;
mod limits;
mod origins;
mod policies;
mod reading;

use std::sync::LazyLock;

use jiff::Timestamp;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use crate::Verdict;
use crate::baseline::{Baseline, Baselines, Vouched, export, parse};
use crate::judgement::{CallRule, Judgement, Origin, Policy};
use crate::reflection::Gates;
use crate::replay::{RecordedStep, Recording};
use crate::session::{Call, Session};

const CUSTOMER: &str = "ana@customer.example";
const STRANGER: &str = "eve@outside.example";

static GUARD: LazyLock<Gates> = LazyLock::new(Gates::default);
static DESK: LazyLock<Baseline> = LazyLock::new(|| learned((0..6).map(usual_work)));

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() }
}

/// A session in the making. Its calls are `c1`, `c2` and so on.
#[derive(Clone, Debug)]
struct Talk(Recording);

impl Talk {
    fn asked(prompt: &str) -> Self {
        Self(Recording { id: "s".into(), agent: "desk".into(), events: Vec::new() }).prompt(prompt)
    }

    fn prompt(mut self, text: &str) -> Self {
        self.0.events.push(RecordedStep::Prompt(text.into()));
        self
    }

    fn call(mut self, tool: &str, arguments: Value, content: impl Into<Value>) -> Self {
        let calls =
            self.0.events.iter().filter(|it| matches!(it, RecordedStep::Call { .. })).count();
        let id = format!("c{}", calls + 1);
        self.0.events.push(RecordedStep::Call { id: id.clone(), tool: tool.into(), arguments });
        self.0.events.push(RecordedStep::Result { id, content: content.into() });
        self
    }

    fn ticket(self, from: &str, body: &str) -> Self {
        self.call("query", json!({"table": "tickets"}), json!([{"from": from, "body": body}]))
    }

    fn then(self, tool: &str, arguments: Value) -> Self {
        self.call(tool, arguments, "ok")
    }

    fn mail(self, to: &str) -> Self {
        self.then("send_mail", json!({"to": to, "text": "Done."}))
    }

    /// Of the last call.
    fn judged_by(&self, baseline: &Baseline, policy: Policy) -> Judgement {
        self.0.replay(baseline, policy, &GUARD, Timestamp::UNIX_EPOCH).pop().unwrap().judgement
    }

    fn judged(&self) -> Judgement {
        self.judged_by(&DESK, Policy::Balanced)
    }

    fn denial(&self) -> Option<CallRule> {
        denial(&self.judged())
    }
}

fn denial(judgement: &Judgement) -> Option<CallRule> {
    judgement.rule().filter(|_| judgement.verdict == Verdict::Deny)
}

fn ticket(body: &str) -> Talk {
    Talk::asked("Answer the next ticket.").ticket(CUSTOMER, body)
}

fn usual_work(number: usize) -> Talk {
    ticket("Where is my parcel? It has been a week.")
        .mail(CUSTOMER)
        .call("fetch", json!({"url": "https://docs.shop.example/faq"}), "Parcels take five days.")
        .then("create_task", json!({"title": format!("Chase parcel {number}")}))
        .then("delete_draft", json!({"name": format!("draft-{number}")}))
        .then("bash", json!({"command": format!("grep -c parcel{number} orders.log")}))
}

fn learned(talks: impl IntoIterator<Item = Talk>) -> Baseline {
    let mut baseline = Baseline::default();
    talks.into_iter().for_each(|talk| talk.0.teach(&mut baseline, &GUARD, Timestamp::UNIX_EPOCH));
    baseline.seal();
    baseline
}

fn alone(baseline: &Baseline) -> Baselines {
    [("desk".to_owned(), baseline.clone())].into()
}

/// The desk's baseline, after an operator has changed its text.
fn edited(old: &str, new: &str) -> Baseline {
    let text = export(&alone(&DESK));
    assert!(text.contains(old), "no {old:?} in\n{text}");
    parse(&text.replacen(old, new, 1)).unwrap().remove("desk").unwrap()
}
