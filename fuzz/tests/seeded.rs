//! A short pass of each target with no libFuzzer: its seeds, and seeded changes of them.

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{RngSeed, TestRunner};

/// Cuts a few bytes out of a seed, and puts in a few of another. Pieces of seeds keep more inputs valid than random bytes do.
fn changed(seeds: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let all = seeds.concat();
    let edits = prop::collection::vec((any::<Index>(), 0..4usize, any::<Index>(), 0..8usize), 1..3);
    (prop::sample::select(seeds), edits).prop_map(move |(mut input, edits)| {
        for (at, cut, from, length) in edits {
            let at = at.index(input.len() + 1);
            let piece = all[from.index(all.len())..].iter().take(length);
            input.splice(at..input.len().min(at + cut), piece.copied());
        }
        input
    })
}

fn pass(name: &str, target: fn(&[u8])) -> anyhow::Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(name);
    let mut seeds =
        fs::read_dir(folder)?.map(|file| fs::read(file?.path())).collect::<Result<Vec<_>, _>>()?;
    seeds.sort();
    seeds.iter().for_each(|seed| target(seed));
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let outcome = TestRunner::new(config).run(&changed(seeds), |input| {
        target(&input);
        Ok(())
    });
    Ok(outcome?)
}

macro_rules! targets {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() -> anyhow::Result<()> {
            pass(stringify!($name), guard_fuzz::$name)
        }
    )*};
}

targets!(fields hook json mcp model_message model_stream records redaction rules shell socket sse trace);
