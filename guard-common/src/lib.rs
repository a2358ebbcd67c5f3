//! What the probes and the daemon must agree on: records, map keys and how names are hashed.

#![cfg_attr(not(test), no_std)]

pub mod egress;
pub mod event;
pub mod hash;
pub mod key;
pub mod label;
pub mod layout;
pub mod marks;
pub mod policy;

/// Names the folder of pinned maps. Raise it with any change to a record's layout or a key's meaning, and teach the
/// loader to carry labels over: a pinned map of another layout would be adopted in silence.
pub const PIN_VERSION: u32 = 1;

#[cfg(feature = "user")]
#[expect(unsafe_code, reason = "maps take their keys and values as plain bytes")]
mod pod {
    macro_rules! plain_data {
        ($($record:ty),*) => {$(
            // SAFETY: the record is `repr(C)`, and made of integers with no padding between them.
            unsafe impl aya::Pod for $record {}
        )*};
    }

    plain_data!(
        crate::egress::ProxiedSocket,
        crate::event::EventCounters,
        crate::event::EventRecord,
        crate::label::Calls,
        crate::label::Identity,
        crate::label::Label,
        crate::label::LabelRequest,
        crate::layout::Constants,
        crate::marks::Marks,
        crate::policy::AgentEntry,
        crate::policy::KnownAddress,
        crate::policy::Permit
    );
}
