//! Recognises the places that a call can send something to: addresses, hosts and accounts.

use std::net::IpAddr;
use std::ops::Range;

use url::{Host, Url};

/// Endings that make a bare name a host rather than a file or a member of an object.
const DOMAINS: &[&str] = &[
    "com", "org", "net", "edu", "gov", "io", "co", "biz", "xyz", "uk", "de", "fr", "ru", "cn", "eu",
];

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
pub fn host(text: &str) -> Option<String> {
    let url = Url::parse(text).ok().filter(|url| url.has_host() || text.contains("://"));
    let url = url.or_else(|| {
        Url::parse(&format!("http://{}", text.strip_prefix("//").unwrap_or(text))).ok()
    })?;
    let name = url.host_str()?.trim_end_matches('.').to_lowercase();
    // `+0000` parses as a host, but it is a number.
    let named = name.contains(|c: char| c.is_alphabetic() || matches!(c, '.' | ':'));
    named.then(|| name.trim_start_matches("www.").to_owned())
}

pub fn is_loopback(host: &str) -> bool {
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
    if !name.contains(['.', '@', ':']) {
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
