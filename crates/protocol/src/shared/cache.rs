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
