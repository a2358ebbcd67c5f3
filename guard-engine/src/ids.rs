//! A type for each kind of id, so that the compiler takes none for another.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

macro_rules! ids {
    ($($(#[$meta:meta])* $name:ident($inner:ty);)*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        $(#[$meta])*
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

ids! {
    /// Counts from 1. The kernel's labels outlive the daemon, so an agent keeps its id for good.
    #[derive(Copy)] AgentId(u32);
    /// One enrolment: a `turnguard run`, or one start of a unit.
    #[derive(Copy)] TreeId(u64);
    /// A process on which calls can be open. Its children inherit them.
    #[derive(Copy)] HolderId(u64);
    /// One set of calls that were open on a holder together. It is never used again, even after a restart.
    #[derive(Copy)] ContextId(u64);
    /// Unlike a [`CallId`], unique on this host.
    #[derive(Copy)] CallNumber(u64);
    #[derive(Copy)] ApprovalId(u64);
    #[derive(Copy)] ConnectionId(u64);
    /// Ties an answer to the input that asked for it.
    #[derive(Copy)] RequestId(u64);
    /// A string in JSON.
    #[derive(Copy)] #[serde(try_from = "String", into = "String")] StoryId(u64);
    /// The sender's name for a session.
    SessionId(Arc<str>);
    /// The sender's name for a call, within its session.
    CallId(Arc<str>);
}

macro_rules! as_text {
    ($($name:ident),*) => {$(
        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl AsRef<str> for $name {
            fn as_ref(&self) -> &str {
                self
            }
        }

        impl std::borrow::Borrow<str> for $name {
            fn borrow(&self) -> &str {
                self
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }
    )*};
}

as_text!(SessionId, CallId);

impl TryFrom<String> for StoryId {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

impl From<StoryId> for String {
    fn from(id: StoryId) -> Self {
        id.to_string()
    }
}
