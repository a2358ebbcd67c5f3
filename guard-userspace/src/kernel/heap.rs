//! When freed memory goes back to the kernel.

#![expect(unsafe_code, reason = "no safe wrapper has these calls")]

/// The C library keeps all that lies below a block in use, such as what parsing a large baseline took.
pub fn give_back() {
    // SAFETY: the call takes only a number, and touches no block that is in use.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// For a process that streams. Otherwise each large buffer would go back when it is freed, and be cleared anew.
pub fn keep_buffers() {
    // SAFETY: the call takes only numbers.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
    };
}
