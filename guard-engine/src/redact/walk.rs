//! The one walk over JSON that says which values their surroundings make secret.

use serde_json::Value;

use super::flags::FlagReader;
use super::names::names_secret;
use super::{MASK, random, text};
use crate::json::{Json, Node};

/// Members that say what their object's value is.
const LABELS: &[&str] = &["name", "key", "header", "field", "parameterkey"];
const KINDS: &[&str] = &["kind", "type"];
const SECRET_KINDS: &[&str] = &["password", "secret", "securestring"];
/// The members that they speak of.
const LABELLED: &[&str] = &["value", "values", "parametervalue", "data", "stringdata"];
/// A longer string is prose, and labels nothing.
const LONGEST_LABEL: usize = 256;
/// A shorter string is taken for a line of a private key only directly after another.
const SHORTEST_KEY_LINE: usize = 16;

/// A string, number, boolean or null.
#[derive(Clone, Copy)]
pub struct JsonLeaf<'a, 'keys> {
    /// The keys of the objects around it, outermost first.
    pub keys: &'keys [&'a str],
    pub node: Node<'a>,
    /// Its surroundings make all of it a secret. Any other string can still hold `secrets`.
    pub is_secret: bool,
}

/// Yields every leaf in the order of the text. The work is linear in the value's size.
pub fn visit<'a>(node: Node<'a>, each: &mut dyn FnMut(JsonLeaf<'a, '_>)) {
    SecretWalk { keys: Vec::new(), key_lines: KeyLines::Outside, each }.node(node, false, "");
}

/// A copy without secrets, for values that are known to be small.
pub fn json(value: &Value) -> Value {
    let json = Json::from(value);
    let mut hidden = Vec::new();
    visit(json.root(), &mut |leaf| hidden.extend(leaf.is_secret.then(|| leaf.node.position())));
    masked(json.root(), &hidden)
}

fn masked(node: Node, hidden: &[usize]) -> Value {
    if node.is_array() {
        node.items().map(|item| masked(item, hidden)).collect()
    } else if node.is_object() {
        let member = |(key, value): (&str, Node)| {
            // Below a secret's name even the keys can be secrets.
            let is_hidden = value.count() > 1 && names_secret(key);
            (text(key).into_owned(), if is_hidden { MASK.into() } else { masked(value, hidden) })
        };
        Value::Object(node.members().map(member).collect())
    } else if node.as_bool().is_none() && hidden.binary_search(&node.position()).is_ok() {
        MASK.into()
    } else {
        node.as_str().map_or_else(|| node.to_value(), |string| text(string).into())
    }
}

/// Where the walk is in a private key that is given line by line.
#[derive(Clone, Copy, PartialEq, Eq)]
enum KeyLines {
    Outside,
    Begun,
    AfterLine,
}

struct SecretWalk<'a, 'each> {
    keys: Vec<&'a str>,
    key_lines: KeyLines,
    each: &'each mut dyn FnMut(JsonLeaf<'a, '_>),
}

impl<'a> SecretWalk<'a, '_> {
    /// `program` is what a list of arguments belongs to, where a sibling says so.
    fn node(&mut self, node: Node<'a>, is_secret: bool, program: &str) {
        if node.is_object() {
            self.object(node, is_secret);
        } else if node.is_array() {
            self.array(node, is_secret, program);
        } else {
            let is_secret = match node.as_str() {
                Some(string) => self.is_key_line(string) || is_secret,
                // A boolean tells nothing, but baselines keep a digest of one that has a secret's name itself.
                None if node.as_bool().is_some() => {
                    self.keys.last().is_some_and(|key| is_secret && is_short_name(key))
                }
                None => is_secret && node.is_number(),
            };
            (self.each)(JsonLeaf { keys: &self.keys, node, is_secret });
        }
    }

    fn object(&mut self, object: Node<'a>, is_secret: bool) {
        let strings = || object.members().filter_map(|(key, value)| Some((key, value.as_str()?)));
        let is_labelled = strings().any(|(key, label)| {
            (is_one_of(key, LABELS) && is_short_name(label))
                || (is_one_of(key, KINDS) && is_one_of(label, SECRET_KINDS))
        });
        let command = strings().find(|(key, _)| is_one_of(key, &["command", "cmd", "program"]));
        let program = command.map(|(_, program)| program).filter(|it| it.len() <= LONGEST_LABEL);
        let mut has_key_id = None;
        for (key, value) in object.members() {
            let is_secret = is_secret
                || names_secret(key)
                || (is_labelled && is_one_of(key, LABELLED))
                || (can_be_key(value)
                    && *has_key_id
                        .get_or_insert_with(|| strings().any(|(_, it)| random::has_key_id(it))));
            self.keys.push(key);
            self.node(value, is_secret, program.unwrap_or_default());
            self.keys.pop();
        }
    }

    fn array(&mut self, array: Node<'a>, is_secret: bool, program: &str) {
        let strings = || array.items().filter_map(Node::as_str);
        // A header as a pair. Other names of secrets are left out, since a list of two fields looks the same.
        let is_header = array.count() == 3
            && array.items().next().and_then(Node::as_str).is_some_and(|name| {
                is_one_of(name, &["authorization", "cookie"])
                    || (name.contains('-') && !name.starts_with('-') && is_short_name(name))
            });
        let mut flags = FlagReader::default();
        flags.secret_in(program);
        let mut has_key_id = None;
        for (index, item) in array.items().enumerate() {
            let follows_flag = item.text().is_some_and(|word| flags.secret_in(&word).is_some());
            let is_secret = is_secret
                || follows_flag
                || (is_header && index == 1)
                || (can_be_key(item)
                    && *has_key_id.get_or_insert_with(|| strings().any(random::has_key_id)));
            self.node(item, is_secret, "");
        }
    }

    fn is_key_line(&mut self, string: &str) -> bool {
        let line = string.trim();
        if line.starts_with("-----") {
            let begins = line.contains("BEGIN")
                && line.contains("PRIVATE KEY")
                && !line.contains("-----END");
            self.key_lines = if begins { KeyLines::Begun } else { KeyLines::Outside };
            return false;
        }
        let is_line = self.key_lines != KeyLines::Outside
            && (line.len() >= SHORTEST_KEY_LINE || self.key_lines == KeyLines::AfterLine)
            && line.trim_end_matches('=').as_bytes().iter().all(random::is_base64);
        if self.key_lines != KeyLines::Outside {
            self.key_lines = if is_line { KeyLines::AfterLine } else { KeyLines::Begun };
        }
        is_line
    }
}

fn is_short_name(label: &str) -> bool {
    label.len() <= LONGEST_LABEL && !label.contains(' ') && names_secret(label)
}

fn can_be_key(node: Node) -> bool {
    node.as_str().is_some_and(|string| random::can_be_key(string.as_bytes()))
}

fn is_one_of(word: &str, names: &[&str]) -> bool {
    names.iter().any(|name| name.eq_ignore_ascii_case(word))
}
