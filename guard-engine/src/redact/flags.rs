//! The flags with which programs take a password.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::names::names_secret;

/// Where the secret stands, given a flag.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FlagValue {
    /// The rest of the word, or else the next word.
    Whole,
    /// The rest of the word. Alone, the flag asks for the password.
    Attached,
    /// Like `Whole`, but only what follows a user's name and this mark.
    After(char),
}

use FlagValue::{After, Attached, Whole};

type SecretFlags = &'static [(&'static str, FlagValue)];

/// `login` stands for the subcommand of docker, helm, az and their like.
pub const PROGRAMS: &[(&str, SecretFlags)] = &[
    (
        "curl",
        &[
            ("-u", After(':')),
            ("-U", After(':')),
            ("--user", After(':')),
            ("--proxy-user", After(':')),
            ("-b", After('=')),
            ("--cookie", After('=')),
            ("--oauth2-bearer", Whole),
        ],
    ),
    ("http https xh", &[("-a", After(':')), ("--auth", After(':'))]),
    ("mysql mysqladmin mysqldump mariadb mariadb-dump 7z 7za rar unrar", &[("-p", Attached)]),
    ("login sshpass mongo mongosh mongodump mongorestore", &[("-p", Whole)]),
    ("bcp ipmitool mosquitto_pub mosquitto_sub sqlcmd unzip zip", &[("-P", Whole)]),
    ("ldapadd ldapdelete ldapmodify ldapsearch ldapwhoami", &[("-w", Whole)]),
    ("redis-cli valkey-cli", &[("-a", Whole)]),
    ("rpcclient smbclient", &[("-U", After('%')), ("--user", After('%'))]),
    ("lftp", &[("-u", After(','))]),
    ("ssh-keygen", &[("-N", Whole), ("-P", Whole)]),
    ("openssl", &[("-k", Whole), ("-passin", After(':')), ("-passout", After(':'))]),
    // These are what sshpass runs, and their `-p` is no password.
    ("rsync scp sftp ssh", &[]),
];

static BY_NAME: LazyLock<BTreeMap<&str, SecretFlags>> = LazyLock::new(|| {
    PROGRAMS
        .iter()
        .flat_map(|&(names, flags)| names.split(' ').map(move |name| (name, flags)))
        .collect()
});

/// Follows a command line word by word, be it a text or a list.
#[derive(Default)]
pub struct FlagReader {
    flags: SecretFlags,
    awaited: Option<FlagValue>,
}

impl FlagReader {
    /// Where a secret starts in the next word. It runs to the word's end.
    pub fn secret_in(&mut self, word: &str) -> Option<usize> {
        if let Some(value) = self.awaited.take().filter(|_| !word.starts_with('-')) {
            return start_in(word, 0, value);
        }
        if !word.starts_with('-') {
            let program = word.rsplit('/').next().filter(|_| !word.contains(':'))?;
            self.flags = BY_NAME.get(program).unwrap_or(&self.flags);
            return None;
        }
        let (end, value) = self.flag(word)?;
        if end == word.len() {
            self.awaited = Some(value).filter(|&value| value != Attached);
            return None;
        }
        start_in(word, end, value)
    }

    /// Where the flag's name ends in the word, and what it takes.
    fn flag(&self, word: &str) -> Option<(usize, FlagValue)> {
        let name = word.split('=').next().unwrap_or(word);
        let past_name = word.len().min(name.len() + 1);
        for &(flag, value) in self.flags {
            if flag.len() > 2 && name == flag {
                return Some((past_name, value));
            }
            // Some letters that take no value may come first, as in `-sSu`.
            let letters = word[1..].trim_start_matches(['f', 'i', 'k', 's', 'v', 'L', 'S']);
            let letters = if matches!(value, After(_)) { letters } else { &word[1..] };
            if flag.len() == 2 && letters.starts_with(&flag[1..]) {
                return Some((word.len() - letters.len() + 1, value));
            }
        }
        let name = name.trim_start_matches('-');
        let is_switch =
            ["ask-", "no-", "show-", "use-", "with-"].iter().any(|it| name.starts_with(it));
        (!is_switch && names_secret(name)).then_some((past_name, Whole))
    }
}

/// A variable or a placeholder is no secret, and tells a responder more than a mask.
fn start_in(word: &str, from: usize, value: FlagValue) -> Option<usize> {
    let start = match value {
        After(mark) => from + word[from..].find(mark)? + 1,
        Whole | Attached => from,
    };
    let secret = word[start..].trim_start_matches(['"', '\'', '\\']);
    let is_variable = secret.strip_prefix('$').is_some_and(|name| {
        name.starts_with(['{', '('])
            || name.bytes().all(|it| it.is_ascii_uppercase() || b"_\"\\".contains(&it))
    });
    let is_placeholder = secret.starts_with('<') && secret.ends_with('>');
    (!secret.is_empty() && !is_variable && !is_placeholder).then_some(word.len() - secret.len())
}
