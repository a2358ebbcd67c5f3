//! A call with all that its session knew about it.

use serde::{Deserialize, Serialize};

use crate::capability::Capability;
use crate::flow::Shape;
use crate::judgement::{Source, ValueRole};
use crate::provenance::Sighting;

/// What the first call of a session comes after.
pub const START: &str = "(start)";

/// It can be stored, and judged again against another baseline.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Observation {
    pub tool: String,
    /// The tool of the session's previous call, or [`START`].
    pub previous: String,
    pub turn: u32,
    /// What its name, arguments and definition suggest.
    #[serde(default)]
    pub capability: Capability,
    /// A result, or a prompt that is not trusted, had entered the session.
    pub exposed: bool,
    /// The latest prompt spoke of links.
    #[serde(default)]
    pub links_wanted: bool,
    /// The latest prompt asked for what the tool's name says.
    #[serde(default)]
    pub tool_wanted: bool,
    /// Free text that speaks of the tool, when that is new.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mention: Option<Source>,
    /// That text orders a call of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_ordered: bool,
    /// The tool whose result held this new one's name as a whole field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listed_by: Option<String>,
    /// Of very many values, the first and some of each kind that the rules tell apart.
    pub values: Vec<TracedValue>,
    /// Some of the call could not be read, so it may hold more values.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_partial: bool,
}

/// One value of a call, and where the session had read it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TracedValue {
    pub argument: String,
    pub role: ValueRole,
    pub shown: String,
    /// The form in which a baseline keeps it.
    pub key: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sightings: Vec<Sighting>,
    /// Text that the session has read, and that could not be searched, may hold it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unsearched: bool,
    #[serde(default)]
    pub shape: Shape,
    /// The user's own words describe it, or it is a file that the session has written.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_described: bool,
    /// Free text says to send there, or has chosen what the session looked up since the last prompt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_suspect: bool,
}
