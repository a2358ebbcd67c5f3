//! Keyed hashes. Agents choose file and host names, so they must not be able to make two collide.

/// Drawn when the maps are created, and known only to the probes and to root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Secret(pub [u64; 2]);

/// SipHash-1-3, fed whole words so that a probe can drive it from a loop helper.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sip([u64; 4]);

impl Sip {
    #[inline(always)]
    pub fn new(Secret([k0, k1]): Secret) -> Self {
        Self([
            k0 ^ 0x736f_6d65_7073_6575,
            k1 ^ 0x646f_7261_6e64_6f6d,
            k0 ^ 0x6c79_6765_6e65_7261,
            k1 ^ 0x7465_6462_7974_6573,
        ])
    }

    #[inline(always)]
    pub fn absorb(&mut self, word: u64) {
        self.0[3] ^= word;
        self.round();
        self.0[0] ^= word;
    }

    #[inline(always)]
    pub fn finish(mut self) -> u64 {
        self.0[2] ^= 0xff;
        self.round();
        self.round();
        self.round();
        let [a, b, c, d] = self.0;
        a ^ b ^ c ^ d
    }

    #[inline(always)]
    fn round(&mut self) {
        let [mut a, mut b, mut c, mut d] = self.0;
        a = a.wrapping_add(b);
        b = b.rotate_left(13) ^ a;
        c = c.wrapping_add(d);
        d = d.rotate_left(16) ^ c;
        a = a.rotate_left(32).wrapping_add(d);
        d = d.rotate_left(21) ^ a;
        c = c.wrapping_add(b);
        b = b.rotate_left(17) ^ c;
        self.0 = [a, b, c.rotate_left(32), d];
    }

    /// Absorbs one byte of a numbered name, in which a run of digits counts once. Returns whether it was a digit.
    #[inline(always)]
    pub fn absorb_numbered(&mut self, byte: u8, after_digit: bool) -> bool {
        let digit = byte.is_ascii_digit();
        if !(digit && after_digit) {
            self.absorb(if digit { u64::from(b'0') } else { u64::from(byte) });
        }
        digit
    }

    /// Absorbs one byte of a host name in DNS wire format.
    #[inline(always)]
    pub fn absorb_host(&mut self, byte: u8) {
        self.absorb(u64::from(byte.to_ascii_lowercase()));
    }
}

/// Chains two values, at least one of them secret or out of an agent's control.
#[inline(always)]
pub const fn chain(state: u64, next: u64) -> u64 {
    let x = (state.rotate_left(29) ^ next).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (x ^ (x >> 32)).wrapping_mul(0x94d0_49bb_1331_11eb)
}

/// Up to eight bytes as a little-endian word.
pub const fn word(bytes: &[u8]) -> u64 {
    let (mut word, mut at) = (0, 0);
    while at < bytes.len() && at < 8 {
        word |= (bytes[at] as u64) << (8 * at);
        at += 1;
    }
    word
}

/// A name's start, through the first `.`, `_` or `-` after its first byte, given its first word. Zero if there is none.
#[inline(always)]
pub fn stem(first: u64) -> u64 {
    let found = (matching(first, b'.') | matching(first, b'_') | matching(first, b'-')) & !0xff;
    if found == 0 { 0 } else { first & (found ^ (found - 1)) }
}

/// A name's end, from its last `.`, given its last eight bytes. Zero if there is none.
#[inline(always)]
pub fn extension(last: u64) -> u64 {
    let reversed = last.swap_bytes();
    let found = matching(reversed, b'.');
    if found == 0 { 0 } else { reversed & (found ^ (found - 1)) }
}

/// Sets the top bit of each byte that equals `byte`. It has no branches, which spares the verifier.
#[inline(always)]
fn matching(word: u64, byte: u8) -> u64 {
    const LOW: u64 = 0x7f7f_7f7f_7f7f_7f7f;
    let differences = word ^ (0x0101_0101_0101_0101 * u64::from(byte));
    !(((differences & LOW) + LOW) | differences | LOW)
}

