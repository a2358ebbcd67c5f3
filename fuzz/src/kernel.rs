//! Rules as the kernel is given them, and its records. The daemon keeps these modules private, so they are compiled here too.

#[path = "../../guard-userspace/src/kernel/compile.rs"]
#[expect(dead_code, reason = "the daemon uses the rest")]
mod compile;
#[path = "../../guard-userspace/src/kernel/decode.rs"]
#[expect(dead_code, reason = "the daemon uses the rest")]
mod decode;
#[path = "../../guard-userspace/src/kernel/hosts.rs"]
#[expect(dead_code, reason = "the daemon uses the rest")]
mod hosts;
#[path = "../../guard-userspace/src/kernel/pattern.rs"]
#[expect(dead_code, reason = "the daemon uses the rest")]
mod pattern;

use guard_common::hash::Secret;
use guard_engine::baseline;
use guard_engine::effects::{EffectRule, Target, escape, unescape};
use guard_engine::guard::KernelEvent;

use self::pattern::PathPattern;

const SECRET: Secret = Secret([3, 4]);

/// Names, effect rules and baselines read back as they were written, and a path pattern covers itself.
pub fn rules(data: &[u8]) {
    assert_eq!(unescape(&escape(data)), data);
    let text = String::from_utf8_lossy(data);
    if let Ok(rule) = text.parse::<EffectRule>() {
        compile::compile(SECRET, [&rule]);
        assert_eq!(rule.to_string().parse(), Ok(rule));
    }
    for pattern in PathPattern::parse(&text, &["/home/user".into()]).unwrap_or_default() {
        assert!(pattern.covers(&pattern) && pattern.number(SECRET) != 0);
    }
    if let Ok(baselines) = baseline::parse(&text) {
        let exported = baseline::export(&baselines);
        let again = baseline::parse(&exported).expect("an export can be imported");
        assert_eq!(baseline::export(&again), exported);
    }
}

/// A name that an agent chose holds no control character, and a path can be split at its place.
pub fn records(data: &[u8]) {
    let mut events = Vec::new();
    decode::EventDecoder::new(SECRET).decode(data, &mut events);
    if let Some(KernelEvent::Reads(.., reads)) = events.last() {
        assert!(!reads[0].1.redacted().contains(char::is_control), "{reads:?}");
    }
    let Some(KernelEvent::Effect(_, effect)) = events.pop() else { return };
    if let Target::Path { path, below, .. } = &effect.target {
        assert!(path.get(*below..).is_some_and(|rest| rest.is_empty() || rest.starts_with('/')));
    }
    let kind = data[std::mem::offset_of!(guard_common::event::EventRecord, target)];
    // The kinds from here on are words of the probes' own.
    if kind < guard_common::event::target::KIND {
        assert!(!effect.target.to_string().contains(char::is_control), "{effect:?}");
    }
}
