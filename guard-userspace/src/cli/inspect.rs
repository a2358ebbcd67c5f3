//! `turnguard inspect`: the reflection gates on one result, with no daemon.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use guard_engine::json::Json;
use guard_engine::reflection::{
    Gates, Inspection, LeafKind, Prompts, ReflectionSettings, Span, Subject,
};
use jiff::Timestamp;

use super::{console, input};
use crate::channel::json::{self, JsonView};
use crate::config::Config;

const SHAPE: &str = r#"one JSON object, {"result_id", "tool_id", "arguments", "content"}"#;
const MAX_LISTED: usize = 20;

#[derive(clap::Args)]
#[command(after_help = format!("Standard input is {SHAPE}. It may add \"prompts\", a list of what the user wrote."))]
pub struct InspectArgs {
    /// Quarantine the result if it has an echo that its tool did not mark
    #[arg(long)]
    require_markers: bool,
    /// Quarantine the result if it is too large to scan
    #[arg(long)]
    require_scan: bool,
    /// Show the result with its echoes marked
    #[arg(long)]
    mark: bool,
    /// Apply the [reflection] table of this configuration file: its rules, keys and attestations
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

struct InspectInput {
    result_id: String,
    tool_id: String,
    arguments: Json,
    content: Json,
    prompts: Vec<String>,
}

impl InspectInput {
    /// Reads it as a channel does, so that a result is judged whatever its text or depth.
    fn parse(bytes: &[u8]) -> Result<Self> {
        let text = String::from_utf8_lossy(bytes);
        let input = json::read(text.as_bytes())?;
        let field = |key| input.member(key).with_context(|| format!("missing field `{key}`"));
        let string = |value: JsonView, key: &str| {
            value.as_str().map(String::from).with_context(|| format!("`{key}` is not a string"))
        };
        let prompts = input.get("prompts");
        ensure!(prompts.is_null() || prompts.is_array(), "`prompts` is not a list");
        Ok(Self {
            result_id: string(field("result_id")?, "result_id")?,
            tool_id: string(field("tool_id")?, "tool_id")?,
            arguments: field("arguments")?.to_json(),
            content: field("content")?.to_json(),
            prompts: prompts.items().map(|it| string(it, "prompts")).collect::<Result<_>>()?,
        })
    }
}

pub fn run(args: InspectArgs) -> Result<()> {
    let mut settings = args.config.as_deref().map(settings).transpose()?.unwrap_or_default();
    let input = InspectInput::parse(&input::bytes(Path::new("-"))?)
        .map_err(|error| anyhow!("cannot use standard input: {error}\n  fix: give it {SHAPE}"))?;
    let own = settings.tools.entry(input.tool_id.clone()).or_default();
    own.require_markers = args.require_markers.then_some(true).or(own.require_markers);
    own.require_scan = args.require_scan.then_some(true).or(own.require_scan);
    own.mark = args.mark.then_some(true).or(own.mark);
    let guard = Gates::new(&settings)?;
    let now = Timestamp::now();
    guard.warnings(now).iter().for_each(|warning| eprintln!("warning: {warning}"));

    let mut prompts = Prompts::default();
    input.prompts.iter().for_each(|prompt| prompts.push(prompt));
    let InspectInput { result_id: id, tool_id: tool, arguments, content, .. } = &input;
    let inspection =
        guard.inspect(&Subject { id, tool, arguments, prompts: &prompts, content }, now);
    if args.json {
        return console::print_json(&inspection);
    }
    Ok(describe(&mut io::stdout().lock(), &inspection)?)
}

pub(super) fn settings(path: &Path) -> Result<ReflectionSettings> {
    let config = Config::parse(&input::text(path)?);
    Ok(config.with_context(|| format!("cannot use {}", path.display()))?.reflection)
}

fn describe(out: &mut impl Write, inspection: &Inspection) -> io::Result<()> {
    writeln!(out, "verdict  {}", inspection.verdict)?;
    writeln!(out, "action   {}", inspection.action)?;
    writeln!(out, "digest   {}", inspection.manifest_digest)?;
    for echo in inspection.echoes.iter().take(MAX_LISTED) {
        writeln!(out, "echo     {}", position(echo))?;
    }
    if inspection.echo_count > MAX_LISTED {
        writeln!(out, "echo     {} more: see --json", inspection.echo_count - MAX_LISTED)?;
    }
    for finding in &inspection.findings {
        let side = if finding.reflected { "inside an echo" } else { "outside every echo" };
        writeln!(out, "finding  {}, {side}, {}", finding.rule, position(&finding.span))?;
    }
    match inspection.replacement.as_ref().map(|it| it.root().as_str()) {
        Some(Some(text)) => writeln!(out, "becomes  {text:?}"),
        Some(_) => writeln!(out, "becomes  marked JSON: see --json"),
        None => Ok(()),
    }
}

fn position(Span { pointer, place, start, end }: &Span) -> String {
    let leaf = match place {
        LeafKind::Value => "",
        LeafKind::Key => "a key of ",
        LeafKind::Nested => "a value below ",
    };
    let root = if pointer.is_empty() { "the content" } else { "" };
    format!("bytes {start}..{end} of {leaf}{root}{}", pointer.escape_debug())
}
