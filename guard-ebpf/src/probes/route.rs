//! Source routing sends a packet to another host than the one that was judged, so it counts as a raw socket.

use guard_common::event::operation;
use guard_common::hash::word;
use guard_common::label::Label;
use guard_common::layout::Field;
use guard_common::policy::access;

use super::kernel::{ProbeArgs, member, read, repeat};
use super::{ProbeVerdict, protect, subject};

const SOL_IP: u32 = 0;
const SOL_IPV6: u32 = 41;
/// Past this many control messages, a datagram counts as routed.
const MAX_CONTROLS: u32 = 32;
const CONTROL_HEADER: u64 = 16;

/// `IP_OPTIONS` and `IP_RETOPTS`, then `IPV6_2292RTHDR`, `IPV6_2292PKTOPTIONS` and `IPV6_RTHDR`.
#[inline(always)]
fn can_route(level: u32, option: u32) -> bool {
    matches!((level, option), (SOL_IP, 4 | 7) | (SOL_IPV6, 5 | 6 | 57))
}

#[inline(always)]
pub fn judge(label: &mut Label) -> ProbeVerdict {
    protect::judge_kind(label, operation::SOCKET, access::SOCKET, word(b"raw"))
}

#[inline(always)]
pub fn set_option(args: ProbeArgs) -> ProbeVerdict {
    if !can_route(args.get(1) as u32, args.get(2) as u32) {
        return ProbeVerdict::Allow;
    }
    subject::current().map_or(ProbeVerdict::Allow, judge)
}

/// Whether a control message asks for a route. The kernel has its own copy of them by now.
#[inline(never)]
pub fn is_routed(label: &mut Label, message: u64) -> bool {
    let scratch = &mut label.scratch;
    scratch.literal = member(message, Field::MsgControl);
    scratch.relative = scratch.literal.wrapping_add(member(message, Field::MsgControlLength));
    repeat(MAX_CONTROLS, |_| {
        if scratch.literal + CONTROL_HEADER > scratch.relative {
            return false;
        }
        let [length, kind]: [u64; 2] = read(scratch.literal);
        let goes_on = !can_route(kind as u32, (kind >> 32) as u32);
        if goes_on {
            scratch.literal += (u64::from(length as u32) + 7) & !7;
        }
        goes_on
    });
    scratch.literal + CONTROL_HEADER <= scratch.relative
}
