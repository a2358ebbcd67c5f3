//! The shape of the source: one meaning to a type name, no import cycle, and a pure engine.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

const ROOTS: [&str; 4] = [
    "guard-common/src/lib.rs",
    "guard-ebpf/src/main.rs",
    "guard-engine/src/lib.rs",
    "guard-userspace/src/lib.rs",
];
const IMPURE: [&str; 10] =
    ["aya", "axum", "clap", "hyper", "libc", "reqwest", "rusqlite", "rustix", "tokio", "tracing"];

/// The segments of a path. A module's are counted from its crate's root.
type Segments = Vec<String>;

/// What one module's code says, tests aside.
#[derive(Default)]
struct Module {
    types: Vec<String>,
    /// The names of all its items.
    items: BTreeSet<String>,
    /// Each name that a `use` binds, or `*`, with the path as written.
    imports: Vec<(String, Segments)>,
    /// Every path of two or more segments, as written.
    paths: Vec<Segments>,
}

#[derive(Default)]
struct Crate(BTreeMap<Segments, Module>);

fn workspace() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn word(tokens: &[TokenTree], at: usize) -> String {
    match tokens.get(at) {
        Some(TokenTree::Group(_)) | None => String::new(),
        Some(token) => token.to_string(),
    }
}

fn group(tokens: &[TokenTree], at: usize, delimiter: Delimiter) -> Option<Vec<TokenTree>> {
    match tokens.get(at)? {
        TokenTree::Group(it) if it.delimiter() == delimiter => {
            Some(it.stream().into_iter().collect())
        }
        _ => None,
    }
}

fn is_separator(tokens: &[TokenTree], at: usize) -> bool {
    word(tokens, at) == ":" && word(tokens, at + 1) == ":"
}

/// The paths that the path or `use` tree at the start of `tokens` spells, each with the name that it would bind.
fn expand(tokens: &[TokenTree], mut path: Segments) -> Vec<(String, Segments)> {
    if let Some(list) = group(tokens, 0, Delimiter::Brace) {
        let branches = list.split(|token| token.to_string() == ",").filter(|it| !it.is_empty());
        return branches.flat_map(|branch| expand(branch, path.clone())).collect();
    }
    if path.is_empty() || word(tokens, 0) != "self" {
        path.push(word(tokens, 0));
    }
    if is_separator(tokens, 1) {
        return expand(&tokens[3..], path);
    }
    let name = if word(tokens, 1) == "as" { word(tokens, 2) } else { path[path.len() - 1].clone() };
    vec![(name, path)]
}

impl Crate {
    fn read(root: &Path) -> Result<Self> {
        let mut all = Self::default();
        all.read_file(root, root.parent().context("no folder")?, &[])?;
        Ok(all)
    }

    fn read_file(&mut self, file: &Path, source: &Path, module: &[String]) -> Result<()> {
        let text = fs::read_to_string(file).with_context(|| file.display().to_string())?;
        let tokens: TokenStream = text.parse().map_err(|it| anyhow!("{}: {it}", file.display()))?;
        self.scan(&Vec::from_iter(tokens), source, module, true)
    }

    /// Below the top level, `type` is taken for an associated type.
    fn scan(
        &mut self,
        tokens: &[TokenTree],
        source: &Path,
        module: &[String],
        top: bool,
    ) -> Result<()> {
        self.0.entry(module.to_vec()).or_default();
        let mut at = 0;
        while at < tokens.len() {
            let (keyword, name) = (word(tokens, at), word(tokens, at + 1));
            let is_named = matches!(tokens.get(at + 1), Some(TokenTree::Ident(_)));
            let own = self.0.get_mut(module).context("no module")?;
            if keyword == "#" && tokens[at + 1].to_string().replace(' ', "") == "[cfg(test)]" {
                let ends = |&at: &usize| {
                    word(tokens, at) == ";" || group(tokens, at, Delimiter::Brace).is_some()
                };
                at = (at..tokens.len()).find(ends).unwrap_or(tokens.len());
            } else if keyword == "mod" && is_named {
                let child = [module, &[name]].concat();
                let stem = source.join(child.join("/"));
                match group(tokens, at + 2, Delimiter::Brace) {
                    Some(body) => self.scan(&body, source, &child, true)?,
                    None if stem.join("mod.rs").exists() => {
                        self.read_file(&stem.join("mod.rs"), source, &child)?
                    }
                    None => self.read_file(&stem.with_extension("rs"), source, &child)?,
                }
                at += 2;
            } else if keyword == "use" && is_named {
                let imports = expand(&tokens[at + 1..], Vec::new());
                own.paths.extend(imports.iter().map(|(_, path)| path.clone()));
                own.imports.extend(imports);
                at = (at..tokens.len()).find(|&at| word(tokens, at) == ";").unwrap_or(at);
            } else if let TokenTree::Group(inner) = &tokens[at] {
                self.scan(&Vec::from_iter(inner.stream()), source, module, false)?;
            } else if is_separator(tokens, at + 1) && !(at >= 2 && is_separator(tokens, at - 2)) {
                own.paths.extend(expand(&tokens[at..], Vec::new()).into_iter().map(|it| it.1));
            } else if is_named {
                let is_type =
                    matches!(&*keyword, "struct" | "enum" | "trait") || (keyword == "type" && top);
                if is_type {
                    own.types.push(name.clone());
                }
                if is_type || (top && matches!(&*keyword, "fn" | "const" | "static")) {
                    own.items.insert(name);
                }
            }
            at += 1;
        }
        Ok(())
    }

