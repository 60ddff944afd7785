//! Keeps freed memory for the next message.
//!
//! The NATS client reads large messages into ever new buffers. By default glibc gives each back to
//! the kernel, and faulting the next one in costs about as much as carrying it.

/// Call it before there are other threads.
#[cfg(target_env = "gnu")]
pub fn keep_spare_memory() {
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 32 << 20), (libc::M_TRIM_THRESHOLD, 64 << 20)]
    {
        // SAFETY: it takes no pointer, and no other thread is allocating.
        #[allow(unsafe_code)]
        unsafe {
            libc::mallopt(setting, bytes)
        };
    }
}

#[cfg(not(target_env = "gnu"))]
pub fn keep_spare_memory() {}
