//! `turnguard report`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::Result;
use guard_engine::baseline::rank;
use jiff::Timestamp;

use super::baseline::live;
use super::console::{print, write_file};
use super::review::open_stories;
use crate::admin::{Request, StoryFilter, ask};
use crate::report::hostname;
use crate::report::html::{self, Overview};

#[derive(clap::Args)]
pub struct ReportArgs {
    /// Write the page to this file [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    out: Option<PathBuf>,
    /// How many of the open stories, and of the latest, to list
    #[arg(long, value_name = "COUNT", default_value_t = 25)]
    stories: u32,
}

pub fn run(args: &ReportArgs) -> Result<()> {
    let latest = StoryFilter { limit: Some(args.stories), ..StoryFilter::default() };
    let baselines = live(None)?;
    let pending = baselines.iter().map(|(name, it)| (name.clone(), it.pending().count()));
    let page = html::overview(&Overview {
        hostname: hostname(),
        time: Timestamp::now(),
        status: ask(Request::Status)?,
        inventory: rank(&baselines),
        open: open_stories(None, args.stories)?,
        pending: pending.filter(|it| it.1 > 0).collect(),
        stories: ask(Request::Stories(latest))?,
    });
    if let Some(path) = &args.out {
        return write_file(path, &page);
    }
    print(page)?;
    if io::stdout().is_terminal() {
        eprintln!("That was an HTML page. To keep it: turnguard report --out report.html");
    }
    Ok(())
}
