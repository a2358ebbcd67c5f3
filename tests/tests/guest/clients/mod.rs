//! The real coding clients, from their makers' npm packages.

mod claude_code;
mod codex;

use guard_tests::guest::sh;

/// Every story in full, to explain a failure.
fn stories() -> String {
    sh("for id in $(turnguard stories --json | jq -r '.[].id'); do turnguard story $id; done")
        .unwrap_or_default()
}
