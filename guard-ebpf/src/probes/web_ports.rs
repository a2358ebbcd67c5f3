//! The ports that a proxied agent reaches only through the egress proxy.

use guard_common::egress::{ELSEWHERE, ON_LOCALHOST};
use guard_common::event::ruling;
use guard_common::hash::is_localhost;
use guard_common::key;
use guard_common::label::Label;
use guard_common::layout::Field;
use guard_common::policy::state;

use super::dns;
use super::kernel::{current_value, member, secret};
use super::maps::{RULES, entry, state};
use super::subject::PolicySnapshot;

#[inline(never)]
pub fn web_port(generation: u64, port: u16) -> u64 {
    let scope = key::tool_scope(generation, key::RUNTIME);
    let key = key::rule(scope, 0, key::web_port(secret(), port));
    entry(RULES.get_ptr_mut(key)).map_or(0, |permit| permit.access)
}

/// Whether the destination in the label's record is one that only the proxy may reach.
#[inline(always)]
pub fn is_for_proxy(label: &Label, policy: &PolicySnapshot) -> bool {
    let record = &label.scratch.record;
    web_port(policy.generation, record.port)
        & if is_localhost(record.address) { ON_LOCALHOST } else { ELSEWHERE }
        != 0
}

/// Whether `egress::lead` takes this connect over. Multipath TCP could add a path of its own, so it is denied.
#[inline(always)]
pub fn is_led(label: &Label, socket: u64) -> bool {
    current_value(&label.scratch.record.ruling) == ruling::PAST_PROXY
        && state(state::LEADS) != 0
        && member::<u16>(socket, Field::SockProtocol) == dns::TCP.into()
}
