//! HTTP requests as effects, and rules such as `request GET api.example.org/repos/*/issues/#`.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::escape::{escape, literal, numbered};

const USUAL_PORT: u16 = 443;
/// How many requests that differ in one place are precedent for any value there: of those that read, of those that
/// change something, and of either where that place says what is done.
const READ_ALIKE: usize = 3;
const CHANGED_ALIKE: usize = 4;
const MANY_ALIKE: usize = 8;
/// A part of a path that has so many hexadecimal digits, and no other letter, names one object.
const SHORTEST_ID: usize = 20;

/// Without its query, which is neither judged nor recorded.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct HttpRequest {
    pub method: String,
    pub host: String,
    pub port: u16,
    /// As it was sent, from its first slash.
    pub path: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestPattern {
    pub host: String,
    pub port: u16,
    pub method: String,
    /// Between the slashes: a name, one with `#` for each run of digits, `*` for any one, or last `**` for any number.
    pub parts: Vec<String>,
}

fn write_start(f: &mut fmt::Formatter<'_>, method: &str, host: &str, port: u16) -> fmt::Result {
    write!(f, "{method} {host}")?;
    if port == USUAL_PORT { Ok(()) } else { write!(f, ":{port}") }
}

impl fmt::Display for HttpRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_start(f, &self.method, &self.host, self.port)?;
        f.write_str(&escape(self.path.as_bytes()))
    }
}

impl fmt::Display for RequestPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_start(f, &self.method, &self.host, self.port)?;
        self.parts.iter().try_for_each(|part| write!(f, "/{part}"))
    }
}

impl FromStr for RequestPattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let form = "write `request METHOD HOST/PATH`, as in `request GET api.example.org/issues/#`";
        let (method, target) = text.split_once(' ').ok_or(form)?;
        let (authority, path) =
            target.split_once('/').filter(|it| !it.0.ends_with(':')).ok_or(form)?;
        let (host, port) = match authority.rsplit_once(':').filter(|it| !it.1.ends_with(']')) {
            Some((host, port)) => {
                (host, port.parse().map_err(|_| "the port must be a number up to 65535")?)
            }
            None => (authority, USUAL_PORT),
        };
        if host.is_empty() || host.contains('*') || method.contains('*') {
            return Err("name each method and each host: only the path takes wildcards");
        }
        let parts = Vec::from_iter(path.split('/').map(str::to_owned));
        let is_wild = |at, part: &str| part == "*" || (part == "**" && at + 1 == parts.len());
        if parts.iter().enumerate().any(|(at, part)| part.contains('*') && !is_wild(at, part)) {
            return Err("`*` stands for one whole part of the path, and `**` for its end");
        }
        if path.contains('?') {
            return Err("leave the query out: it is not judged");
        }
        Ok(Self {
            host: host.to_ascii_lowercase(),
            port,
            method: method.to_ascii_uppercase(),
            parts,
        })
    }
}

/// Whether some server could take this part for a step up, however often it decodes.
fn may_climb(part: &str) -> bool {
    let mut text = part.to_owned();
    for _ in 0..4 {
        text = percent_decode_str(&text).decode_utf8_lossy().into_owned();
    }
    text.contains("%2")
        || text.replace("\\x5c", "/").split(['/', '\\', ';']).any(|it| it.trim() == "..")
}

fn is_id(part: &str) -> bool {
    part.len() >= SHORTEST_ID && part.bytes().all(|it| it.is_ascii_hexdigit() || it == b'-')
}

fn is_wildcard(part: &str) -> bool {
    part.starts_with('*')
}

impl RequestPattern {
    pub fn exact(HttpRequest { method, host, port, path }: &HttpRequest) -> Self {
        let spelled = |text: &str| literal(&escape(text.as_bytes()));
        let parts = spelled(path).split('/').skip(1).map(str::to_owned).collect();
        Self { host: host.clone(), port: *port, method: spelled(method), parts }
    }

    pub fn is_wide(&self) -> bool {
        self.parts.iter().any(|it| is_wildcard(it))
    }

    fn only_reads(&self) -> bool {
        matches!(&*self.method, "GET" | "HEAD" | "OPTIONS")
    }

    /// Whether it permits all that the other does.
    pub fn covers(&self, other: &Self) -> bool {
        let is_method =
            self.method == other.method || (self.method == "GET" && other.method == "HEAD");
        let (own, is_open) = match self.parts.split_last() {
            Some((last, before)) if last == "**" => (before, true),
            _ => (&self.parts[..], false),
        };
        let Some((same, rest)) = other.parts.split_at_checked(own.len()) else { return false };
        let fits = |(own, part): (&String, &String)| match &**own {
            "*" => !part.is_empty() && part != "**" && !may_climb(part),
            "#" if is_id(part) => true,
            _ if own.contains('#') => own == part || Some(own) == numbered(part).as_ref(),
            _ => own == part,
        };
        is_method
            && (&self.host, self.port) == (&other.host, other.port)
            && own.iter().zip(same).all(fits)
            && (rest.is_empty() || (is_open && !rest.iter().any(|it| may_climb(it))))
    }

