//! Records an open that an earlier call has recorded, without walking its path again.

use guard_common::event::{ruling, target};
use guard_common::label::Label;

use super::kernel::current_value;
use super::maps::{RECORDED, RecordedOpen, TEXT_WORDS, entry};
use super::report;

/// Word by word, since the compiler's own copy goes byte by byte.
#[inline(always)]
fn copy_text(to: *mut u64, from: *const u64) {
    for index in 0..TEXT_WORDS {
        // SAFETY: both callers give whole texts, which are aligned as words.
        unsafe { to.add(index).write_volatile(from.add(index).read_volatile()) };
    }
}

/// Keeps the record in the scratch space, if its path is short enough.
#[inline(never)]
pub fn keep(label: &Label, key: u64) {
    let record = &label.scratch.record;
    if record.flags != 0 || record.length as usize > size_of::<[u64; TEXT_WORDS]>() {
        return;
    }
    let mut open = core::mem::MaybeUninit::<RecordedOpen>::uninit();
    let own = open.as_mut_ptr();
    // SAFETY: every member is written before the whole is read.
    let open = unsafe {
        ((*own).key, (*own).name) = (key, record.name);
        ((*own).operation, (*own).length) = (record.operation.into(), record.length);
        copy_text((&raw mut (*own).text).cast(), label.scratch.text.as_ptr().cast());
        open.assume_init_ref()
    };
    let _ = RECORDED.insert(key, open, 0);
}

/// Puts the record that was kept into the scratch space, and says whether there was one.
#[inline(never)]
pub fn load(label: &mut Label, key: u64) -> bool {
    let Some(open) = entry(RECORDED.get_ptr_mut(key)) else { return false };
    let scratch = &mut label.scratch;
    report::begin(&mut scratch.record, current_value(&open.operation) as u8, target::PATH);
    scratch.record.ruling = ruling::PRECEDENT;
    (scratch.record.name, scratch.record.length) =
        (current_value(&open.name), current_value(&open.length));
    copy_text(scratch.text.as_mut_ptr().cast(), open.text.as_ptr());
    // The entry's memory may have gone to another open in mid-copy.
    current_value(&open.key) == key
}
