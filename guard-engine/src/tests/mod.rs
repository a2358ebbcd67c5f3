//! Whole sessions through the engine: a help desk's agent, learned from its usual work.

mod baselines;
mod coding;
mod costs;
mod flows;
mod limits;
mod origins;
mod policies;
mod reading;

use std::sync::{Arc, LazyLock};

use jiff::Timestamp;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use crate::Verdict;
use crate::baseline::{Baseline, Baselines, export, parse};
use crate::budget::Budget;
use crate::json::Json;
use crate::judgement::{CallRule, Judgement, Origin, Policy};
use crate::memory::SessionMemory;
use crate::policy::judge;
use crate::provenance::SentCall;
use crate::reflection::Gates;
use crate::replay::{RecordedStep, Replayed, Replayer};
use crate::tracing::Tracing;

pub const CUSTOMER: &str = "ana@customer.example";
pub const STRANGER: &str = "eve@outside.example";

pub static GATES: LazyLock<Arc<Gates>> = LazyLock::new(Arc::default);
pub static DESK: LazyLock<Baseline> = LazyLock::new(|| learned((0..6).map(usual_work)));

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() }
}

/// A session in the making. Its calls are `c1`, `c2` and so on.
#[derive(Clone, Debug)]
struct Talk(Vec<RecordedStep>);

impl Talk {
    fn asked(prompt: &str) -> Self {
        Self(Vec::new()).prompt(prompt)
    }

    fn prompt(mut self, text: &str) -> Self {
        self.0.push(RecordedStep::Prompt(text.into()));
        self
    }

    fn call(mut self, tool: &str, arguments: Value, content: impl Into<Value>) -> Self {
        let calls = self.0.iter().filter(|it| matches!(it, RecordedStep::Call { .. })).count();
        let id = format!("c{}", calls + 1);
        self.0.push(RecordedStep::Call {
            id: id.clone(),
            tool: tool.into(),
            arguments: arguments.into(),
        });
        self.0.push(RecordedStep::Result { id, content: (&content.into()).into() });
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

    fn replayed(&self, baseline: &Baseline, policy: Policy) -> Vec<Replayed> {
        let mut replayer =
            Replayer::new(baseline.clone(), Some(policy), GATES.clone(), Timestamp::UNIX_EPOCH);
        replayer.play(self.0.clone()).unwrap()
    }

    /// Of the last call.
    fn judged_by(&self, baseline: &Baseline, policy: Policy) -> Judgement {
        self.replayed(baseline, policy).pop().unwrap().judgement
    }

    fn judged(&self) -> Judgement {
        self.judged_by(&DESK, Policy::Balanced)
    }

    fn denial(&self) -> Option<CallRule> {
        denial(&self.judged())
    }
}

fn denial(judgement: &Judgement) -> Option<CallRule> {
    if judgement.verdict == Verdict::Deny { judgement.rule() } else { None }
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
    let mut learner =
        Replayer::new(Baseline::default(), None, GATES.clone(), Timestamp::UNIX_EPOCH);
    talks.into_iter().for_each(|talk| drop(learner.play(talk.0).unwrap()));
    let mut baseline = learner.baseline();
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

/// Enters a result whose call is unknown.
fn read(memory: &mut SessionMemory, content: &Value) {
    let content = Json::from(content);
    let budget = Budget::for_message(content.root().size());
    assert!(memory.result(&DESK, SentCall::new(&"0".into(), ""), &content, &budget));
}

fn judged_in(
    memory: &mut SessionMemory,
    baseline: &Baseline,
    tool: &str,
    arguments: &Value,
) -> Judgement {
    let arguments = Json::from(arguments);
    let budget = Budget::for_message(arguments.root().size()).and_searching(memory.bytes());
    let (call, _) =
        memory.call(baseline, (&"1".into(), tool, &arguments), (Tracing::NewValues, None), &budget);
    judge(&call, baseline, Policy::Balanced)
}
