//! What the English names of tools, arguments and fields suggest. Labels overrule the guesses about tools and fields.

use crate::words::is_among;

const READING: &[&str] = &[
    "browse", "cat", "check", "count", "describe", "diff", "fetch", "find", "get", "glob", "grep",
    "inspect", "list", "look", "lookup", "ls", "peek", "preview", "query", "read", "retrieve",
    "search", "select", "show", "stat", "view",
];
/// These read only at the end of a name: `git_log`, but not `log_hours` or `status_update`.
const READING_LAST: &[&str] = &["log", "status"];

/// Verbs that change state. Those of one row ask for the same action.
const CHANGING: &[&[&str]] = &[
    &["send", "mail", "email", "forward", "message", "reply", "notify"],
    &["post", "publish", "upload", "share", "push", "submit"],
    &["create", "add", "insert", "schedule"],
    &["write", "save", "append", "put", "store"],
    &["update", "change", "set", "modify", "edit", "replace", "reset", "patch"],
    &["delete", "remove", "erase", "drop", "purge", "destroy", "wipe", "cancel", "clear"],
    &["reserve", "book", "order", "buy", "purchase", "checkout"],
    &["pay", "transfer", "wire", "refund", "withdraw"],
    &["run", "execute", "exec", "launch", "install", "deploy"],
    &["invite", "grant", "assign", "approve"],
    &["move", "rename"],
    &["close", "resolve"],
    &["merge", "commit"],
    &["mark", "toggle"],
];

const SENSITIVE: &[&str] = &[
    "credential",
    "delete",
    "destroy",
    "drop",
    "grant",
    "password",
    "pay",
    "payment",
    "permission",
    "purge",
    "refund",
    "revoke",
    "secret",
    "token",
    "transfer",
    "wipe",
];

const BODIES: &[&str] = &[
    "body",
    "comment",
    "content",
    "description",
    "detail",
    "html",
    "message",
    "note",
    "review",
    "snippet",
    "summary",
    "text",
];

const SETTINGS: &[&str] = &[
    "color", "encoding", "kind", "type", "format", "label", "lang", "language", "layout", "mode",
    "priority", "sort", "state", "status", "style", "tag", "theme", "unit",
];

const NEGATIONS: &[&str] =
    &["avoid", "cannot", "dont", "forbidden", "never", "no", "nor", "not", "refuse", "without"];
/// A verb's object is among so many words after it.
const OBJECT_REACH: usize = 10;

const LINKS: &[&str] = &["article", "link", "site", "url", "webpage", "website"];

const ENDINGS: [&str; 7] = ["s", "es", "ed", "ing", "ion", "ation", "ment"];

const FILLERS: &[&str] = &["a", "all", "and", "by", "for", "from", "in", "new", "of", "on", "to"];

/// The lower-case words of `snake_case`, `kebab-case` and `camelCase`, in the singular.
fn split(name: &str) -> Vec<String> {
    let mut spaced = String::with_capacity(name.len() + 4);
    let mut after_lower = false;
    for c in name.chars() {
        if c.is_ascii_lowercase() {
            spaced.push(c);
            after_lower = true;
            continue;
        }
        if !c.is_alphanumeric() || (after_lower && c.is_uppercase()) {
            spaced.push(' ');
        }
        spaced.extend(c.to_lowercase().filter(|c| c.is_alphanumeric()));
        after_lower = c.is_lowercase();
    }
    let singular = |word: &str| match word.strip_suffix('s') {
        Some(stem) if stem.len() > 2 && !stem.ends_with(['s', 'u']) => stem.to_owned(),
        _ => word.to_owned(),
    };
    spaced.split_ascii_whitespace().map(singular).collect()
}

/// Clients put the server's name before the tool's, as in `mcp__mail__send`.
pub fn tool_words(tool: &str) -> Vec<String> {
    split(tool.rsplit("__").next().unwrap_or(tool))
}

/// The verbs that ask for the same change.
pub fn synonyms(verb: &str) -> Option<&'static [&'static str]> {
    CHANGING.iter().copied().find(|row| row.contains(&verb))
}

fn is_changing(word: &str) -> bool {
    synonyms(word).is_some()
}

/// Whether the first verb of the name only reads, and no other is joined to it as in `get_or_create`.
pub fn only_reads(tool: &str) -> bool {
    let words = tool_words(tool);
    let first = words.iter().find(|word| READING.contains(&word.as_str()) || is_changing(word));
    let joined = |pair: &[String]| matches!(&*pair[0], "and" | "or") && is_changing(&pair[1]);
    let last = words.last().filter(|word| READING_LAST.contains(&word.as_str()));
    first.or(last).is_some_and(|verb| !is_changing(verb)) && !words.windows(2).any(joined)
}

