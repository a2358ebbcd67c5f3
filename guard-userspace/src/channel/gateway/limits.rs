//! What one request or reply may hold. Each piece takes some memory however short it is, so pieces are counted too.

use std::time::Duration;

/// While a long call is held, the client hears from us this often, so that it does not give up.
pub const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// The largest request, reply or run of held events, in bytes. Providers refuse requests well below it.
pub const MAX_BODY: usize = 64 << 20;
/// The largest reply whose refused calls the model is told of, and the largest that it may give to that.
pub const MAX_FOLLOWED_UP: usize = 4 << 20;
/// The most calls in one reply.
pub const MAX_CALLS: usize = 4096;
/// The most arguments that are strings, over all the calls of one reply.
pub const MAX_TEXTS: usize = 32_768;
/// Up to this many pieces may be of any size.
const SHORT_PIECES: usize = 16_384;

/// The most prompts, calls and results in a request of this many bytes.
pub fn entries(bytes: usize) -> usize {
    SHORT_PIECES + bytes / 128
}

/// The most events that are held, if they have this many bytes.
pub fn held_events(bytes: usize) -> usize {
    SHORT_PIECES + bytes / 64
}
