//! A trial: one repeat of a denied call that only the fixed rules bind. What it does that is new becomes one pending entry.

use hashbrown::HashSet;
use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use crate::baseline::PendingCall;
use crate::effects::{
    Access, Effect, EffectRule, Footprint, Leaf, Operation, Pattern, Place, Target, exact_rule,
    narrow_rules, numbered,
};
use crate::ids::{ApprovalId, StoryId};

/// A trial that is not used by then has lapsed.
pub const LONGEST_WAIT: SignedDuration = SignedDuration::from_hours(7 * 24);
/// What a trial does past so many rules, or so many new entries at the top of its workspace, is not noted.
const MOST_RULES: usize = 10_000;

/// One that has yet to run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trial {
    pub approval: ApprovalId,
    /// Of the agent, the tool and the arguments.
    pub fingerprint: String,
}

pub struct RunningTrial {
    /// Its pending entry, before any effect.
    pub entry: PendingCall,
    /// The names that it has made at the top of the workspace, each with whether that is a folder.
    made: HashSet<(String, bool)>,
}

impl RunningTrial {
    pub fn new(story: StoryId, tool: &str, fingerprint: &str, arguments: &str) -> Self {
        let cause =
            Some(format!("the trial of story {story}: {} {arguments}", tool.escape_debug()));
        let entry = PendingCall {
            cause,
            trial_of: Some(story),
            ..PendingCall::new(&format!("{story} {fingerprint}"), tool)
        };
        Self { entry, made: HashSet::new() }
    }

    /// For each of its effects, new or not.
    pub fn watch(&mut self, effect: &Effect) {
        if let (Some((name, false)), Operation::Create | Operation::Mkdir) =
            (top_of_workspace(effect), effect.operation)
            && self.made.len() < MOST_RULES
        {
            self.made.insert((name.to_owned(), effect.operation == Operation::Mkdir));
        }
    }

    /// Adds what lets a new effect succeed again. One call is thin evidence, so unlike in learning, one file does not
    /// stand for the whole workspace. Says whether there was room.
    pub fn add(&self, rules: &mut Footprint, effect: &Effect, has_profile: bool) -> bool {
        if rules.len() >= MOST_RULES {
            return false;
        }
        match top_of_workspace(effect).filter(|_| effect.operation != Operation::Read) {
            _ if has_profile => rules.extend(narrow_rules(effect)),
            None => _ = rules.approve(effect, &[]),
            Some(top) => {
                let exact =
                    effect.operation.needs().iter().filter_map(|&it| exact_rule(it, effect));
                rules.extend(exact.flat_map(|rule| self.in_workspace(rule, top)));
            }
        }
        true
    }

    fn in_workspace(&self, exact: EffectRule, (top, is_below): (&str, bool)) -> Vec<EffectRule> {
        let Pattern::Path { folder, leaf, .. } = &exact.pattern else { return Vec::new() };
        let spelled = match (folder.split('/').nth(1), leaf) {
            (Some(first), _) => first,
            (None, Leaf::Name(name)) => name,
            _ => return vec![exact],
        };
        let [is_new_file, is_new_folder] =
            [false, true].map(|it| self.made.contains(&(top.to_owned(), it)));
        let rule = |access, folder: &str, leaf| EffectRule {
            access,
            pattern: Pattern::Path { place: Place::Workspace, folder: folder.to_owned(), leaf },
            ..exact.clone()
        };
        let own = |folder: &str, leaf| vec![rule(exact.access, folder, leaf)];
        // What it makes and removes again has another name each time.
        let temporary = |leaf: Leaf| {
            [Access::Write, Access::Delete].map(|it| rule(it, "", leaf.clone())).into()
        };
        match (exact.access, numbered(spelled)) {
            (Access::Delete, _) if is_new_file => temporary(Leaf::Children),
            (Access::Delete, _) if is_new_folder && !is_below => temporary(Leaf::Tree),
            (Access::Exec | Access::Connect, _) => vec![exact],
            (_, Some(_)) if is_new_folder => own("", Leaf::Tree),
            (_, Some(shape)) if !is_below => own("", Leaf::Numbered(shape)),
            _ if is_below || is_new_folder => own(&format!("/{spelled}"), Leaf::Tree),
            _ => vec![exact],
        }
    }
}

/// The first part of its path in the workspace, and whether more follow.
fn top_of_workspace(effect: &Effect) -> Option<(&str, bool)> {
    let Target::Path { path, place: Place::Workspace, below } = &effect.target else { return None };
    let inside = path.get(*below..)?.strip_prefix('/')?;
    Some(inside.split_once('/').map_or((inside, false), |it| (it.0, true)))
}

#[cfg(test)]
mod tests {
    use super::Operation::*;
    use super::*;
    use crate::effects::Ruling;

    fn rules(steps: &[(Operation, &str)]) -> String {
        let (mut trial, mut rules) =
            (RunningTrial::new(StoryId(1), "shell", "f", "{}"), Footprint::default());
        for &(operation, path) in steps {
            let target =
                Target::Path { path: format!("/w/{path}"), place: Place::Workspace, below: 2 };
            let effect = Effect {
                operation,
                target,
                process: Default::default(),
                ruling: Ruling::NoPrecedent,
                blocked: false,
                attempt: false,
            };
            trial.watch(&effect);
            trial.add(&mut rules, &effect, false);
        }
        Vec::from_iter(rules.rules().map(String::from)).join(", ").replace("$WORKSPACE", "")
    }

    #[test]
    fn a_change_in_the_workspace_stands_only_for_its_own_folder_or_name() {
        assert_eq!(
            rules(&[(Unlink, "build/a/b.o"), (Create, "log-7.txt"), (Exec, "tools/run")]),
            "write /log-#.txt, delete /build/**, exec /tools/run"
        );
        assert_eq!(
            rules(&[(Mkdir, "out"), (Create, "out/a"), (Read, "notes")]),
            "read /**, write /out/**"
        );
    }

    #[test]
    fn a_temporary_name_stands_for_any() {
        assert_eq!(rules(&[(Create, "sedAbC"), (RenameFrom, "sedAbC")]), "write /*, delete /*");
        assert_eq!(rules(&[(Mkdir, "tmp.x"), (Unlink, "tmp.x")]), "write /**, delete /**");
    }
}