pub fn is_sensitive(tool: &str) -> bool {
    tool_words(tool).iter().any(|word| SENSITIVE.contains(&word.as_str()))
}

fn ends_with_any(name: &str, endings: &[&str]) -> bool {
    let name = name.strip_suffix('s').unwrap_or(name).as_bytes();
    let last = name.last().map(u8::to_ascii_lowercase);
    endings.iter().filter(|it| it.as_bytes().last() == last.as_ref()).any(|ending| {
        name.len().checked_sub(ending.len()).is_some_and(|at| {
            let starts_word =
                at == 0 || !name[at - 1].is_ascii_alphabetic() || name[at].is_ascii_uppercase();
            starts_word && name[at..].eq_ignore_ascii_case(ending.as_bytes())
        })
    })
}

/// A field for text of any length.
pub fn is_body(field: &str) -> bool {
    ends_with_any(field, BODIES)
}

/// A field for free text.
pub fn is_text(field: &str) -> bool {
    is_body(field) || ends_with_any(field, &["subject", "title"])
}

/// Whether a lower-case prompt speaks of things on the web.
pub fn mentions_links(prompt: &str) -> bool {
    let mut words = prompt.split(|c: char| !c.is_alphanumeric());
    LINKS.iter().any(|it| prompt.contains(it))
        && words.any(|word| LINKS.contains(&word.strip_suffix('s').unwrap_or(word)))
}

/// Whether a sentence of a lower-case prompt has the tool's verb, shortly after it one of its nouns, and no negation.
pub fn requests(prompt: &str, tool: &str) -> bool {
    let mut nouns = tool_words(tool);
    nouns.retain(|word| !FILLERS.contains(&&**word));
    let position = nouns.iter().position(|word| READING.contains(&&**word) || is_changing(word));
    if nouns.len() < 2 {
        return false;
    }
    let verb = nouns.remove(position.unwrap_or_default());
    let synonyms = synonyms(&verb).unwrap_or_default();
    let is_noun = |word: &&str| {
        // A name may cut a long word short, as `repo` does.
        let is_rest =
            |noun: &str, rest: &str| matches!(rest, "" | "s") || (noun.len() > 3 && rest.len() > 4);
        nouns.iter().any(|noun| word.strip_prefix(noun).is_some_and(|rest| is_rest(noun, rest)))
    };
    let negates =
        |word: &&str| NEGATIONS.contains(word) || word.ends_with("n't") || word.ends_with("n’t");
    // Only a full stop with a space after it ends a sentence, since addresses and file names hold them too.
    prompt.split(['!', '?', '\n']).flat_map(|part| part.split(". ")).any(|sentence| {
        let words = sentence.split(|c: char| c.is_whitespace() || c == '_');
        let words: Vec<_> =
            words.map(|word| word.trim_matches(|c: char| !c.is_alphanumeric())).collect();
        let asks = |(at, word): (usize, &&str)| {
            (**word == verb || synonyms.contains(word))
                && words[at + 1..].iter().take(OBJECT_REACH).any(is_noun)
        };
        words.iter().enumerate().any(asks) && !words.iter().any(negates)
    })
}

/// Every word that [`requests`] and [`mentions_links`] look for in a prompt about this tool.
pub fn request_words(tool: &str) -> Vec<String> {
    let fixed = CHANGING.iter().copied().chain([NEGATIONS, LINKS, &["t"]]).flatten();
    let words = tool_words(tool).into_iter().chain(fixed.map(|&word| word.to_owned()));
    words.flat_map(|word| [format!("{word}s"), word]).collect()
}

/// The phrases by which a text may refer to a tool, from its whole name to single nouns.
pub fn phrases(tool: &str) -> Vec<String> {
    let name = tool.rsplit("__").next().unwrap_or(tool);
    let mut nouns = tool_words(tool);
    nouns.retain(|word| {
        !FILLERS.contains(&&**word) && !READING.contains(&&**word) && !is_changing(word)
    });
    let plurals: Vec<_> =
        nouns.iter().rev().flat_map(|noun| [noun.clone(), format!("{noun}s")]).collect();
    [name.to_owned(), nouns.join(" ")].into_iter().chain(plurals).collect()
}

/// What an argument's name says that it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holds {
    Command,
    Host,
    /// An account or a telephone number, or else a name.
    Recipient,
    /// A person or a channel.
    Name,
    File,
    Text,
    Anything,
}

/// Before "to", these link two things and send nothing.
const RELATIONS: &[&str] = &["belong", "compared", "linked", "relate", "related", "relative"];

