//! Closes homes and workspaces to the daemon with Landlock, because many credentials there are readable by every user.

use std::env;
use std::path::PathBuf;

use anyhow::Result;
use landlock::{AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, path_beneath_rules};

use crate::paths;

/// What the C library, the name service's modules and SQLite's temporary files need.
const READABLE: &str = "/etc /usr /lib /lib64 /opt /nix /proc /sys /dev /tmp /var/tmp
    /run/systemd /run/userdb /var/db /var/lib/extrausers /var/lib/misc /var/lib/sss";

/// It also lets the daemon run no program. A kernel without Landlock restricts nothing.
pub fn restrict() -> Result<()> {
    let temporary = ["SQLITE_TMPDIR", "TMPDIR"].into_iter().filter_map(env::var_os);
    let readable = READABLE.split_whitespace().map(Into::into).chain(temporary).map(PathBuf::from);
    // Under any ruleset, moving a file to another folder needs a right of its own.
    let own = AccessFs::ReadFile | AccessFs::Refer;
    Ruleset::default()
        .handle_access(own | AccessFs::Execute)?
        .create()?
        .add_rules(path_beneath_rules(readable, AccessFs::ReadFile))?
        .add_rules(path_beneath_rules([paths::state_folder(), paths::run_folder()], own))?
        .restrict_self()?;
    Ok(())
}
