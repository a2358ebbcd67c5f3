//! Safe wrappers for reading the kernel's memory, in forms that its verifier accepts.

use core::arch::asm;
use core::ffi::c_void;
use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated as helpers;
use guard_common::hash::Secret;
use guard_common::layout::{Constants, FIELDS, Field, Layout};

#[unsafe(no_mangle)]
static CONSTANTS: Constants = Constants {
    secret: Secret([0; 2]),
    temporary: [0; 3],
    ring_size: 0,
    layout: Layout { offsets: [0; FIELDS.len()], mount_link: 0 },
};

/// A read that the compiler may neither drop nor fold: the loader, the daemon or another CPU writes the value.
#[inline(always)]
pub fn current_value<T: Copy>(value: &T) -> T {
    // SAFETY: a reference is valid and aligned.
    unsafe { core::ptr::read_volatile(value) }
}

#[inline(always)]
pub fn secret() -> Secret {
    Secret([current_value(&CONSTANTS.secret.0[0]), current_value(&CONSTANTS.secret.0[1])])
}

#[inline(always)]
pub fn ring_size() -> u64 {
    current_value(&CONSTANTS.ring_size)
}

#[inline(always)]
pub fn is_temporary_folder(path: u64) -> bool {
    CONSTANTS.temporary.iter().any(|folder| current_value(folder) == path)
}

#[inline(always)]
pub fn offset(field: Field) -> u64 {
    current_value(&CONSTANTS.layout.offsets[field as usize])
}

#[inline(always)]
pub fn mount_link() -> u64 {
    current_value(&CONSTANTS.layout.mount_link)
}

/// The arguments of the function that a program is attached to.
#[derive(Clone, Copy)]
pub struct ProbeArgs(pub *const u64);

impl ProbeArgs {
    #[inline(always)]
    pub fn get(self, index: usize) -> u64 {
        // SAFETY: the verifier refuses an index past the function's arguments.
        unsafe { self.0.add(index).read_volatile() }
    }
}

/// Types for which any bytes are a value.
pub trait PlainData: Copy {}
impl PlainData for u8 {}
impl PlainData for u16 {}
impl PlainData for u32 {}
impl PlainData for u64 {}
impl<T: PlainData, const N: usize> PlainData for [T; N] {}

/// Reads any kernel address. A bad one gives zeroes.
#[inline(always)]
pub fn read<T: PlainData>(address: u64) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the helper fills the whole buffer, with zeroes if it faults, and any bytes are a `T`.
    unsafe {
        helpers::bpf_probe_read_kernel(
            value.as_mut_ptr().cast(),
            size_of::<T>() as u32,
            address as *const c_void,
        );
        value.assume_init()
    }
}

#[inline(always)]
pub fn member<T: PlainData>(structure: u64, field: Field) -> T {
    read(structure + offset(field))
}

/// Like [`read`] but much cheaper, for a pointer whose type the verifier knows: an argument, or a result of this.
#[inline(always)]
pub fn typed_read<T: PlainData>(address: u64) -> T {
    // SAFETY: the verifier checks the load against the structure's type, and a fault gives zero.
    unsafe { (address as *const T).read_volatile() }
}

#[inline(always)]
pub fn typed_member<T: PlainData>(structure: u64, field: Field) -> T {
    typed_read(structure + offset(field))
}

/// Copies kernel memory into `to`, or zeroes it.
#[inline(always)]
pub fn copy(to: &mut [u8], from: u64) {
    // SAFETY: the helper writes only within the slice, and survives a bad source.
    unsafe {
        helpers::bpf_probe_read_kernel(
            to.as_mut_ptr().cast(),
            to.len() as u32,
            from as *const c_void,
        )
    };
}

/// Copies the current process's memory into `to`, or zeroes it.
#[inline(always)]
pub fn copy_user(to: &mut [u8], from: u64) {
    // SAFETY: as in `copy`.
    unsafe {
        helpers::bpf_probe_read_user(to.as_mut_ptr().cast(), to.len() as u32, from as *const c_void)
    };
}

/// Copies as much of a string as fits. Returns its length with the final NUL, or zero.
#[inline(always)]
pub fn copy_string(to: &mut [u8], from: u64) -> u64 {
    // SAFETY: as in `copy`.
    unsafe {
        helpers::bpf_probe_read_kernel_str(
            to.as_mut_ptr().cast(),
            to.len() as u32,
            from as *const c_void,
        )
    }
    .max(0) as u64
}

#[inline(always)]
pub fn copy_user_string(to: &mut [u8], from: u64) -> u64 {
    // SAFETY: as in `copy`.
    unsafe {
        helpers::bpf_probe_read_user_str(
            to.as_mut_ptr().cast(),
            to.len() as u32,
            from as *const c_void,
        )
    }
    .max(0) as u64
}

