//! What the process that parses may do.
