//! The ways in which one word names a host.

use super::findings::Findings;

/// A word that is a URL, or an option or a variable's default that is set to one.
pub fn url(word: &str, found: &mut Findings) {
    if !word.contains(':') {
        return;
    }
    let Some((before, _)) = word.split_once("://") else { return };
    let lead = before.trim_end_matches(char::is_alphanumeric);
    if before.contains(char::is_whitespace) {
        return;
    }
    let url = &word[lead.len()..];
    if lead.is_empty() || lead.ends_with(['=', '+']) {
        either_reading(url, found);
    } else if lead.starts_with("${") && lead.ends_with('-') {
        either_reading(url.split('}').next().unwrap_or(url), found);
    }
}

/// A word where a program expects a host, with or without a scheme.
pub fn operand(word: &str, found: &mut Findings) {
    url(word, found);
    let word = match word.split_once(':') {
        Some((_, rest))
            if rest.starts_with("//") && !word[..word.len() - rest.len()].contains('/') =>
        {
            return;
        }
        // curl takes `http:/host`, and socat `TCP4:host:port`.
        Some((kind, rest)) if kind.chars().all(|it| it.is_alphanumeric() || it == '-') => {
            let is_web = ["http", "https", "ftp"].iter().any(|it| it.eq_ignore_ascii_case(kind));
            if is_web { rest.trim_start_matches('/') } else { rest }
        }
        _ => word,
    };
    let authority = word.split(['/', '?', '#']).next().unwrap_or(word);
    let (user, place) = authority.rsplit_once('@').unwrap_or(("", authority));
    // What follows the name is a port, and for socat also options.
    let name = match place.find(']') {
        Some(end) if place.starts_with('[') && place.contains(':') => &place[..=end],
        _ => place.split(':').next().unwrap_or(place),
    };
    let is_named =
        !user.is_empty() || name.contains(['.', ':', '\u{3002}', '\u{ff0e}', '\u{ff61}']);
    let is_other = (user.is_empty() && word.starts_with(['.', '~', '@']))
        || name.contains('=')
        || authority.contains(char::is_whitespace);
    if is_named && !is_other {
        found.host(name);
    }
}

/// `host:path`, as scp, rsync and git take it.
pub fn remote_path(word: &str, needs_user: bool, found: &mut Findings) {
    url(word, found);
    if let Some((host, _)) =
        word.split_once(':').filter(|(host, _)| !needs_user || host.contains('@'))
    {
        operand(host, found);
    }
}

/// Bash connects for a redirection to `/dev/tcp/HOST/PORT`.
pub fn device(path: &str, found: &mut Findings) {
    if let Some(rest) = path.strip_prefix("/dev/tcp/").or_else(|| path.strip_prefix("/dev/udp/")) {
        let name = rest.split('/').next().unwrap_or(rest);
        if name.contains(':') { found.host(&format!("[{name}]")) } else { found.host(name) }
    }
}

/// A browser ends the host at a backslash, and curl takes it for part of the user's name.
fn either_reading(url: &str, found: &mut Findings) {
    found.host(url);
    if url.contains('\\') && url.contains('@') {
        found.host(&url.replace('\\', ""));
    }
}
