//! Input that was made to crash, stall or blind the daemon.
