//! A story as an OCSF Detection Finding.

use guard_engine::Verdict;
use guard_engine::story::{Detail, Entry, Outcome, Story};
use serde_json::{Value, json};

const SCHEMA_VERSION: &str = "1.8.0";

pub fn finding(story: &Story, hostname: &str) -> Value {
    let headline = &story.headline;
    // A recorded attack was not stopped, so it is more severe than a blocked one.
    let (action, disposition, severity) = match headline.outcome {
        Outcome::Blocked => ((2, "Denied"), (2, "Blocked"), (3, "Medium")),
        Outcome::Recorded => ((1, "Allowed"), (15, "Detected"), (4, "High")),
    };
    let first_seen = headline.first_seen.as_millisecond();
    let mut finding = json!({
        "category_uid": 2, "category_name": "Findings",
        "class_uid": 2004, "class_name": "Detection Finding",
        "activity_id": 1, "activity_name": "Create",
        "type_uid": 200_401, "type_name": "Detection Finding: Create",
        "status_id": 1, "status": "New",
        "action_id": action.0, "action": action.1,
        "disposition_id": disposition.0, "disposition": disposition.1,
        "severity_id": severity.0, "severity": severity.1,
        "is_alert": true,
        "time": first_seen,
        "message": headline.summary,
        "metadata": {
            "version": SCHEMA_VERSION,
            "profiles": ["host", "security_control"],
            "product": {
                "name": "turnguard",
                "vendor_name": "turnguard",
                "version": env!("CARGO_PKG_VERSION"),
            },
        },
        "device": {"type_id": 0, "hostname": hostname},
        "actor": {"app_name": headline.agent},
        "finding_info": {
            "uid": format!("{hostname}/{}/{first_seen}", headline.id),
            "uid_alt": headline.id,
            "title": headline.summary,
            "first_seen_time": first_seen,
            "analytic": {"type_id": 2, "type": "Behavioral", "name": headline.rule},
        },
        "evidences": story.timeline.iter().filter_map(evidence).collect::<Vec<_>>(),
        "remediation": {"desc": format!("On {hostname}, run: turnguard story {}", headline.id)},
    });
    if let Some(session) = &headline.session {
        finding["actor"]["session"] = json!({"uid": session});
    }
    if let Some(pod) = &headline.pod {
        let container = json!({"name": pod.container, "image": pod.image});
        finding["resources"] = json!([{"type": "Pod", "name": pod.name, "uid": pod.uid, "namespace": pod.namespace, "data": container}]);
    }
    finding
}

/// Only what deviated is evidence. Whole results and arguments stay on the host.
fn evidence(entry: &Entry) -> Option<Value> {
    let mut evidence = match &entry.detail {
        Detail::Result(result) if result.withheld || !result.quotes.is_empty() => json!({
            "name": "result",
            "api": {"operation": result.tool},
            "data": {
                "quotes": result.quotes,
                "reflection": result.reflection,
                "withheld": result.withheld,
            },
        }),
        Detail::Call(call) => json!({
            "name": "call",
            "api": {"operation": call.tool},
            "data": {
                "verdict": call.verdict,
                "blocked": call.blocked,
                "deviations": Vec::from_iter(call.deviations.iter().filter(|it| it.verdict == Verdict::Deny)),
            },
        }),
        Detail::Effect(effect) if effect.rule.is_some() => json!({
            "name": "effect",
            "process": {"pid": effect.process.pid, "parent_process": {"pid": effect.process.parent}},
            "data": {
                "operation": effect.operation,
                "target": effect.target,
                "program": effect.process.program,
                "attribution": effect.attribution,
                "rule": effect.rule,
                "blocked": effect.blocked,
            },
        }),
        Detail::Result(_) | Detail::Effect(_) => return None,
    };
    evidence["data"]["turn"] = entry.turn.into();
    evidence["data"]["call"] = entry.call.as_deref().into();
    Some(evidence)
}
