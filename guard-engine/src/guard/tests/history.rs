//! What reaches the disk of a session that has no story.

use super::*;
use crate::history::recognise;
use crate::policy::judge;

#[test]
fn no_text_of_a_prompt_or_a_result_reaches_the_disk() {
    let mut rig = Rig::sealed(Policy::Balanced);
    rig.prompt("Ask about the divorce.");
    rig.ticket("My diagnosis is private. See the tickets for more, with password: p4ss-w0rd!");
    rig.call("c2", "query", json!({"table": "tickets"}));
    rig.result("c2", json!("Confidential: yes\nand so on")).unwrap();
    rig.feed(Input::Stop);
    let disk = rig.disk.text().to_lowercase();
    assert!(disk.contains("tickets") && rig.disk.stories.is_empty());
    for word in ["divorce", "diagnosis", "private", "confidential", "p4ss", CUSTOMER] {
        assert!(!disk.contains(word), "{word} is in {disk}");
    }
}

#[test]
fn the_history_keeps_no_more_of_a_call_than_its_kept_arguments() {
    for padding in [0, 5, 15] {
        let mut rig = Rig::sealed(Policy::Balanced);
        let text = |number| format!("value{number:04} {}", "lorem ipsum ".repeat(padding));
        let arguments = (0..500).map(|number| (format!("name{number:04}"), json!(text(number))));
        rig.verdict("query", serde_json::Map::from_iter(arguments).into());
        rig.feed(Input::Stop);
        let (disk, (call, _)) = (rig.disk.text(), rig.disk.history[0].calls().next().unwrap());
        let kept = call.entry.arguments.to_string();
        assert!(kept.len() <= 8 << 10 && kept.contains("value0000"));
        for word in (0..500).flat_map(|it| [format!("value{it:04}"), format!("name{it:04}")]) {
            assert_eq!(disk.contains(&word), kept.contains(&word), "{word}");
        }
    }
}

#[test]
fn a_stored_call_is_judged_again_as_it_was_although_its_values_were_not_kept() {
    for (to, verdict) in [(CUSTOMER, Verdict::Note), (STRANGER, Verdict::Deny)] {
        let mut rig = Rig::sealed(Policy::Balanced);
        rig.ticket("Hello.");
        let mut arguments = serde_json::Map::from_iter(
            (0..400).map(|it| (format!("a{it}"), json!("lorem ipsum dolor"))),
        );
        arguments.insert("to".into(), to.into());
        rig.session = "fresh".into();
        rig.call("0", "bash", json!({}));
        rig.result("0", json!("ok")).unwrap();
        assert_eq!(rig.verdict("send_mail", arguments.into()), verdict);
        rig.feed(Input::Stop);
        let calls = rig.disk.history.iter().flat_map(|batch| batch.calls());
        let mut stored = calls.map(|it| it.1.clone()).find(|it| it.tool == "send_mail").unwrap();
        assert!(!json!(stored).to_string().contains(to));
        recognise(&mut stored, &DESK);
        assert_eq!(judge(&stored, &DESK, Policy::Balanced).verdict, verdict);
    }
}
