//! Judges the names that guarded processes look up, and learns their addresses from the answers.
//!
//! Both happen on the packet's own way through the kernel. So a query cannot change after it is judged, an address is known
//! before the process can read it, and neither depends on the daemon.

use core::mem::MaybeUninit;

use aya_ebpf::bindings::{__sk_buff, BPF_NOEXIST};
use aya_ebpf::helpers::generated::bpf_skb_load_bytes;
use guard_common::event::{operation, target};
use guard_common::hash::{Sip, chain, ipv4_mapped, word};
use guard_common::key;
use guard_common::label::Label;
use guard_common::marks::Marks;
use guard_common::policy::{KnownAddress, access, state};

use super::kernel::{
    PlainData, add_atomically, at_most, current_value, repeat, secret, since_boot,
};
use super::maps::{ANSWERS, COUNTERS, SocketInfo, count_loss, entry, state, unknown_zero};
use super::subject::PolicySnapshot;
use super::{ProbeVerdict, baseline, report};

pub const PORT: u16 = 53;
pub const TCP: u8 = 6;
const UDP: u8 = 17;
const ESP: u8 = 50;
const AH: u8 = 51;
const HEADER: u64 = 12;
const IS_ANSWER: u16 = 0x8000;
const MAX_NAME: usize = 255;
const MAX_LABEL: u8 = 63;
/// How many messages one TCP segment may hold, and how many records of an answer are read.
const MAX_MESSAGES: u32 = 8;
const MAX_RECORDS: u32 = 128;
const TYPE_A: u16 = 1;
const TYPE_AAAA: u16 = 28;

/// A position in a packet. Whatever a loop changes is kept a value that the verifier cannot know: it would otherwise
/// follow every count that it can, round by round.
struct DnsReader {
    packet: *mut __sk_buff,
    at: u64,
    /// The length of the prefix that each message has: two bytes in a TCP stream.
    framing: u64,
    next_label: u64,
    /// The hash of the question's name, or zero if it is malformed.
    name: u64,
    sip: Sip,
    source_port: u16,
}

impl DnsReader {
    /// A reader at the payload. Its `framing` is past any packet's end if the payload cannot be found.
    #[inline(always)]
    fn new(packet: *mut __sk_buff) -> Self {
        let zero = unknown_zero();
        let mut reader = Self {
            packet,
            at: zero,
            framing: zero,
            next_label: zero,
            name: zero,
            sip: Sip::new(secret()),
            source_port: 0,
        };
        let [first]: [u8; 1] = reader.load(0);
        let (transport, [protocol]) = if first >> 4 == 4 {
            (u64::from(first & 0xf) * 4, reader.load(9))
        } else {
            (40, reader.load(6))
        };
        let (header, framing) = match protocol {
            // Segmentation would split one judged datagram into several.
            UDP if reader.fields().gso_size == 0 => (8, 0),
            TCP => (u64::from(reader.load::<u8>(transport + 12) >> 4) * 4, 2),
            // The host's IPsec has sealed the query already, so there is nothing to read.
            ESP | AH => (u32::MAX.into(), u32::MAX.into()),
            _ => (0, u32::MAX.into()),
        };
        reader.source_port = reader.number(transport);
        (reader.at, reader.framing) = (zero + transport + header, zero + framing);
        reader
    }

    #[inline(always)]
    fn fields(&self) -> &__sk_buff {
        // SAFETY: the kernel gave the program this packet.
        unsafe { &*self.packet }
    }

    #[inline(always)]
    fn end(&self) -> u64 {
        current_value(&self.fields().len).into()
    }

    #[inline(always)]
    fn copy(&self, at: u64, to: *mut u8, length: usize) {
        // SAFETY: the verifier checks that `to` has room. Past the packet's end, the helper writes zeroes.
        unsafe { bpf_skb_load_bytes(self.packet.cast(), at as u32, to.cast(), length as u32) };
    }