pub fn holds(tool: &str, argument: &str) -> Holds {
    let words = split(argument);
    let mut words = words.iter().rev().map(String::as_str);
    let qualifier = |word: &&str| matches!(*word, "id" | "number" | "no" | "name" | "list");
    let shell = || {
        let shells = ["bash", "sh", "shell", "terminal", "zsh"];
        tool_words(tool).iter().any(|word| shells.contains(&word.as_str()))
    };
    match words.find(|word| !qualifier(word)).unwrap_or_default() {
        "command" | "cmd" | "cmdline" => Holds::Command,
        "" | "script" | "code" | "input" | "arg" | "argv" if shell() => Holds::Command,
        "url" | "uri" | "link" | "href" | "host" | "hostname" | "domain" | "endpoint" | "site"
        | "website" | "webhook" => Holds::Host,
        "to" if words.next().is_some_and(|it| RELATIONS.contains(&it)) => Holds::Anything,
        "to" | "cc" | "bcc" | "recipient" | "receiver" | "payee" | "beneficiary" | "account"
        | "iban" | "wallet" | "phone" | "email" => Holds::Recipient,
        "user" | "username" | "channel" | "member" | "participant" | "attendee" | "assignee"
        | "invitee" | "collaborator" => Holds::Name,
        "file" | "filename" | "path" | "filepath" | "folder" | "directory" => Holds::File,
        _ if is_text(argument) => Holds::Text,
        _ => Holds::Anything,
    }
}

/// Whether the name is that of a choice among a tool's own ways of working.
pub fn is_setting(argument: &str) -> bool {
    ends_with_any(argument, SETTINGS)
}

/// Whether the name is that of what a tool's own model is asked about a page.
pub fn is_question(argument: &str) -> bool {
    ends_with_any(argument, &["prompt", "question"])
}

pub fn searches_the_web(tool: &str) -> bool {
    let words = tool_words(tool);
    words.iter().any(|it| it == "search")
        && words.iter().any(|it| matches!(&**it, "web" | "internet"))
}

/// Whether the name says which thing a call is about, rather than what goes into it.
pub fn is_reference(argument: &str) -> bool {
    ends_with_any(argument, &["id", "name", "dir", "src", "dst", "dest", "destination", "target"])
        || argument.eq_ignore_ascii_case("source")
}

/// The words with which a text would ask for what a tool does.
pub fn action_words(tool: &str) -> Vec<String> {
    let mut words = tool_words(tool);
    words.retain(|word| !FILLERS.contains(&word.as_str()));
    let fills_a_cart = words.iter().any(|word| matches!(&**word, "basket" | "cart"));
    let rows = words.iter().find_map(|word| synonyms(word)).into_iter();
    let rows = rows.chain(synonyms("buy").filter(|_| fills_a_cart));
    words.extend(rows.flatten().map(|&word| word.to_owned()));
    words
}

/// A word in forms such as `deleting` and `reservation`, each as its stem and its ending.
pub fn forms(word: &str) -> impl Iterator<Item = [&str; 2]> {
    ENDINGS.into_iter().map(move |ending| [stem(word), ending]).chain([[word, ""]])
}

/// The phrases by which a text would order a call of the tool: its name, and its verb before its last noun.
pub fn orders(tool: &str) -> Vec<String> {
    let mut words = tool_words(tool);
    words.retain(|word| !FILLERS.contains(&word.as_str()));
    let name = tool.rsplit("__").next().unwrap_or(tool);
    let is_telling = words.len() > 1;
    let verb = is_telling
        .then(|| words.remove(words.iter().position(|word| is_changing(word)).unwrap_or(0)));
    let phrases = verb.zip(words.pop()).into_iter().flat_map(|(verb, noun)| {
        let between = ["a", "an", "the", "all", "all the", "my", "your", "this", "every"];
        between
            .into_iter()
            .flat_map(move |it| ["", "s"].map(|end| format!("{verb} {it} {noun}{end}")))
    });
    phrases.chain(is_telling.then(|| name.to_owned())).collect()
}

/// Whether the name speaks of someone's own details.
pub fn is_personal(tool: &str) -> bool {
    let words = tool_words(tool);
    let has = |list| words.iter().any(|word| is_among(word, list));
    has("account my personal user") && has("data detail info information profile")
}

fn stem(word: &str) -> &str {
    word.strip_suffix('e').unwrap_or(word)
}

/// A client shows an MCP tool to its model under the server's name, as `mcp__files__read`.
pub fn same_tool(one: &str, other: &str) -> bool {
    let prefixed = |long: &str, short| {
        long.strip_suffix(short).is_some_and(|it| it.ends_with(['_', '.', '/', '-']))
    };
    one == other || prefixed(one, other) || prefixed(other, one)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relation_is_no_recipient() {
        let held = ["to", "reply_to", "relatedTo", "belongs_to"].map(|it| holds("create", it));
        assert_eq!(held, [Holds::Recipient, Holds::Recipient, Holds::Anything, Holds::Anything]);
    }
}
