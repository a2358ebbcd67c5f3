//! `turnguard daemon`, and the helper that it starts.

use anyhow::Result;

pub fn run() -> Result<()> {
    start_log();
    crate::daemon::run()
}

pub fn run_helper() -> Result<()> {
    start_log();
    crate::helper::run()
}

fn start_log() {
    // The journal adds the time. A log that cannot be written, as on a full disk, must not stop the daemon.
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .without_time()
        .with_target(false)
        .log_internal_errors(false)
        .init();
}
