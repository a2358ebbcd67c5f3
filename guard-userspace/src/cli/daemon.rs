//! `turnguard daemon`.

use anyhow::Result;

pub fn run() -> Result<()> {
    // The journal adds the time. A log that cannot be written, as on a full disk, must not stop the daemon.
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .without_time()
        .with_target(false)
        .log_internal_errors(false)
        .init();
    crate::daemon::run()
}
