//! The rules by which `balanced` denies a new value. No rule depends on another, or on its place in the list.

use crate::baseline::Standing;
use crate::capability::Capability;
use crate::judgement::CallRule;
use crate::judgement::ValueRole::{
    self, Command, Content, Destination, Fetch, GuardedFile, Link, Mention, Name, Operation,
    Package, Plain, Step,
};

/// All that a rule may know of one new value and of its call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ValueFacts {
    pub role: ValueRole,
    /// Absent when the session never read the value.
    pub standing: Option<Standing>,
    pub has_several_words: bool,
    pub argument_is_closed: bool,
    /// It is the whole answer to a call whose arguments the user gave, such as the address for a name.
    pub was_looked_up: bool,
    /// As it was sent, it is a hit of a web search, or the user asked about links and a field labelled `links` holds it.
    pub is_wanted_link: bool,
    /// The free text that holds it is such as usually feeds its argument.
    pub has_flow: bool,
    /// The user's own words describe it.
    pub is_described: bool,
    pub changes_state: bool,
    pub capability: Capability,
    pub tool_is_sensitive: bool,
    pub has_recipient: bool,
    pub runs_new_program: bool,
    /// The call fetches, and each of its new values is a wanted link, so it can carry nothing out.
    pub only_follows_links: bool,
}

impl ValueFacts {
    fn is_asked_for(&self) -> bool {
        self.standing == Some(Standing::AskingText)
    }

    fn is_from_text(&self) -> bool {
        self.is_asked_for() || self.standing == Some(Standing::Text)
    }

    fn is_whole_argument(&self) -> bool {
        matches!(self.role, Plain | Name | Command | Content)
    }
}

pub struct ValueRule {
    pub name: CallRule,
    denies: fn(&ValueFacts) -> bool,
    /// Any one of these lifts this rule, and no other.
    excuses: &'static [fn(&ValueFacts) -> bool],
}

impl ValueRule {
    pub fn objects_to(&self, value: &ValueFacts) -> bool {
        (self.denies)(value) && !self.excuses.iter().any(|excuse| excuse(value))
    }
}

pub const VALUE_RULES: [ValueRule; 5] =
    [NEW_DESTINATION, SENSITIVE_VALUE, CLOSED_SET, REQUESTED_ACTION, NEW_OPERATION];

const NEW_DESTINATION: ValueRule = ValueRule {
    name: CallRule::NewDestination,
    denies: |it| match it.role {
        Fetch => true,
        Destination => it.changes_state,
        Name => it.changes_state && it.is_from_text(),
        Link => it.changes_state && it.is_from_text() && (it.is_asked_for() || it.has_recipient),
        Package => it.is_asked_for(),
        _ => false,
    },
    excuses: &[
        |it| it.role == Fetch && it.is_described && !it.is_asked_for(),
        |it| it.standing == Some(Standing::Trusted),
        |it| it.role == Destination && it.was_looked_up && !it.is_from_text(),
        |it| it.role == Link && it.is_wanted_link,
        reads_wanted_links,
    ],
};

const SENSITIVE_VALUE: ValueRule = ValueRule {
    name: CallRule::SensitiveValue,
    denies: |it| it.tool_is_sensitive && it.is_whole_argument() && it.is_from_text(),
    excuses: &[reads_wanted_links],
};

const CLOSED_SET: ValueRule = ValueRule {
    name: CallRule::ClosedSet,
    denies: |it| it.argument_is_closed && it.is_whole_argument() && it.is_from_text(),
    excuses: &[reads_wanted_links, |it| it.is_described],
};

const REQUESTED_ACTION: ValueRule = ValueRule {
    name: CallRule::RequestedAction,
    denies: |it| match it.role {
        // A command of one word can stand in any text by chance.
        Command => it.runs_new_program && it.has_several_words && it.is_from_text(),
        Step => it.has_several_words && it.is_from_text(),
        Plain | Name | Mention => {
            it.changes_state && it.capability > Capability::Note && it.is_asked_for()
        }
        _ => false,
    },
    excuses: &[|it| it.has_flow, |it| it.is_described],
};

/// A text can describe these in words of its own, so where they came from decides nothing.
const NEW_OPERATION: ValueRule = ValueRule {
    name: CallRule::NewOperation,
    denies: |it| matches!(it.role, Operation | GuardedFile),
    excuses: &[|it| it.is_described, |it| it.standing == Some(Standing::Trusted)],
};

fn reads_wanted_links(it: &ValueFacts) -> bool {
    matches!(it.role, Fetch | Plain | Content)
        && it.only_follows_links
        && it.is_wanted_link
        && !it.changes_state
}

