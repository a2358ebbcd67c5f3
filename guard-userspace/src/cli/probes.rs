//! `turnguard probes`

use std::io::{Write, stdout};

use anyhow::Result;

use crate::kernel::{load, loaded};
use crate::paths;

#[derive(clap::Subcommand)]
pub enum ProbesArgs {
    /// List the loaded programs and maps, with what they cost the kernel
    List {
        #[arg(long)]
        json: bool,
    },
    /// Detach every probe and drop every label. Running agents become unguarded, so stop them and the daemon first
    Unload,
    /// The daemon runs this, with its [kernel] table as JSON
    #[command(hide = true)]
    Load { settings: String },
}

pub fn run(args: ProbesArgs) -> Result<()> {
    match args {
        ProbesArgs::List { json } => list(json),
        ProbesArgs::Load { settings } => load::load(&serde_json::from_str(&settings)?),
        ProbesArgs::Unload => {
            load::unload()?;
            // The kernel's mode was in the maps, so the channels' copy of it must go too.
            Ok(super::enforce::remove_flag(&paths::enforce_flag())?)
        }
    }
}

fn list(json: bool) -> Result<()> {
    let (loaded, mut out) = (loaded::loaded()?, stdout().lock());
    if json {
        return Ok(writeln!(out, "{}", serde_json::to_string(&loaded)?)?);
    }
    writeln!(out, "{:<32}{:>22}", "program", "verified instructions")?;
    for program in &loaded.programs {
        writeln!(out, "{:<32}{:>22}", program.name, program.verified_instructions)?;
    }
    writeln!(out, "\n{:<32}{:>12}{:>10}", "map", "max entries", "KiB")?;
    for map in &loaded.maps {
        writeln!(out, "{:<32}{:>12}{:>10}", map.name, map.max_entries, map.bytes.div_ceil(1024))?;
    }
    Ok(())
}
