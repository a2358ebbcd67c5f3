//! The forms in which a text holds a secret: a pattern for the lead, and how to take what follows it.
//!
//! Each form has a search of its own. In one pattern, a long lead that fails would be searched again after every short one that matches.

use std::ops::Range;
use std::sync::LazyLock;

use regex::bytes::Regex;

use super::flags::PROGRAMS;
use super::names::{FIELD_NAMES, NAMES, compile, compile_within};
use super::tail::Tail;

type TakeSecret = fn(&mut Tail);

/// Formats that their issuers made recognisable.
const ISSUED: &str = r"(?x:
    (?:AKIA|ASIA)[A-Z0-9]{16}
  | (?:gh[pousr]_|github_pat_|glpat-|xox[a-z]-|xapp-|[sr]k_live_|[sr]k_test_|whsec_|AIza|AGE-SECRET-KEY-)[\w-]{10}[\w-]*
  | (?:\b|\\[nrt])(?:sk-|npm_|hf_|pypi-|dop_v1_|hvs\.|ya29\.|SG\.)[\w.-]{15}[\w.-]*\w
  | hooks\.slack\.com/services/[\w/]+)";
const WEB_TOKEN: &str = r"eyJ[\w-]{6}[\w-]*\.[\w-]+\.[\w-]*";
const PRIVATE_KEY: &str = r"-----BEGIN[A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----";

/// A text up to this length is first searched for all leads at once, since most have none.
const SHORT_TEXT: usize = 1024;

pub(super) fn patterns() -> Vec<(String, TakeSecret)> {
    let quote = r#"\\?["']?"#;
    let is = format!(r"{quote}[ \t]*(?:=>|:=|[:=])[ \t]*");
    let names = format!("(?:{NAMES}|{FIELD_NAMES})");
    let programs =
        Vec::from_iter(PROGRAMS.iter().map(|(names, _)| *names)).join(" ").replace(' ', "|");
    let form = |lead: &str, take: TakeSecret| (lead.to_owned(), take);
    vec![
        form(ISSUED, |tail| tail.lead()),
        form(WEB_TOKEN, |tail| tail.lead()),
        form(PRIVATE_KEY, |tail| tail.private_key()),
        form(&format!("(?i:{names}{is})"), |tail| tail.assigned()),
        form(
            r#"(?i:\b(?:pass|pwd|psk)(?:=|\\?["'][ \t]*:[ \t]*))|(?m:^[ \t-]*(?:pass|pwd|psk)[ \t]*[:=][ \t]+)"#,
            |tail| tail.assigned_unless_plain(),
        ),
        form(&format!(r"(?i:(?:\b|_)auth{is}|[?&](?:key|sig|signature)=)"), |tail| {
            tail.assigned_if_encoded()
        }),
        form(
            &format!(r"(?i:\b(?:name|key){is}{quote}[\w.-]*{names}{quote}[\s,]*{quote}value{is})"),
            |tail| tail.assigned(),
        ),
        form(&format!("(?i:(?:{NAMES}) +(?:is:? +)?)"), |tail| tail.mentioned()),
        form(r"(?i:\bbearer +)", |tail| tail.bearer()),
        form(r"(?i:cookie:[ \t]*)", |tail| tail.cookies()),
        form(&format!(r"(?i:<[\w:.-]*{names}(?:\s[^<>]*)?>\s*)"), |tail| tail.element()),
        form(r#"://[^\s/:@"]*:"#, |tail| tail.url_password()),
        form(r#":[^\s"']+?@(?:tcp[46]?|unix)\("#, |tail| tail.data_source()),
        form(r#":[^\s"':@/]+@(?:localhost|[\w-]+\.[\w.-]+)(?::\d|/\w)"#, |tail| tail.data_source()),
        // .netrc, .pgpass and redis.conf
        form(
            r#"\b(?:machine\s+\S+\s+(?:login\s+\S+\s+)?|default\s+login\s+\S+\s+)password\s+|(?:^|[\s"'])[\w.*-]+:(?:\*|[1-6]?[56]43\d):[\w*-]+:[\w*.@-]+:|\b(?:requirepass|masterauth) +"#,
            |tail| tail.next_word(),
        ),
        form(
            r"(?i:\bidentified +(?:with +\w+ +)?by +|\b(?:with|encrypted|login) +password +)",
            |tail| tail.next_quoted(),
        ),
        form(
            r"\becho +(?:-n +)?[^\s|]+ *\| *(?:sudo +-S|(?:sudo +)?chpasswd|[^|\n]*?--password-stdin)",
            |tail| tail.echoed(),
        ),
        form(
            &format!(
                r#"\b(?:{programs})(?:[ \t]|\\?["'],)|\B--?[\w-]*(?i:{names}|pass)(?:[ \t]|\\?["'],)"#
            ),
            |tail| tail.command_line(),
        ),
    ]
}

static ANY_FORM: LazyLock<Regex> = LazyLock::new(|| {
    compile_within(&Vec::from_iter(patterns().into_iter().map(|(lead, _)| lead)).join("|"), 2 << 20)
});

static FORMS: LazyLock<Vec<(Regex, TakeSecret)>> =
    LazyLock::new(|| patterns().iter().map(|(lead, take)| (compile(lead), *take)).collect());

static ANY_ISSUED: LazyLock<Regex> =
    LazyLock::new(|| compile(&[ISSUED, WEB_TOKEN, PRIVATE_KEY].join("|")));

pub fn has_issued(text: &str) -> bool {
    ANY_ISSUED.is_match(text.as_bytes())
}

pub fn find(text: &str, found: &mut Vec<Range<usize>>) {
    let bytes = text.as_bytes();
    if bytes.len() <= SHORT_TEXT && !ANY_FORM.is_match(bytes) {
        return;
    }
    for (regex, take) in &*FORMS {
        let mut at = 0;
        while let Some(lead) = regex.find_at(bytes, at) {
            let mut tail = Tail { text, lead: lead.range(), at: lead.end(), found };
            take(&mut tail);
            at = tail.at;
        }
    }
}