/// Zeroes word by word. Left to itself, the compiler calls a `memset` that goes byte by byte.
#[inline(always)]
pub fn clear(words: &mut [u64]) {
    for word in words {
        // SAFETY: a reference is valid and aligned.
        unsafe { core::ptr::write_volatile(word, 0) };
    }
}

/// Hides a value from the optimiser.
#[inline(always)]
pub fn opaque(mut value: u64) -> u64 {
    // SAFETY: the assembly changes nothing. Were it empty, the kernel would refuse its line information.
    unsafe { asm!("{0} = {0}", inout(reg) value, options(nomem, nostack)) };
    value
}

/// `min`, in one register, so that the verifier learns the bound of the very value that is then used.
#[inline(always)]
pub fn at_most<const LIMIT: usize>(value: u64) -> usize {
    let mut value = value as usize;
    // SAFETY: the assembly touches only its register, and leaves it at or below the limit.
    unsafe {
        asm!("if {0} <= {1} goto +1", "{0} = {1}", inout(reg) value, const LIMIT, options(pure, nomem, nostack));
        core::hint::assert_unchecked(value <= LIMIT);
    }
    value
}

/// Turns a typed pointer into a plain number, by subtracting another one.
#[inline(always)]
pub fn distance(mut from: u64, to: u64) -> u64 {
    // SAFETY: the assembly touches only its registers.
    unsafe { asm!("{0} -= {1}", inout(reg) from, in(reg) to, options(pure, nomem, nostack)) };
    from
}

/// Calls `body` up to `times` times, while it returns true. Linux 6.1 verifies the first round only, and drops the
/// branches that it did not take. So whatever changes between rounds must start as a value that the verifier cannot
/// know: keep it in a map, or start it from [`super::maps::unknown_zero`].
#[inline(always)]
pub fn repeat<F: FnMut(u64) -> bool>(times: u32, mut body: F) {
    extern "C" fn round<F: FnMut(u64) -> bool>(index: u64, body: &mut F) -> u64 {
        if body(index) { 0 } else { opaque(1) }
    }
    // SAFETY: the helper passes `body` to `round`, and only during this call.
    unsafe { helpers::bpf_loop(times, round::<F> as *mut c_void, (&raw mut body).cast(), 0) };
}

#[inline(always)]
pub fn current_task() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { helpers::bpf_get_current_task() }
}

#[inline(always)]
pub fn current_pid() -> u32 {
    (aya_ebpf::helpers::bpf_get_current_pid_tgid() >> 32) as u32
}

#[inline(always)]
pub fn mount_namespace(task: u64) -> u64 {
    member(member(task, Field::TaskNsproxy), Field::NsproxyMnt)
}

/// How far up from a cgroup its ancestors are followed.
pub const MAX_NESTING: u32 = 256;

#[inline(always)]
pub fn cgroup_of(task: u64) -> u64 {
    member(member(task, Field::TaskCgroups), Field::CssSetCgroup)
}

#[inline(always)]
pub fn since_boot() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { helpers::bpf_ktime_get_boot_ns() }
}

/// Much cheaper than [`since_boot`]. There are 100 to 1,000 in a second.
#[inline(always)]
pub fn ticks() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { helpers::bpf_jiffies64() }
}

#[inline(always)]
pub fn add_atomically(counter: &mut u64, amount: u64) {
    // SAFETY: the reference is valid and aligned.
    unsafe {
        asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) counter, in(reg) amount, options(nostack))
    };
}

pub const OVERLAYFS_MAGIC: u64 = 0x794c_7630;

/// The type bits of an inode's mode.
pub mod file_type {
    pub const MASK: u16 = 0o170_000;
    pub const SOCKET: u16 = 0o140_000;
    pub const SYMLINK: u16 = 0o120_000;
    pub const REGULAR: u16 = 0o100_000;
    pub const BLOCK_DEVICE: u16 = 0o060_000;
    pub const FOLDER: u16 = 0o040_000;
}

#[inline(always)]
pub fn type_of(inode: u64) -> u16 {
    member::<u16>(inode, Field::InodeMode) & file_type::MASK
}

/// Whether only root can have written the file.
#[inline(always)]
pub fn is_root_owned(file: u64) -> bool {
    const WRITABLE_BY_OTHERS: u16 = 0o022;
    let inode: u64 = member(file, Field::FileInode);
    member::<u32>(inode, Field::InodeUid) == 0
        && member::<u16>(inode, Field::InodeMode) & WRITABLE_BY_OTHERS == 0
}
