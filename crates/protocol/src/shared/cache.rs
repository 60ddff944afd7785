//! Hints to the processor's cache.
#![allow(unsafe_code)]

/// The bytes of a cache line.
pub const LINE: usize = 64;

/// Starts taking a cache line from other processors, which a later write would have to wait for.
#[inline(always)]
pub fn claim_line(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes no memory, register or flag, and does not fault.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
    }
}

/// Starts fetching a cache line that is about to be read.
#[inline(always)]
pub fn fetch_line(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as in `claim_line`.
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
    }
}
