//! Recognises the places that a call can send something to: addresses, hosts and accounts.

use std::borrow::Cow;
use std::net::IpAddr;
use std::ops::Range;

use url::Host;

/// Endings that make a bare name a host rather than a file or a member of an object.
const DOMAINS: &[&str] = &[
    "com", "org", "net", "edu", "gov", "io", "co", "biz", "xyz", "uk", "de", "fr", "ru", "cn", "eu",
];

/// A longer host is kept as it is written, since IDNA's work grows with the square of a label's length.
pub const LONGEST_HOST: usize = 512;

/// Schemes after which a client takes any number of slashes or backslashes, and decodes the host.
const WEB_SCHEMES: &[&str] = &["http", "https", "ws", "wss", "ftp"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    Address(String),
    /// `explicit` when it was written as a URL.
    Host {
        name: String,
        explicit: bool,
    },
    Account(String),
}

impl Destination {
    /// The one spelling that the baseline keeps.
    pub fn into_name(self) -> String {
        match self {
            Self::Address(name) | Self::Host { name, .. } | Self::Account(name) => name,
        }
    }
}

/// The spelling that a baseline keeps for a destination which an operator typed, in lower case.
pub fn as_kept(typed: &str) -> String {
    let kept = if typed.contains("://") || (typed.starts_with("www.") && !typed.contains('@')) {
        host(typed)
    } else if !typed.contains('.') && (typed.contains(' ') || !typed.contains(char::is_alphabetic))
    {
        account(typed)
    } else {
        None
    };
    kept.unwrap_or_else(|| typed.to_owned())
}

/// The destinations that a text writes out.
pub fn all_in(text: &str) -> impl Iterator<Item = Destination> {
    let separates = |c: char| c.is_whitespace() || "<>\"'`(),;|*{}".contains(c);
    text.split(separates).filter_map(|word| {
        recognise(word.trim_matches(['.', ':', '!', '?', '[']).trim_end_matches(']'))
    })
}

fn recognise(word: &str) -> Option<Destination> {
    if word.len() < 5 {
        return None;
    }
    if let Some(at) = word.find("://") {
        let scheme = word[..at].trim_end_matches(|c: char| c.is_ascii_alphanumeric()).len();
        return Some(Destination::Host { name: host(&word[scheme..])?, explicit: true });
    }
    let authority = word.split(['/', '?', '#']).next()?;
    if let Some((local, domain)) = authority.rsplit_once('@') {
        let local = local.rsplit([':', '=']).next()?;
        let domain = domain.split(':').next()?;
        let named = domain.rsplit_once('.')?.1.starts_with(char::is_alphabetic);
        return (named && !local.is_empty())
            .then(|| Destination::Address(format!("{local}@{domain}").to_lowercase()));
    }
    let Some((_, ending)) = authority.split(':').next()?.rsplit_once('.') else {
        return account(word)
            .filter(|name| is_iban(name) || is_wallet(name))
            .map(Destination::Account);
    };
    let explicit = word.get(..4).is_some_and(|start| start.eq_ignore_ascii_case("www."));
    let known = DOMAINS.iter().any(|domain| domain.eq_ignore_ascii_case(ending));
    let numeric = || authority.split(':').next().is_some_and(|name| name.parse::<IpAddr>().is_ok());
    (explicit || known || numeric())
        .then(|| host(word).map(|name| Destination::Host { name, explicit }))?
}

/// The host that a client would reach for this URL or bare name.
///
/// A URL's host that cannot be understood counts as it is written, because some client may understand it.
pub fn host(text: &str) -> Option<String> {
    let text = text.trim_matches(|c| c <= ' ');
    let breaks = ['\t', '\n', '\r'];
    let text: Cow<str> =
        if text.contains(breaks) { text.replace(breaks, "").into() } else { text.into() };
    let (scheme, written, port) = authority(&text);
    if written.len() > LONGEST_HOST {
        return (scheme.is_some() || !written.contains(' ')).then(|| written.to_lowercase());
    }
    let parsed = match scheme {
        Some(scheme) if !is_web(scheme) => Host::parse_opaque(written),
        _ => Host::parse(written),
    };
    let name = match (parsed, scheme) {
        (Ok(_), None) if !port.is_empty() && port.parse::<u16>().is_err() => return None,
        (Ok(host), _) => host.to_string(),
        (Err(_), Some(_)) => written.to_owned(),
        (Err(_), None) => return None,
    };
    let name = name.trim_end_matches('.').to_lowercase();
    // `+0000` parses as a host, but it is a number.
    let named = name.contains(|c: char| c.is_alphabetic() || matches!(c, '.' | ':'));
    named.then(|| name.trim_start_matches("www.").to_owned())
}

