//! The fuzz targets, whose seeded pass is in `fuzz/tests`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

#[test]
fn every_target_has_seeds_a_seeded_pass_and_its_line_in_the_manual() -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let names = |folder: &str| -> Result<BTreeSet<String>> {
        let files = fs::read_dir(root.join(folder))?;
        files.map(|file| Ok(file?.file_name().to_string_lossy().replace(".rs", ""))).collect()
    };
    let targets = names("fuzz/src/bin")?;
    assert_eq!(names("fuzz/seeds")?, targets);

    let seeded = fs::read_to_string(root.join("fuzz/tests/seeded.rs"))?;
    let seeded = seeded.split_once("targets!(").context("no list")?.1.replace(");", "");
    assert_eq!(BTreeSet::from_iter(seeded.split_whitespace().map(String::from)), targets);

    let manual = fs::read_to_string(root.join("docs/development.md"))?;
    for target in targets {
        assert!(manual.contains(&format!("\n| `{target}` |")), "{target}");
    }
    Ok(())
}