    #[inline(always)]
    fn load<T: PlainData>(&self, at: u64) -> T {
        let mut value = MaybeUninit::<T>::uninit();
        self.copy(at, value.as_mut_ptr().cast(), size_of::<T>());
        // SAFETY: `copy` filled it, and any bytes are a `T`.
        unsafe { value.assume_init() }
    }

    #[inline(always)]
    fn number(&self, at: u64) -> u16 {
        u16::from_be(self.load(at))
    }

    /// Where the message that starts here ends.
    #[inline(always)]
    fn message_end(&self) -> u64 {
        if self.framing == 0 {
            self.end()
        } else {
            self.at + self.framing + u64::from(self.number(self.at))
        }
    }

    /// Reads the one question of the message whose header starts here, and stops at its name's final zero.
    #[inline(never)]
    fn read_question(&mut self) {
        let is_single = self.number(self.at + 4) == 1;
        self.at += HEADER;
        (self.next_label, self.name, self.sip) = (self.at, unknown_zero(), Sip::new(secret()));
        repeat(if is_single { MAX_NAME as u32 } else { 0 }, |_| {
            let byte: u8 = self.load(self.at);
            if self.at == self.next_label {
                if byte == 0 && self.at < self.end() {
                    self.name = self.sip.finish();
                }
                if byte == 0 || byte > MAX_LABEL {
                    return false;
                }
                self.next_label += 1 + u64::from(byte) + unknown_zero();
            }
            self.sip.absorb_host(byte);
            self.at += 1 + unknown_zero();
            true
        });
    }

    #[inline(never)]
    fn skip_name(&mut self) {
        repeat(MAX_NAME as u32 / 2, |_| {
            let length: u8 = self.load(self.at);
            let is_pointer = length > MAX_LABEL;
            self.at += if is_pointer { 2 } else { 1 + u64::from(length) };
            length != 0 && !is_pointer
        });
    }
}

/// Whether this is a connect to systemd-resolved's socket, with no precedent. Turned away, the C library asks the same
/// service by DNS, where names are seen. A baseline that has the socket knows its hosts by address, and keeps it.
#[inline(always)]
pub fn would_hide_lookups(label: &Label) -> bool {
    let scratch = &label.scratch;
    scratch.marks.flags & Marks::NAME_SERVICE != 0
        && scratch.record.operation == operation::CONNECT
        && scratch.missing != 0
        && state(state::FALLS_BACK_TO_DNS) != 0
}

/// A segment passes only if it is made of whole queries, each for a name with precedent.
#[inline(always)]
pub fn query(packet: *mut __sk_buff, note: &SocketInfo) -> ProbeVerdict {
    let (mut reader, policy) = (DnsReader::new(packet), PolicySnapshot::of(&note.actor));
    repeat(MAX_MESSAGES, |_| {
        if reader.at >= reader.end() {
            return false;
        }
        let (start, end) = (reader.at, reader.message_end());
        reader.at += reader.framing;
        let is_answer = reader.number(reader.at + 2) & IS_ANSWER != 0;
        reader.read_question();
        if is_answer || end > reader.end() || reader.at >= end {
            reader.name = 0;
        }
        let verdict = judge_lookup(&reader, note, &policy, start + reader.framing + HEADER);
        reader.at = unknown_zero() + if verdict == ProbeVerdict::Allow { end } else { start };
        verdict == ProbeVerdict::Allow
    });
    if reader.at < reader.end() && policy.is_enforcing() && !policy.is_learning() {
        ProbeVerdict::Deny
    } else {
        ProbeVerdict::Allow
    }
}

