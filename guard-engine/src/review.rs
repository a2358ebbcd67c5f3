//! The order in which `review` brings up the open stories.

use std::cmp::Reverse;
use std::collections::HashMap;

use crate::severity::Severity;
use crate::story::Headline;

/// One answer decides no more stories than fit on a screen.
const LARGEST_GROUP: usize = 20;

/// Gravest first, and then newest first. A group has one agent, severity, outcome and rule. What an outsider led to is
/// also kept apart by session, since each had its own text.
pub fn groups(mut stories: Vec<Headline>) -> Vec<Vec<Headline>> {
    stories.sort_by_key(|it| Reverse((it.severity, it.id)));
    let (mut groups, mut places) = (Vec::<Vec<_>>::new(), HashMap::new());
    for story in stories {
        let session =
            story.session.clone().map(|it| (story.severity >= Severity::High).then_some(it));
        let cause =
            (story.agent.clone(), story.severity as u8, story.outcome, story.rule.clone(), session);
        let place = places.entry(cause).or_insert(groups.len());
        if groups.get(*place).is_none_or(|it| it.len() == LARGEST_GROUP) {
            *place = groups.len();
            groups.push(Vec::new());
        }
        groups[*place].push(story);
    }
    groups
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_gravest_come_first_and_only_those_of_one_cause_share_an_answer() {
        let story = |(id, (severity, session, rule))| {
            let time = "2027-01-01T00:00:00Z";
            let fields = json!({"id": format!("{id}"), "agent": "a", "session": session, "outcome": "blocked", "rule": rule, "summary": "", "first_seen": time, "last_seen": time, "count": 1, "severity": severity});
            serde_json::from_value(fields).unwrap()
        };
        let few =
            [("high", "s", "r"), ("high", "t", "r"), ("high", "s", "r"), ("low", "s", "other")];
        let all =
            (1..).zip(few.into_iter().chain([("low", "s", "r"), ("low", "t", "r")].repeat(11)));
        let found = groups(all.map(story).collect());
        assert_eq!(
            Vec::from_iter(found.iter().map(|it| (it[0].id.0, it.len()))),
            [(3, 2), (2, 1), (26, 20), (6, 2), (4, 1)]
        );
    }
}
