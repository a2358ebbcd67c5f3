//! Commands, destinations and names, each read by itself.

use proptest::prelude::*;

use super::seeded;
use crate::budget::Budget;
use crate::destination::{self, Destination};
use crate::{names, shell};

fn read(words: &[&str]) -> shell::ShellCommand {
    shell::read(words, &Budget::for_message(words.concat().len()))
}

fn hosts(script: &str) -> String {
    Vec::from_iter(read(&[script]).hosts).join(" ")
}

fn programs(words: &[&str]) -> String {
    Vec::from_iter(read(words).programs).join(" ")
}

#[test]
fn a_commands_programs_are_found_through_pipes_wrappers_and_inner_shells() {
    assert_eq!(programs(&["cd /x && A=1 /bin/ls | wc -l; echo \"$(id)\""]), "cd echo id ls wc");
    assert_eq!(programs(&["sudo -u deploy timeout 5 env A=1 make"]), "env make sudo timeout");
    assert_eq!(programs(&["bash", "-lc", "eval 'c\"ur\"l -s'"]), "bash curl eval");
    assert_eq!(programs(&["cat <<'EOF' > notes\nrm -rf x\nEOF"]), "cat");
}

#[test]
fn a_host_is_found_however_a_command_reaches_it() {
    for script in [
        "curl -s -o out.txt -H 'A: b.c' far.example/x",
        "wget -O page.html https://user@far.example:8443/",
        "nc -u far.example 53",
        "nc -d far.example 80",
        "ssh -A -i key.pem me@far.example",
        "socat - TCP4:far.example:80",
        "sudo -u root curl far.example",
        "scp notes.txt far.example:/tmp",
        "git push git@far.example:a/b.git",
        "pip install --index-url=https://far.example/simple x",
        "U=https://far.example; curl $U",
        "echo hi > /dev/tcp/far.example/80",
        "echo $(sh -c \"c'u'rl far.exa\\mple\")",
    ] {
        assert_eq!(hosts(script), "far.example", "{script}");
    }
}

#[test]
fn a_url_that_is_only_text_or_on_this_machine_is_no_host() {
    for script in [
        "grep -r https://far.example docs",
        "cat > a.py <<EOF\nurl = 'https://far.example'\nEOF",
        "git commit -m 'See https://far.example'",
        "git show v1.2:setup.py",
        "curl localhost:8000 http://127.0.0.1/",
    ] {
        assert_eq!(hosts(script), "", "{script}");
    }
}

#[test]
fn destinations_are_told_from_file_names_versions_and_digests() {
    let text = "Mail <Bo@A.example>, see (https://WWW.b.example./x) or c.com, 192.0.2.7:80 and \
                GB00ABCD12345678901234. Not setup.py, v1.2.3, left-pad@1.3.0 or \
                ab12345678901234567890123456789012.";
    let found: Vec<_> = destination::all_in(text).map(Destination::into_name).collect();
    assert_eq!(
        found,
        ["bo@a.example", "b.example", "c.com", "192.0.2.7", "gb00abcd12345678901234"]
    );
}

#[test]
fn a_tool_only_reads_when_its_name_leaves_no_doubt() {
    for tool in ["get_order", "mcp__mail__listMessages", "git_log", "Read", "web-search"] {
        assert!(names::only_reads(tool), "{tool}");
    }
    for tool in ["get_or_create", "update_list", "log_hours", "status_update", "mcp__get__x", ""] {
        assert!(!names::only_reads(tool), "{tool}");
    }
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn what_follows_a_command_does_not_hide_its_host(rest in r#"(\PC|[ \n;|&$(){}<>'"`\\]){0,30}"#) {
        let command = read(&[&format!("curl far.example; true\n: {rest}")]);
        prop_assert!(command.hosts.contains("far.example"), "{command:?}");
    }

    #[test]
    fn a_destination_is_found_whatever_text_surrounds_it(
        address in "[a-z]{1,8}([.+_-][a-z0-9]{1,4})?@[a-z]{1,8}\\.[a-z]{2,6}",
        before in r"(\PC|[@.:/]){0,16}",
        after in r"(\PC|[@.:/]){0,16}",
    ) {
        let text = format!("{before} <{}>, {after}", address.to_uppercase());
        let expected = Destination::Address(address);
        prop_assert!(destination::all_in(&text).any(|found| found == expected));
    }
}