    /// What one request is precedent for, beside the rules that its host has already.
    pub fn generalised<'a>(mut self, known: impl Iterator<Item = &'a Self>) -> Self {
        if self.parts.iter().any(|it| may_climb(it)) {
            return self;
        }
        // Where a read takes an id it mostly takes a name too. In a change, a name there may be another operation.
        let any_id = if self.only_reads() { "*" } else { "#" };
        for part in &mut self.parts {
            if !part.is_empty() && part.bytes().all(|it| it.is_ascii_digit()) {
                *part = "#".into();
            } else if is_id(part) {
                *part = any_id.into();
            }
        }
        let alike = Vec::from_iter(known.filter(|it| it.method == self.method));
        // The first part tells what kind of thing is asked for, and the last of a change tells what is done.
        let places = (0..self.parts.len()).rev().map(|at| at..at + 1);
        for place in places.chain((1..self.parts.len().saturating_sub(2)).map(|at| at..at + 2)) {
            let is_inner = place.start > 0 && place.end < self.parts.len();
            let enough = match (self.only_reads(), place.start) {
                (false, 0) => continue,
                (true, 1..) => READ_ALIKE,
                (false, _) if is_inner => CHANGED_ALIKE,
                _ => MANY_ALIKE,
            };
            let mut wider = self.clone();
            wider.parts[place].fill("*".into());
            if wider.covers(&self)
                && alike.iter().filter(|it| wider.covers(it)).count() + 1 >= enough
            {
                return wider;
            }
        }
        let below = Self { parts: vec![self.parts[0].clone(), "**".into()], ..self.clone() };
        let is_tree = alike.iter().filter(|it| below.covers(it)).count() + 1 >= MANY_ALIKE;
        if self.only_reads() && is_tree { below } else { self }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::effects::{
        Effect, EffectRule, Footprint, Operation, Process, Ruling, Target, narrow_rules,
    };

    fn effect(line: &str) -> Effect {
        let (method, path) = line.split_once(' ').unwrap();
        let request = HttpRequest {
            method: method.into(),
            host: "api.test".into(),
            port: 443,
            path: path.into(),
        };
        Effect {
            operation: Operation::Request,
            target: Target::Request(Box::new(request)),
            process: Process::default(),
            ruling: Ruling::NoPrecedent,
            blocked: false,
            attempt: false,
        }
    }

    fn learned(lines: impl IntoIterator<Item = impl AsRef<str>>) -> Footprint {
        let mut footprint = Footprint::default();
        lines.into_iter().for_each(|it| _ = footprint.learn(&effect(it.as_ref()), &[]));
        footprint
    }

    fn text(footprint: &Footprint) -> String {
        Vec::from_iter(footprint.rules().map(String::from)).join("\n")
    }

    fn permits(footprint: &Footprint, line: &str) -> bool {
        footprint.covers(&narrow_rules(&effect(line))[0])
    }

    #[test]
    fn reading_issues_is_precedent_for_more_issues_and_nothing_else() {
        let footprint = learned(["a", "b", "c"].map(|it| format!("GET /repos/{it}/issues/7")));
        assert_eq!(text(&footprint), "request GET api.test/repos/*/issues/#");
        for line in ["GET /repos/d/issues/1024", "HEAD /repos/a%2Fb/issues/1"] {
            assert!(permits(&footprint, line), "{line}");
        }
        for line in [
            "POST /repos/a/issues/7",
            "GET /gists",
            "GET /repos/a/issues/7/events",
            "GET /repos/a/issues/x",
            "GET /repos/a/issues/#",
            "GET /repos//issues/7",
            "GET /repos/../issues/7",
            "GET /repos/%2e%2E/issues/7",
            "GET /repos/..%252fadmin/issues/7",
            "GET /repos/..;x/issues/7",
            "GET /repos/..\\admin/issues/7",
        ] {
            assert!(!permits(&footprint, line), "{line}");
        }
    }

    #[test]
    fn a_change_widens_later_than_a_read_and_never_in_its_first_part() {
        let posts = |count, path: &str| {
            learned(
                (b'a'..)
                    .take(count)
                    .map(|it| format!("POST {}", path.replace('X', &char::from(it).to_string()))),
            )
        };
        assert_eq!(
            [posts(7, "/repo/X").len(), posts(3, "/repos/X/issues").len(), posts(20, "/X").len()],
            [7, 3, 20]
        );
        assert_eq!(text(&posts(4, "/repos/X/X/issues")), "request POST api.test/repos/*/*/issues");
        let files = learned(
            (b'a'..=b'h')
                .map(|it| format!("GET /files{}", format!("/{}", char::from(it)).repeat(4))),
        );
        assert_eq!(text(&files), "request GET api.test/files/**");
        assert!(permits(&files, "GET /files/x") && !permits(&files, "GET /files/x/../../admin"));
    }

    #[test]
    fn a_rule_is_read_in_any_case_or_refused_with_its_cause() {
        let rule: EffectRule = "Request  get API.test:443/A/*".parse().unwrap();
        assert_eq!(rule.to_string(), "request GET api.test/A/*");
        for (text, cause) in [
            ("request GET https://api.test/a", "METHOD HOST/PATH"),
            ("request api.test/a", "METHOD HOST/PATH"),
            ("request GET *.test/a", "each host"),
            ("request GET api.test/**/a", "whole part"),
            ("request GET api.test/a?b", "query"),
        ] {
            assert!(text.parse::<EffectRule>().unwrap_err().to_string().contains(cause), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(18), ..ProptestConfig::default() })]

        #[test]
        fn what_was_learned_is_permitted_and_reads_back(lines in prop::collection::vec("(GET|PUT) (/[ab1.%*# \\\\é]{0,2}){1,4}", 1..30)) {
            let footprint = learned(&lines);
            prop_assert!(lines.iter().all(|it| permits(&footprint, it)));
            for rule in footprint.rules() {
                prop_assert_eq!(rule.to_string().parse::<EffectRule>().unwrap(), rule);
            }
        }
    }
}
