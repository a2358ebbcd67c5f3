//! Tells which of a runtime's open calls a new child of it runs.

use crate::json::Node;

/// The arguments in which shell tools take their command.
const COMMAND_ARGUMENTS: [&str; 2] = ["command", "cmd"];
/// The kernel hands over only the start of a long command.
const COMPARED_WORDS: usize = 200;
const COMPARED_BYTES: usize = 8 << 10;
/// A shorter id could be any variable's value.
const SHORTEST_ID: usize = 8;

pub struct CallCandidate<'a> {
    pub id: &'a str,
    /// From [`command_of`].
    pub command: Option<&'a str>,
}

/// A shell call's script, or its program and arguments.
pub fn command_parts(arguments: Node<'_>) -> impl Iterator<Item = &str> {
    let commands = COMMAND_ARGUMENTS.iter().filter_map(move |name| arguments.get(name));
    commands.flat_map(|it| it.items().chain([it])).filter_map(Node::as_str)
}

/// The first words of a shell call's command.
pub fn command_of(arguments: Node) -> Option<String> {
    let mut commands = COMMAND_ARGUMENTS.iter().filter_map(|name| arguments.get(name));
    let (is_shell, parts) =
        (commands.any(|it| it.is_string() || it.is_array()), command_parts(arguments));
    let mut words =
        words(parts.map(|it| &it[..it.floor_char_boundary(COMPARED_BYTES)]), COMPARED_WORDS);
    words.truncate(words.floor_char_boundary(COMPARED_BYTES));
    is_shell.then_some(words)
}

/// The positions of the candidates whose id is in the child's environment or, failing that, whose command is the longest
/// among its arguments. `strings` holds both, separated by NUL bytes.
pub fn matching(strings: &[u8], candidates: &[CallCandidate]) -> Vec<usize> {
    let strings = String::from_utf8_lossy(strings);
    let variables = || strings.split('\0').filter_map(|string| string.split_once('='));
    let text = words([&*strings], usize::MAX);
    let fit = |candidate: &CallCandidate| {
        let telling = |name: &str| candidate.id.len() >= SHORTEST_ID || name.ends_with("CALL_ID");
        if variables().any(|(name, value)| value == candidate.id && telling(name)) {
            return usize::MAX;
        }
        let command = candidate.command.unwrap_or_default();
        if command.len() > 1 && text.contains(command) { command.len() } else { 0 }
    };
    let fits: Vec<usize> = candidates.iter().map(fit).collect();
    let best = fits.iter().copied().max().filter(|&best| best > 0);
    (0..fits.len()).filter(|&at| Some(fits[at]) == best).collect()
}

/// Letters and digits alone, since clients wrap a command in quotes of their own.
fn words<'a>(texts: impl IntoIterator<Item = &'a str>, most: usize) -> String {
    let words = texts.into_iter().flat_map(|text| text.split(|c: char| !c.is_alphanumeric()));
    let words = words.filter(|word| !word.is_empty()).take(most);
    [" "].into_iter().chain(words.flat_map(|word| [word, " "])).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::json::Json;

    #[test]
    fn a_child_is_matched_by_the_id_in_its_environment_or_else_by_its_command() {
        let arguments =
            [json!({"command": "ls"}), json!({"cmd": ["ls", "it's"]}), json!({"path": "ls"})];
        let commands = arguments.map(|it| command_of(Json::from(it).root()));
        let ids = ["call_0001", "call_0002", "call_0003"];
        let open: Vec<_> = ids
            .iter()
            .zip(&commands)
            .map(|(id, command)| CallCandidate { id, command: command.as_deref() })
            .collect();
        assert_eq!(matching(b"bash\0-c\0ls\0", &open), [0]);
        assert_eq!(matching(b"bash\0-c\0eval 'ls it'\\''s' < /dev/null\0", &open), [1]);
        assert_eq!(matching(b"bash\0-c\0ls\0CALL=call_0003\0", &open), [2]);
        assert_eq!(matching(b"git\0status\0PATH=/tools\0", &open), [0; 0]);
        let short = [CallCandidate { id: "1", command: commands[0].as_deref() }];
        assert_eq!(matching(b"sandbox\0CODEX_TOOL_CALL_ID=1\0", &short), [0]);
        assert_eq!(matching(b"sandbox\0SHLVL=1\0", &short), [0; 0]);
    }
}