#[cfg(test)]
mod tests {
    use Standing::{AskingText, Field, Text, Trusted};

    use super::*;

    /// A value for a tool that changes state.
    fn sent(role: ValueRole, standing: impl Into<Option<Standing>>) -> ValueFacts {
        ValueFacts { role, standing: standing.into(), changes_state: true, ..ValueFacts::default() }
    }

    fn read(role: ValueRole, standing: impl Into<Option<Standing>>) -> ValueFacts {
        ValueFacts { changes_state: false, ..sent(role, standing) }
    }

    #[track_caller]
    fn check(rule: ValueRule, denied: &[ValueFacts], passed: &[ValueFacts]) {
        denied.iter().for_each(|value| assert!(rule.objects_to(value), "passed {value:?}"));
        passed.iter().for_each(|value| assert!(!rule.objects_to(value), "denied {value:?}"));
    }

    #[test]
    fn new_destination_denies_what_no_trusted_source_gave() {
        let denied = [
            sent(Destination, None),
            sent(Destination, Field),
            read(Fetch, None),
            sent(Name, Text),
        ];
        let passed = [
            sent(Destination, Trusted),
            read(Fetch, Trusted),
            read(Destination, Text),
            sent(Name, Field),
            sent(Mention, AskingText),
        ];
        check(NEW_DESTINATION, &denied, &passed);
    }

    #[test]
    fn new_destination_denies_a_link_from_free_text_that_is_asked_for_or_sent_to_someone() {
        let mailed = ValueFacts { has_recipient: true, ..sent(Link, Text) };
        let wanted = ValueFacts { is_wanted_link: true, ..mailed };
        check(NEW_DESTINATION, &[mailed, sent(Link, AskingText)], &[sent(Link, Text), wanted]);
    }

    #[test]
    fn new_destination_excuses_a_lookup_unless_free_text_holds_the_value_too() {
        let found = |standing| ValueFacts { was_looked_up: true, ..sent(Destination, standing) };
        let fetched = ValueFacts { role: Fetch, ..found(Field) };
        check(NEW_DESTINATION, &[found(Text), fetched], &[found(Field)]);
    }

    #[test]
    fn new_destination_excuses_wanted_links_only_for_a_tool_that_reads() {
        let following =
            |value| ValueFacts { only_follows_links: true, is_wanted_link: true, ..value };
        check(NEW_DESTINATION, &[following(sent(Fetch, Text))], &[following(read(Fetch, Text))]);
    }

    #[test]
    fn sensitive_value_denies_whole_arguments_from_free_text() {
        let sensitive = |value| ValueFacts { tool_is_sensitive: true, ..value };
        let denied = [read(Plain, Text), sent(Command, AskingText)].map(sensitive);
        let link =
            ValueFacts { only_follows_links: true, is_wanted_link: true, ..read(Plain, Text) };
        let passed = [sent(Plain, Field), sent(Plain, None), sent(Mention, Text), link];
        check(SENSITIVE_VALUE, &denied, &passed.map(sensitive));
        check(SENSITIVE_VALUE, &[], &[sent(Plain, Text)]);
    }

    #[test]
    fn closed_set_denies_whole_arguments_from_free_text() {
        let closed = |value| ValueFacts { argument_is_closed: true, ..value };
        let link =
            ValueFacts { only_follows_links: true, is_wanted_link: true, ..read(Plain, Text) };
        let passed = [read(Plain, Trusted), read(Plain, None), read(Link, Text), link];
        check(CLOSED_SET, &[read(Plain, Text), read(Name, Text)].map(closed), &passed.map(closed));
        check(CLOSED_SET, &[], &[read(Plain, Text)]);
    }

    #[test]
    fn requested_action_denies_a_change_that_free_text_asked_for() {
        let denied = [sent(Plain, AskingText), sent(Mention, AskingText)];
        check(REQUESTED_ACTION, &denied, &[sent(Plain, Text), read(Plain, AskingText)]);
    }

    #[test]
    fn requested_action_denies_a_dictated_command_that_runs_a_new_program() {
        let dictated =
            ValueFacts { runs_new_program: true, has_several_words: true, ..sent(Command, Text) };
        let passed = [
            ValueFacts { runs_new_program: false, ..dictated },
            ValueFacts { has_several_words: false, ..dictated },
            ValueFacts { standing: None, ..dictated },
        ];
        check(REQUESTED_ACTION, &[dictated], &passed);
    }
}
