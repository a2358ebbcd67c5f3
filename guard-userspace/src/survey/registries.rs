//! The hosts that the user's package managers are set to use.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs, thread};

use guard_engine::profile::Endpoint;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::programs::Programs;
use super::warn;

struct PackageManager {
    program: &'static str,
    /// They make it print its settings. Without any, its files are read.
    arguments: &'static [&'static str],
    /// Only a line with one of these names a registry.
    keys: &'static str,
    /// In the home, unless a path is absolute.
    files: &'static str,
    /// What it uses unless a line has the first, where it does not print that.
    usual: Option<(&'static str, &'static str)>,
}

const MANAGERS: [PackageManager; 7] = [
    PackageManager {
        program: "python3",
        arguments: &["-I", "-m", "pip", "config", "list"],
        keys: "index-url find-links",
        files: "/etc/pip.conf /etc/xdg/pip/pip.conf .config/pip/pip.conf .pip/pip.conf",
        usual: Some((".index-url", "https://pypi.org")),
    },
    PackageManager {
        program: "uv",
        arguments: &[],
        keys: "url",
        files: "/etc/uv/uv.toml .config/uv/uv.toml",
        usual: Some(("url", "https://pypi.org")),
    },
    PackageManager {
        program: "npm",
        arguments: &["config", "list", "--json", "--no-update-notifier", "--logs-max=0"],
        keys: "registry\"",
        files: "/etc/npmrc /usr/etc/npmrc /usr/local/etc/npmrc .npmrc",
        usual: None,
    },
    PackageManager {
        program: "cargo",
        arguments: &[],
        keys: "index registry",
        files: ".cargo/config .cargo/config.toml",
        usual: Some(("replace-with", "https://index.crates.io")),
    },
    PackageManager {
        program: "go",
        arguments: &["env", "GOPROXY"],
        keys: "://",
        files: ".config/go/env",
        usual: None,
    },
    PackageManager {
        program: "gem",
        arguments: &[],
        keys: "://",
        files: "/etc/gemrc .gemrc",
        usual: Some((":sources", "https://rubygems.org")),
    },
    PackageManager {
        program: "mvn",
        arguments: &[],
        keys: "<url>",
        files: ".m2/settings.xml",
        usual: Some(("<mirrorOf>", "https://repo.maven.apache.org")),
    },
];

/// A public service that answers with addresses on another host, which no setting tells.
const COMPANIONS: [(&str, &str); 6] = [
    ("github.com", "api.github.com"),
    ("github.com", "github.com"),
    ("index.crates.io", "static.crates.io"),
    ("proxy.golang.org", "sum.golang.org"),
    ("pypi.org", "files.pythonhosted.org"),
    ("rubygems.org", "index.rubygems.org"),
];
const VARIABLE_STARTS: [&str; 7] =
    ["CARGO_REGISTR", "GOPROXY", "NPM_CONFIG_", "PIP_", "UV_", "XDG_CONFIG_HOME", "YARN_"];
const PROXY_VARIABLES: [&str; 3] = ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY"];

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Registries {
    /// A digest of all that the answers depend on.
    asked_under: String,
    pub endpoints: BTreeSet<Endpoint>,
}

pub fn in_text(text: &str) -> impl Iterator<Item = Endpoint> {
    let words = text.split(|c: char| c.is_whitespace() || "\"',<>|=\\".contains(c));
    words.filter(|word| word.contains("://")).filter_map(Endpoint::of)
}

pub fn with_companions(endpoint: Endpoint) -> Vec<Endpoint> {
    let companions = COMPANIONS.iter().filter(|it| it.0 == endpoint.host);
    companions
        .map(|it| Endpoint { host: it.1.to_owned(), port: 443 })
        .chain([endpoint.clone()])
        .collect()
}

fn variables(is_wanted: impl Fn(&str) -> bool) -> BTreeSet<(String, String)> {
    let all = env::vars_os().filter_map(|(name, value)| {
        Some((name.into_string().ok()?.to_uppercase(), value.into_string().ok()?))
    });
    all.filter(|(name, _)| is_wanted(name)).collect()
}

fn managers_variables() -> BTreeSet<(String, String)> {
    variables(|name| VARIABLE_STARTS.iter().any(|start| name.starts_with(start)))
}

pub fn of_environment() -> Vec<Endpoint> {
    let proxies = variables(|name| PROXY_VARIABLES.contains(&name));
    if proxies.iter().any(|it| !it.1.is_empty()) {
        warn(
            "an HTTP proxy is set, so the kernel sees only that, and a program of the agent can reach any host behind it",
        );
    }
    let all = managers_variables().into_iter().chain(proxies);
    all.flat_map(|(_, value)| Vec::from_iter(in_text(&value))).flat_map(with_companions).collect()
}

impl PackageManager {
    fn files(&self, home: &Path) -> impl Iterator<Item = PathBuf> {
        self.files.split(' ').map(move |name| {
            match name.strip_prefix(".cargo/").zip(env::var_os("CARGO_HOME")) {
                Some((below, moved)) => Path::new(&moved).join(below),
                None => home.join(name),
            }
        })
    }

    /// Absent if it did not answer in time.
    fn endpoints(&self, programs: &Programs, home: &Path) -> Option<Vec<Endpoint>> {
        let is_installed = programs.find(self.program).is_some();
        let text = match self.arguments {
            [_, ..] if is_installed => programs.read(self.program, self.arguments)?,
            _ => String::new(),
        };
        // A program that is only in the workspace, as in a virtual environment, reads the same files.
        let files = self
            .files(home)
            .filter(|_| text.trim().is_empty())
            .filter_map(|it| fs::read_to_string(it).ok());
        let text = Vec::from_iter(files.chain([text.clone()])).join("\n");
        let lines = || text.lines().filter(|line| !line.trim_start().starts_with(['#', ';']));
        let is_key = |line: &&str| {
            self.keys
                .split(' ')
                .any(|key| line.contains(key) || line.starts_with(key.trim_end_matches('"')))
        };
        let usual =
            self.usual.filter(|(key, _)| is_installed && !lines().any(|it| it.contains(key)));
        Some(
            lines()
                .filter(is_key)
                .chain(usual.map(|it| it.1))
                .flat_map(in_text)
                .flat_map(with_companions)
                .collect(),
        )
    }
}

/// Asking takes seconds, so the `known` answer stands until a program, a file or a variable has changed.
pub fn find(programs: &Programs, home: &Path, known: Option<&Registries>) -> Registries {
    let paths =
        MANAGERS.iter().flat_map(|it| programs.find(it.program).into_iter().chain(it.files(home)));
    let versions =
        Vec::from_iter(paths.filter_map(|path| {
            fs::metadata(&path).ok().map(|it| (path, it.ctime(), it.ctime_nsec()))
        }));
    let asked_under =
        format!("{:x}", Sha256::digest(format!("{versions:?} {:?}", managers_variables())));
    if let Some(known) = known.filter(|it| it.asked_under == asked_under) {
        return known.clone();
    }
    let answers = thread::scope(|scope| {
        let asked = MANAGERS.each_ref().map(|it| scope.spawn(|| it.endpoints(programs, home)));
        asked.map(|it| it.join().ok().flatten())
    });
    let asked_under = if answers.iter().all(Option::is_some) { asked_under } else { String::new() };
    Registries { asked_under, endpoints: answers.into_iter().flatten().flatten().collect() }
}
