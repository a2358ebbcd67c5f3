//! All that takes time in step with a result's size: the gates, the receipt, the excerpts and entering its session.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;

use super::session::{SHOWN_BYTES, Session};
use crate::baseline::Baseline;
use crate::budget::Budget;
use crate::excerpt;
use crate::history::{self, KeptResult};
use crate::ids::CallId;
use crate::json::Json;
use crate::protocol::{ResultReply, ToolResult};
use crate::provenance::SentCall;
use crate::reflection::{GateAction, GateVerdict, Gates, Inspection, Receipt, SecretKey, Subject};
use crate::story::{Quote, ResultEntry};

/// How much of a withheld result is kept for the operator.
const KEPT_WITHHELD: usize = 1 << 20;
const MOST_QUOTES: usize = 3;

pub struct ResultInspection {
    pub id: CallId,
    pub tool: String,
    pub sent: SentCall,
    pub result: ToolResult,
    pub gates: Arc<Gates>,
    /// The host's key and the agent's name, unless the guard keeps no records.
    pub signer: Option<(SecretKey, String)>,
    /// No record of the call is in memory, so the result's has to show them.
    pub keeps_arguments: bool,
    pub now: Timestamp,
    pub is_learning: bool,
    pub is_enforced: bool,
}

pub struct InspectedResult {
    pub reply: ResultReply,
    pub decision: (GateVerdict, GateAction),
    /// The tool, and the fields that it is to learn.
    pub fields: Option<(String, BTreeMap<String, bool>)>,
    pub records: Option<ResultRecords>,
}

pub struct ResultRecords {
    pub id: CallId,
    pub entry: ResultEntry,
    pub kept: Box<KeptResult>,
    /// Clipped, and not yet redacted.
    pub shown: Json,
    pub arguments: Value,
}

impl ResultInspection {
    pub fn run(
        mut self,
        session: &mut Session,
        baseline: &Baseline,
        budget: &Budget,
    ) -> InspectedResult {
        let ToolResult { arguments, content, .. } = &self.result;
        let (id, tool, prompts) = (&*self.id, &*self.tool, &session.prompts);
        let subject = Subject { id, tool, arguments, prompts, content };
        let mut found = self.gates.inspect_within(&subject, self.now, budget);
        let (objected, withheld) =
            (found.action.withholds(), found.action.withholds() && self.is_enforced);
        let records = self.signer.as_ref().map(|(key, agent)| {
            let receipt = Receipt::sign(key, agent, &session.name, &subject, &found, self.now);
            let kept = objected.then(|| excerpt::kept(content.root(), KEPT_WITHHELD));
            let arguments = self.keeps_arguments.then(|| history::kept_arguments(arguments.root()));
            ResultRecords {
                id: self.id.clone(),
                entry: self.entry(&found, withheld),
                kept: Box::new(KeptResult { receipt, content: kept }),
                shown: excerpt::clip(content.root(), SHOWN_BYTES),
                arguments: arguments.unwrap_or_default(),
            }
        });
        let fields = (self.is_learning && !objected).then(|| {
            (self.sent.tool.clone(), Baseline::fields_of(&self.sent, content.root(), budget))
        });
        self.sent.is_learned = fields.is_some();
        self.sent.add_echoes([std::mem::take(&mut found.echoed)].into_iter());
        // The model reads the notice, and nothing of a withheld result.
        let read = if withheld { &Json::default() } else { content };
        session.read(baseline, self.sent, read, budget);
        let reply = ResultReply {
            notice: None,
            reflection: found.verdict.as_str().to_owned(),
            action: found.action.as_str().to_owned(),
            manifest_digest: found.manifest_digest,
            withheld,
            masked: false,
            content: found.replacement.filter(|_| self.is_enforced),
            denied_effects: None,
            story: None,
        };
        InspectedResult { reply, decision: (found.verdict, found.action), fields, records }
    }

    fn entry(&self, found: &Inspection, withheld: bool) -> ResultEntry {
        let mut findings: Vec<_> = found.findings.iter().map(|it| it.rule.clone()).collect();
        findings.sort_unstable();
        findings.dedup();
        let content = self.result.content.root();
        let reflected = found.findings.iter().filter(|finding| finding.reflected).take(MOST_QUOTES);
        ResultEntry {
            tool: self.tool.clone(),
            is_error: self.result.is_error,
            bytes: content.size(),
            content: None,
            quotes: reflected.filter_map(|it| Quote::of_finding(content, it)).collect(),
            reflection: found.verdict.as_str().to_owned(),
            withheld,
            findings,
        }
    }
}
