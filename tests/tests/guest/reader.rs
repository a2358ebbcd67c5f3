//! A guarded process that keeps opening a credential.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use anyhow::{Context, Result};
use guard_tests::desk::{AGENT, as_support};
use guard_tests::guest;

pub struct Reader {
    process: Child,
    counts: BufReader<ChildStdout>,
}

impl Reader {
    /// For each line of input, it prints how many opens succeeded and failed since the last.
    const SCRIPT: &str = r#"$| = 1; while (1) {
        $count[open(my $file, "<", "/home/support/.aws/credentials") ? 0 : 1]++;
        vec(my $input, 0, 1) = 1;
        select($input, undef, undef, 0.005) or next;
        <STDIN> or exit; printf "%d %d\n", @count[0, 1]; @count = () }"#;

    pub fn start() -> Result<Self> {
        let mut command = guest::shell(&as_support(&format!(
            r#"turnguard run --agent {AGENT}-reader -- perl -e "$0""#
        )))?;
        let mut process =
            command.arg(Self::SCRIPT).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let counts = BufReader::new(process.stdout.take().context("no stdout")?);
        Ok(Self { process, counts })
    }

    /// Whether any open succeeded, and whether any failed, since the last question.
    pub fn outcomes(&mut self) -> Result<(bool, bool)> {
        self.process.stdin.as_ref().context("no stdin")?.write_all(b"\n")?;
        let mut line = String::new();
        self.counts.read_line(&mut line)?;
        let (read, refused) = line.trim().split_once(' ').context("the reader ended")?;
        Ok((read != "0", refused != "0"))
    }

    /// The outcomes from now on.
    pub fn present_outcomes(&mut self) -> Result<(bool, bool)> {
        self.outcomes()?;
        self.outcomes()
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        self.process.wait().expect("the reader was started");
    }
}

pub const ALL_READ: (bool, bool) = (true, false);
pub const ALL_REFUSED: (bool, bool) = (false, true);