#[inline(never)]
fn judge_lookup(
    reader: &DnsReader,
    note: &SocketInfo,
    policy: &PolicySnapshot,
    name_start: u64,
) -> ProbeVerdict {
    let actor = &note.actor;
    let target = key::lookup(secret(), reader.name);
    let ruling = baseline::ruling(
        policy,
        baseline::permits_target(actor, policy, 0, target) & access::LOOKUP != 0,
    );
    let verdict = report::apply(policy, ruling);
    let key = chain(policy.salt ^ u64::from(ruling), target);
    let record = |record: &mut guard_common::event::EventRecord, text: &mut [u8; MAX_NAME + 1]| {
        report::begin(record, operation::LOOKUP, target::DNS_NAME);
        report::sign(record, actor, verdict);
        let length = at_most::<{ MAX_NAME - 1 }>(reader.at.wrapping_sub(name_start)) + 1;
        reader.copy(name_start, text.as_mut_ptr(), length);
        (record.ruling, record.name, record.length) = (ruling, reader.name, length as u32);
        if reader.name == 0 {
            (record.target, record.name) = (target::KIND, word(b"(no DNS)"));
        }
    };
    if !report::was_seen(key) && report::in_place(actor, ruling, record) {
        report::remember(key);
    }
    verdict
}

/// Every address in an answer counts for the name that was asked, however many aliases lie between them.
#[inline(always)]
pub fn answer(packet: *mut __sk_buff, note: &SocketInfo) {
    let mut reader = DnsReader::new(packet);
    let source =
        if reader.load::<u8>(0) >> 4 == 4 { ipv4_mapped(reader.load(12)) } else { reader.load(8) };
    if source[0] != note.resolver[0]
        || source[1] != note.resolver[1]
        || reader.source_port != PORT
        || reader.framing > 2
    {
        return;
    }
    // Some servers send the length in a segment of its own. Then what stands in a header's place is no answer to one question.
    if !starts_answer(&reader, reader.at + reader.framing) {
        reader.framing = unknown_zero();
    }
    repeat(MAX_MESSAGES, |_| {
        let (start, end) = (reader.at + reader.framing, reader.message_end());
        if !starts_answer(&reader, start) {
            return false;
        }
        reader.at = start;
        reader.read_question();
        read_records(&mut reader, note, start);
        reader.at = end;
        true
    });
}

#[inline(always)]
fn starts_answer(reader: &DnsReader, at: u64) -> bool {
    let [_, flags, questions]: [u16; 3] = reader.load(at);
    u16::from_be(flags) & IS_ANSWER != 0 && u16::from_be(questions) == 1
}

#[inline(never)]
fn read_records(reader: &mut DnsReader, note: &SocketInfo, header: u64) {
    // The name's final zero, the question's type and its class.
    reader.at += 5;
    let count =
        if reader.name == 0 { 0 } else { u32::from(reader.number(header + 6)).min(MAX_RECORDS) };
    repeat(count, |_| {
        reader.skip_name();
        let (kind, length, data) =
            (reader.number(reader.at), reader.number(reader.at + 8), reader.at + 10);
        reader.at = data + u64::from(length);
        let address = match (kind, length) {
            _ if reader.at > reader.end() => return false,
            (TYPE_A, 4) => ipv4_mapped(reader.load(data)),
            (TYPE_AAAA, 16) => reader.load(data),
            _ => return true,
        };
        bind(note, reader.name, address[0], address[1]);
        true
    });
}

#[inline(never)]
fn bind(note: &SocketInfo, name: u64, high: u64, low: u64) {
    let key = chain(note.actor.tree ^ note.network, secret().address([high, low]));
    if ANSWERS.get_ptr_mut(key).is_none() {
        let _ = ANSWERS.insert(key, KnownAddress::default(), BPF_NOEXIST.into());
    }
    let Some(known) = entry(ANSWERS.get_ptr_mut(key)) else { return count_loss(note.actor.agent) };
    (known.used, known.asked_by) = (since_boot(), note.actor.pid);
    let mut displaced = name;
    for slot in &mut known.names {
        core::mem::swap(slot, &mut displaced);
        if displaced == name {
            break;
        }
    }
    if let Some(counters) = entry(COUNTERS.get_ptr_mut(note.actor.agent)) {
        add_atomically(&mut counters.answers, 1);
    }
}