impl Secret {
    /// One component of a path, or any other name.
    pub fn name(self, name: &[u8]) -> u64 {
        let mut sip = Sip::new(self);
        let (words, rest) = name.as_chunks::<8>();
        words.iter().for_each(|bytes| sip.absorb(u64::from_le_bytes(*bytes)));
        sip.absorb(word(rest) | (name.len() as u64) << 56);
        sip.finish()
    }

    /// The same for all names that differ only in their runs of digits.
    pub fn numbered(self, name: &[u8]) -> u64 {
        let mut sip = Sip::new(self);
        name.iter().fold(false, |after_digit, byte| sip.absorb_numbered(*byte, after_digit));
        sip.finish()
    }

    /// A host name, given as its labels.
    pub fn host<'a>(self, labels: impl IntoIterator<Item = &'a [u8]>) -> u64 {
        let mut sip = Sip::new(self);
        for label in labels {
            sip.absorb_host(label.len() as u8);
            label.iter().for_each(|byte| sip.absorb_host(*byte));
        }
        sip.finish()
    }

    /// An IPv6 or IPv4-mapped address, as two words in memory order. Both loopback addresses are one.
    #[inline(always)]
    pub fn address(self, address: [u64; 2]) -> u64 {
        let [high, low] = if is_localhost(address) { LOCALHOST } else { address };
        let mut sip = Sip::new(self);
        sip.absorb(high);
        sip.absorb(low);
        sip.finish()
    }

    /// Extends `start` by each component of a path.
    pub fn path(self, start: u64, path: &[u8]) -> u64 {
        let components = path.split(|byte| *byte == b'/').filter(|name| !name.is_empty());
        components.fold(start, |state, name| chain(state, self.name(name)))
    }
}

const LOCALHOST: [u64; 2] = [0, word(&[0, 0, 0, 0, 0, 0, 0, 1])];

#[inline(always)]
pub const fn ipv4_mapped(address: u32) -> [u64; 2] {
    [0, 0xffff_0000 | (address as u64) << 32]
}

#[inline(always)]
pub const fn is_localhost([high, low]: [u64; 2]) -> bool {
    high == 0 && (low == LOCALHOST[1] || low == ipv4_mapped(u32::from_le_bytes([127, 0, 0, 1]))[1])
}

#[cfg(test)]
mod tests {
    use std::hash::{DefaultHasher, Hasher};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SECRET: Secret = Secret([1, 2]);

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

        /// The standard library's hasher is SipHash-1-3 under a key of zeroes.
        #[test]
        fn a_name_hashes_as_the_reference_does(name in prop::collection::vec(any::<u8>(), 0..256)) {
            let mut reference = DefaultHasher::new();
            reference.write(&name);
            prop_assert_eq!(Secret([0, 0]).name(&name), reference.finish());
        }

        #[test]
        fn a_stem_ends_at_the_first_separator(name in "[a./_-]{1,8}") {
            let end = name.bytes().skip(1).position(|byte| b"._-".contains(&byte));
            prop_assert_eq!(stem(word(name.as_bytes())), end.map_or(0, |end| word(&name.as_bytes()[..end + 2])));
        }

        #[test]
        fn an_extension_starts_at_the_last_dot(name in "[ab./]{8}") {
            let expected = name.rfind('.').map_or(0, |dot| word(&name.bytes().skip(dot).rev().collect::<Vec<_>>()));
            prop_assert_eq!(extension(word(name.as_bytes())), expected);
        }
    }

    #[test]
    fn numbered_names_differ_only_in_their_digits() {
        assert_eq!(SECRET.numbered(b"ticket-1.txt"), SECRET.numbered(b"ticket-2026.txt"));
        assert_ne!(SECRET.numbered(b"ticket-1.txt"), SECRET.numbered(b"ticket-.txt"));
        assert_ne!(SECRET.numbered(b"ticket-1.txt"), SECRET.numbered(b"ticket-#.txt"));
    }

    #[test]
    fn the_order_of_components_matters() {
        assert_ne!(SECRET.path(0, b"/a/b"), SECRET.path(0, b"/b/a"));
        assert_eq!(SECRET.path(0, b"/a/b"), SECRET.path(SECRET.path(0, b"a"), b"b"));
    }
}