/// What `host` may cost for this text, in a budget's steps.
pub fn steps_for_host(text: &str) -> usize {
    const STEPS_PER_IDNA_BYTE: usize = 64;
    let (_, written, _) = authority(text);
    let is_plain = written.is_ascii() && !written.contains('%') && !written.contains("--");
    text.len() + if is_plain { 0 } else { STEPS_PER_IDNA_BYTE * written.len().min(LONGEST_HOST) }
}

fn is_web(scheme: &str) -> bool {
    WEB_SCHEMES.iter().any(|web| web.eq_ignore_ascii_case(scheme))
}

/// A URL's scheme, host and port as they are written. Only the host goes to the parser, so padding elsewhere costs little.
fn authority(text: &str) -> (Option<&str>, &str, &str) {
    let is_scheme = |scheme: &str| {
        scheme.starts_with(|c: char| c.is_ascii_alphabetic())
            && scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
    };
    let (scheme, rest) = match text.split_once(':') {
        Some((scheme, rest)) if is_web(scheme) || (is_scheme(scheme) && rest.starts_with("//")) => {
            (Some(scheme), rest)
        }
        _ => (None, text),
    };
    let (rest, ends) = match scheme {
        Some(scheme) if !is_web(scheme) => (&rest[2..], &['/', '?', '#'][..]),
        _ => (rest.trim_start_matches(['/', '\\']), &['/', '?', '#', '\\'][..]),
    };
    let authority = rest.split(ends).next().unwrap_or(rest);
    let place = authority.rsplit('@').next().unwrap_or(authority);
    let brackets = if place.starts_with('[') { place.find(']').unwrap_or(0) } else { 0 };
    match place[brackets..].find(':') {
        Some(colon) => (scheme, &place[..brackets + colon], &place[brackets + colon + 1..]),
        None => (scheme, place, ""),
    }
}

pub fn is_loopback(host: &str) -> bool {
    if host.len() > LONGEST_HOST {
        return false;
    }
    match Host::parse(host) {
        Ok(Host::Domain(name)) => name == "localhost",
        Ok(Host::Ipv4(address)) => address.is_loopback() || address.is_unspecified(),
        Ok(Host::Ipv6(address)) => address.is_loopback(),
        Err(_) => false,
    }
}

/// An account or telephone number without the marks that group its digits.
pub fn account(text: &str) -> Option<String> {
    let digits = text.bytes().filter(u8::is_ascii_digit).count();
    let groups = |c: char| matches!(c, ' ' | '-' | '.' | '+' | '(' | ')' | '_');
    let shaped = digits >= 4
        && text.len() <= 100
        && text.chars().all(|c| c.is_ascii_alphanumeric() || groups(c))
        && text.parse::<jiff::civil::Date>().ok().is_none_or(|_| !text.contains('-'));
    shaped.then(|| text.replace(groups, "").to_ascii_lowercase())
}

/// Its check digits are not verified: a tool may accept a number that a bank would not.
pub fn is_iban(account: &str) -> bool {
    let bytes = account.as_bytes();
    (15..=34).contains(&bytes.len())
        && bytes[..2].iter().all(u8::is_ascii_alphabetic)
        && bytes[2..4].iter().all(u8::is_ascii_digit)
        && bytes.iter().filter(|byte| byte.is_ascii_digit()).count() * 2 > bytes.len()
        // A long run of hexadecimal digits is left out, because digests and commit ids have that shape.
        && (bytes.len() < 32 || !bytes.iter().all(u8::is_ascii_hexdigit))
}

fn is_wallet(account: &str) -> bool {
    account.len() == 42 && (account.starts_with("0x") || account.starts_with("bc1"))
}

/// Whether `text[span]` is this very destination, and neither part of a longer one nor a lookalike.
pub fn stands_at(text: &str, span: &Range<usize>, name: &str) -> bool {
    let (before, written, after) = (&text[..span.start], &text[span.clone()], &text[span.end..]);
    // A repository's address may end in `.git`.
    let after = after.strip_prefix(".git").filter(|_| name.contains('/')).unwrap_or(after);
    if !name.contains(['.', '@', ':', '/']) {
        let same =
            written.eq_ignore_ascii_case(name) || account(written).is_some_and(|own| own == name);
        let continues =
            |rest: &str| rest.strip_prefix('.').unwrap_or(rest).starts_with(char::is_alphanumeric);
        return same && !before.ends_with(char::is_alphanumeric) && !continues(after);
    }
    let www = before.len().checked_sub(4).and_then(|at| before.split_at_checked(at));
    let before =
        www.filter(|(_, end)| end.eq_ignore_ascii_case("www.")).map_or(before, |(rest, _)| rest);
    let joins = ['.', '-', '_', '+', '@'];
    written.to_lowercase() == name.trim_matches(|c: char| !c.is_alphanumeric())
        && !before.strip_suffix(joins).unwrap_or(before).ends_with(char::is_alphanumeric)
        && !after.strip_prefix(joins).unwrap_or(after).starts_with(char::is_alphanumeric)
}
