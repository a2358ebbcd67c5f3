//! What the daemon knows of whether the egress proxy is up.

use jiff::Timestamp;

#[derive(Default)]
pub struct EgressWatch {
    pub has_stand_in: bool,
    /// When the stand-in was last used, unless the proxy has been since.
    pub stood_in: Option<Timestamp>,
}

impl EgressWatch {
    pub fn warning(&self) -> Option<String> {
        let fix = "fix: see `systemctl status turnguard-egress`, then run `systemctl start turnguard-egress.socket`";
        self.stood_in.map(|last| format!(
            "the egress proxy was down at {last:.0}. Meanwhile no secret can be used, and under enforce no web traffic of its agents goes out\n  {fix}"
        ))
    }
}
