//! The rule behind a story, in words.

use guard_engine::judgement::CallRule;
use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};

/// `None` for a rule that this release does not know, since stories outlive releases.
pub fn explanation(rule: &str) -> Option<&'static str> {
    Some(match rule {
        "new_effect" => "the baseline has no precedent for this effect",
        "credential" => "a fixed rule keeps credentials from the agent",
        "no_delegation" => "a fixed rule keeps the agent from handing work to unguarded processes",
        "self_protection" => "a fixed rule keeps the agent from undoing the guard",
        "past_proxy" => {
            "this agent's web traffic goes only through the egress proxy, which could not take this"
        }
        "proxy_down" => "the egress proxy is down, so none of this agent's web traffic goes out",
        "fronting" => "a connection to one host named another",
        "injection_detected" => "the result repeats input that reads as instructions",
        "unmarked_reflection_quarantine" => "the result repeats its input without marking it",
        "unscanned" => "the result is too large to scan",
        _ => CallRule::deserialize(StrDeserializer::<Error>::new(rule)).ok()?.explanation(),
    })
}
