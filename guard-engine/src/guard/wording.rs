//! What a refusal or a question says to the model, and to the user. An outsider's words stand in it only quoted and short.

use super::agent::Attendance;
use crate::effects::EffectRule;
use crate::ids::StoryId;
use crate::judgement::{CallRule, Deviation, Origin};
use crate::protocol::CallReply;

const LONGEST_QUOTED: usize = 80;
/// A question names so many values, and counts the rest.
const NAMED_VALUES: usize = 3;

fn quoted(text: &str) -> String {
    let cut = text.floor_char_boundary(LONGEST_QUOTED);
    format!("\"{}{}\"", text[..cut].escape_debug(), if cut < text.len() { "…" } else { "" })
}

/// Two lines: what is asked and where it came from, and what a yes opens.
pub fn question(tool: &str, denied: &[Deviation], effects: &[EffectRule]) -> String {
    let mut values = Vec::from_iter(denied.iter().filter(|it| it.rule != CallRule::NewEffect));
    // A command of one step is denied both as the command and as that step.
    values.dedup_by(|a, b| a.value.is_some() && a.value == b.value);
    let named = values.iter().take(NAMED_VALUES).filter_map(|it| it.value.as_deref()).map(quoted);
    let mut named = Vec::from_iter(named).join(", ");
    if let more @ 1.. = values.len().saturating_sub(NAMED_VALUES) {
        named += &format!(" and {more} more");
    }
    let tool = quoted(tool);
    let first = match values.first().map(|it| (it.rule, &it.origin)) {
        None => format!(
            "turnguard stopped this call of {tool} before, because it did something new. Allow it?"
        ),
        Some((rule, origin)) => {
            let source = match origin {
                Origin::FreeText(it) | Origin::Field(it) => {
                    format!(" The result of {} supplied it.", quoted(&it.tool))
                }
                _ => String::new(),
            };
            let with = if named.is_empty() { "" } else { " with " };
            format!(
                "turnguard: allow {tool}{with}{named}? Asked because {}.{source}",
                rule.explanation()
            )
        }
    };
    let effects = effects.iter().map(|it| quoted(it.to_string().trim_end_matches(" by *")));
    let opened =
        (!values.is_empty()).then(|| "do that again".to_owned()).into_iter().chain(effects);
    format!(
        "{first}\nA yes runs this call, and for this session lets the agent: {}.",
        Vec::from_iter(opened).join(", ")
    )
}

impl Attendance {
    fn command(self, story: StoryId) -> String {
        format!("{}turnguard approve {story}", if self.owner_approves { "" } else { "sudo " })
    }

    pub fn denied_call(self, reason: &str, story: StoryId, is_approvable: bool) -> String {
        let (start, before_story) = (
            format!("turnguard denied this call ({reason}). Do not retry it"),
            CallReply::BEFORE_STORY,
        );
        match (self.is_attended(), is_approvable) {
            (false, _) => format!("{start}{before_story}{story}."),
            (true, false) => {
                format!("{start} or work around it, and go on without it{before_story}{story}.")
            }
            (true, true) => format!(
                "{start} or work around it. Go on without it, or tell the user{before_story}{story}, and `{}` in another terminal allows it.",
                self.command(story)
            ),
        }
    }

    /// `will_ask` says that a repeat of the call becomes a question.
    pub fn denied_effects(
        self,
        refusals: &str,
        approvable: Option<StoryId>,
        will_ask: bool,
    ) -> String {
        let next = match approvable {
            _ if !self.is_attended() => "Do not work around that; an operator can review it.".to_owned(),
            None => "Do not work around that. No approval lifts it, so go on without it, and tell the user.".to_owned(),
            Some(story) if will_ask => format!(
                "Do not work around that. If the task needs it, try the same call again, and the user will be asked. `{}` allows it too.",
                self.command(story)
            ),
            Some(story) => format!(
                "Do not work around that. Go on without it, or tell the user that `{}` in another terminal allows it.",
                self.command(story)
            ),
        };
        format!("turnguard made these actions fail: {refusals}. {next}")
    }

    /// For the user.
    pub fn notice(self, what: &str, story: StoryId, is_approvable: bool) -> Option<String> {
        let next = match is_approvable {
            true => format!("To allow it, run in another terminal: {}", self.command(story)),
            false => format!("No approval lifts this. For what does, see: turnguard story {story}"),
        };
        self.is_attended().then(|| format!("turnguard blocked {what} (story {story}). {next}"))
    }
}

pub fn denied_value(first: &Deviation) -> String {
    let value =
        first.value.as_deref().map(|it| format!(" with {}", quoted(it))).unwrap_or_default();
    format!("{}{value}: {}", quoted(&first.tool), first.rule.explanation())
}
