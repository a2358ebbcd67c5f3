//! Unmaps the pages of this program that a start, a new policy or an operator has touched. Most of that code does not run again soon.

#![expect(unsafe_code, reason = "no safe wrapper has these calls")]

use std::ffi::{c_int, c_void};

/// They stay in the kernel's cache of files, from which those that are needed come back.
pub fn give_back() {
    // SAFETY: the callback keeps nothing that it is given.
    unsafe { libc::dl_iterate_phdr(Some(unmap), std::ptr::null_mut()) };
}

/// The first object is the program itself, and this stops there.
unsafe extern "C" fn unmap(object: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
    // SAFETY: the C library describes a loaded object, whose headers are mapped.
    let (base, headers) = unsafe {
        let object = &*object;
        (object.dlpi_addr, std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()))
    };
    // Before Linux 6.4 rustix asks /proc for this, which the daemon cannot read.
    // SAFETY: the call takes only a number.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
    for header in
        headers.iter().filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_W == 0)
    {
        let start = base + header.p_vaddr;
        let (start, end) = (start.next_multiple_of(page), (start + header.p_filesz) / page * page);
        let length = end.saturating_sub(start) as usize;
        // SAFETY: these whole pages were never writable, so the file gives the same bytes again.
        unsafe { libc::madvise(start as *mut c_void, length, libc::MADV_DONTNEED) };
    }
    1
}

#[cfg(test)]
mod tests {
    use procfs::process::{MemoryPageFlags, PageInfo, Process};

    use super::*;

    #[test]
    fn constants_are_unmapped_and_come_back_unchanged() {
        // A fault beside it can map 2 MiB at once.
        static LARGE: [u8; 5 << 20] = [7; 5 << 20];
        let sevens = || std::hint::black_box(&LARGE).chunks(1024).filter(|it| it[0] == 7).count();
        let is_mapped = || {
            let page = LARGE[LARGE.len() / 2..].as_ptr().addr() / procfs::page_size() as usize;
            let info = Process::myself().unwrap().pagemap().unwrap().get_info(page).unwrap();
            matches!(info, PageInfo::MemoryPage(it) if it.contains(MemoryPageFlags::PRESENT))
        };
        assert!(sevens() == 5 << 10 && is_mapped());
        give_back();
        assert!(!is_mapped());
        assert_eq!(sevens(), 5 << 10);
    }
}