    /// The module in which a path ends. `passed` gains it, and each module that re-exports on the way.
    fn resolve(&self, from: &[String], path: &[String], passed: &mut Vec<Segments>) -> Segments {
        let mut here = from.to_vec();
        for segment in path {
            let (own, child) =
                (&self.0[&here], [&here[..], std::slice::from_ref(segment)].concat());
            let glob_holds = |path: &[String]| {
                let holder = self.resolve(&here, &path[..path.len() - 1], &mut Vec::new());
                self.0[&holder].items.contains(segment)
            };
            // A path that starts with the name that it binds leads out of the crate.
            let binds = |(name, path): &&(String, Segments)| {
                path[0] != *segment
                    && (name == segment
                        || (name == "*"
                            && segment != "*"
                            && self.is_inside(&here, path)
                            && glob_holds(path)))
            };
            match segment.as_str() {
                "crate" => here.clear(),
                "super" => _ = here.pop(),
                "self" => {}
                _ if self.0.contains_key(&child) => here = child,
                _ if own.items.contains(segment) => break,
                _ => {
                    let Some((_, origin)) = own.imports.iter().find(binds) else { break };
                    passed.push(here.clone());
                    if !self.is_inside(&here, origin) {
                        break;
                    }
                    here = self.resolve(&here, origin, passed);
                }
            }
        }
        passed.push(here.clone());
        here
    }

    fn is_inside(&self, from: &[String], path: &[String]) -> bool {
        matches!(&*path[0], "crate" | "super" | "self")
            || self.0.contains_key(&[from, &path[..1]].concat())
    }

    /// Each set of siblings that import one another.
    fn cycles(&self) -> BTreeSet<Vec<String>> {
        let mut edges = BTreeSet::new();
        for (from, module) in &self.0 {
            let mut used = Vec::new();
            for path in module.paths.iter().filter(|path| self.is_inside(from, path)) {
                self.resolve(from, path, &mut used);
            }
            for to in used {
                if let Some(level) = from.iter().zip(&to).position(|(one, other)| one != other) {
                    edges.insert((from[..=level].join("::"), to[..=level].join("::")));
                }
            }
        }
        for via in self.0.keys().map(|module| module.join("::")) {
            let sources = edges.iter().filter(|(_, to)| *to == via);
            let targets = || edges.iter().filter(|(from, _)| *from == via);
            let joined =
                sources.flat_map(|(from, _)| targets().map(|(_, to)| (from.clone(), to.clone())));
            edges.extend(Vec::from_iter(joined));
        }
        let mut cycles: BTreeMap<&String, Vec<String>> = BTreeMap::new();
        for (from, to) in
            edges.iter().filter(|(from, to)| edges.contains(&(to.clone(), from.clone())))
        {
            cycles.entry(from).or_default().push(to.clone());
        }
        cycles.into_values().collect()
    }
}

#[test]
fn no_type_name_is_defined_twice() -> Result<()> {
    let mut places: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for root in ROOTS {
        let package = root.split('/').next().unwrap_or(root);
        for (path, module) in Crate::read(&workspace().join(root))?.0 {
            for name in module.types {
                places.entry(name).or_default().push(format!("{package}::{}", path.join("::")));
            }
        }
    }
    let twice = places.iter().filter(|(_, places)| places.len() > 1);
    let twice: String = twice.map(|(name, places)| format!("\n{name}: {places:?}")).collect();
    assert!(twice.is_empty(), "give each type a name of its own:{twice}");
    Ok(())
}

#[test]
fn no_sibling_modules_import_one_another() -> Result<()> {
    let mut found = String::new();
    for root in ROOTS {
        for cycle in Crate::read(&workspace().join(root))?.cycles() {
            found += &format!("\n{root}: {cycle:?}");
        }
    }
    assert!(found.is_empty(), "move what these share into a module below them:{found}");
    Ok(())
}

#[test]
fn the_engine_has_no_io_crate_and_no_unsafe_code() -> Result<()> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--no-deps", "--offline", "--format-version=1"]);
    let output = cargo.current_dir(workspace()).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let engine = packages.find(|package| package["name"] == "guard-engine").context("no engine")?;
    for dependency in engine["dependencies"].as_array().context("no dependencies")? {
        let name = dependency["name"].as_str().context("no name")?;
        let family = name.split(['-', '_']).next().unwrap_or(name);
        assert!(dependency["kind"] == "dev" || !IMPURE.contains(&family), "the engine uses {name}");
    }
    let root = fs::read_to_string(workspace().join("guard-engine/src/lib.rs"))?;
    assert!(root.lines().any(|line| line == "#![forbid(unsafe_code)]"));
    Ok(())
}

#[test]
fn the_checks_see_through_folders_re_exports_and_inline_paths_and_skip_tests() -> Result<()> {
    let source = "
        mod a { mod deep { fn f() { println!(\"{}\", crate::Renamed::NAME); } } pub struct A; }
        mod b { pub struct B; use super::{c::{self}, d}; }
        mod c { use crate::A; impl Tr for A { type Err = (); } }
        mod d { #[cfg(test)] mod tests { use crate::a::A; struct A; } }
        pub use a::*;
        pub use b::B as Renamed;";
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("lib.rs"), source)?;
    let all = Crate::read(&folder.path().join("lib.rs"))?;
    assert_eq!(Vec::from_iter(all.cycles()), [["a", "b", "c"]]);
    assert_eq!(Vec::from_iter(all.0.values().flat_map(|module| &module.types)), ["A", "B"]);
    Ok(())
}
