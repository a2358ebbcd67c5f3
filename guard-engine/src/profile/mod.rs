//! Precedent that ships with turnguard, for a kind of agent, so that it needs no learning.

mod endpoints;
mod needs;
mod recorded;
mod surroundings;

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

pub use self::endpoints::Endpoint;
pub(crate) use self::needs::CallNeeds;
pub(crate) use self::recorded::RemoteFinder;
pub(crate) use self::surroundings::Neighbours;
pub use self::surroundings::{Exception, Surroundings, TreeRules};
use crate::baseline::{self, Baseline};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", remote = "Self")]
pub enum Profile {
    Coding,
}

crate::any_case::any_case!(Profile);

impl Profile {
    pub const ALL: [Self; 1] = [Self::Coding];

    pub fn summary(self) -> &'static str {
        "An agent that edits, builds and tests in one repository"
    }

    /// As a baseline file.
    pub fn text(self) -> &'static str {
        include_str!("coding.toml")
    }

    pub fn baseline(self) -> &'static Baseline {
        static CODING: LazyLock<Baseline> = LazyLock::new(|| {
            let all =
                baseline::parse(Profile::Coding.text()).expect("the profile is a baseline file");
            all.into_values().next().expect("the profile has one agent")
        });
        &CODING
    }
}

impl std::fmt::Display for Profile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}
