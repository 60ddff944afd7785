//! Handing a short frame straight to a reader that is waiting for it, past the kernel.
//!
//! Each direction of a pipe has a slot in shared memory. A reader that finds the kernel's buffer
//! empty watches the slot for a moment before it sleeps, and a sender that comes then writes there.
//! Such a frame counts as read at once, so nobody can tell that the kernel never had it.
//!
//! ```text
//! IDLE -reader-> CHECKING -reader-> READY -sender-> WRITING -sender-> FULL -reader-> IDLE
//!                                                      `-reader-> ABANDONED -sender-> IDLE
//! ```
//!
//! Nobody waits for another's step for more than a moment. A process that dies in the middle at
//! worst leaves the slot unusable, and all frames then go through the kernel.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, fence};
use std::{hint, io, ptr};

use brokerd_protocol::shared::now;
use pyo3::prelude::*;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

const IDLE: u64 = 0;
/// A reader is making sure that no earlier frame is in the kernel.
const CHECKING: u64 = 1;
const READY: u64 = 2;
const WRITING: u64 = 3;
const FULL: u64 = 4;
/// The reader has stopped waiting while the sender writes. Only that sender may free the slot.
const ABANDONED: u64 = 5;
const STATE_MASK: u64 = 7;

/// For how many nanoseconds a reader counts as waiting. One that has been killed cannot say so,
/// and must not be handed a frame that another could have read.
const WAIT_NANOS: u64 = 60_000;

/// How long a sender waits for a reader to finish its check, which is one system call.
const CHECK_NANOS: u64 = 2_000;

const WORDS: usize = 510;
const SLOTS: usize = 128;

#[repr(C, align(4096))]
pub struct Slot {
    /// The state in the low bits, and above them the time when the reader began. That also tells
    /// one wait from another.
    state: AtomicU64,
    kind: AtomicI32,
    len: AtomicU32,
    body: [AtomicU64; WORDS],
}

impl Slot {
    fn change(&self, from: u64, to: u64) -> bool {
        self.state.compare_exchange(from, to, SeqCst, SeqCst).is_ok()
    }

    /// Gives a frame to the reader that is waiting, if there is one.
    pub fn offer(&self, kind: i32, body: &[u8]) -> bool {
        if body.len() > WORDS * size_of::<u64>() {
            return false;
        }
        let began = loop {
            let word = self.state.load(SeqCst);
            let began = word & !STATE_MASK;
            match word & STATE_MASK {
                CHECKING if now().wrapping_sub(began) < CHECK_NANOS => hint::spin_loop(),
                READY if now().wrapping_sub(began) < WAIT_NANOS => break began,
                _ => return false,
            }
        };
        if !self.change(began | READY, began | WRITING) {
            return false;
        }
        self.kind.store(kind, Relaxed);
        self.len.store(body.len() as u32, Relaxed);
        for (word, chunk) in self.body.iter().zip(body.chunks(size_of::<u64>())) {
            let mut bytes = [0; size_of::<u64>()];
            bytes[..chunk.len()].copy_from_slice(chunk);
            word.store(u64::from_ne_bytes(bytes), Relaxed);
        }
        let is_delivered = self.change(began | WRITING, began | FULL);
        if !is_delivered {
            self.state.store(IDLE, SeqCst);
        }
        is_delivered
    }

    /// Sends a waiting reader to the kernel. It must follow each frame that is written there, so
    /// that no later one can be handed over first.
    pub fn redirect_reader(&self) {
        // Either the reader's check finds the frame, or this finds the reader.
        fence(SeqCst);
        let is_waiting = |word| matches!(word & STATE_MASK, CHECKING | READY);
        let _ = self.state.fetch_update(SeqCst, SeqCst, |word| is_waiting(word).then_some(IDLE));
    }

    /// The kind and body of a frame, if one is offered while `spin` waits for the condition that it
    /// is given. `None` means that the caller is to read from the kernel.
    pub fn wait(
        &self,
        kernel_has_frame: impl FnOnce() -> bool,
        spin: impl FnOnce(&dyn Fn() -> bool),
    ) -> Option<(i32, Vec<u8>)> {
        let began = now() & !STATE_MASK;
        if !self.change(IDLE, began | CHECKING) {
            return None;
        }
        if !kernel_has_frame() && self.change(began | CHECKING, began | READY) {
            spin(&|| ![began | READY, began | WRITING].contains(&self.state.load(SeqCst)));
        }
        loop {
            let word = self.state.load(SeqCst);
            let next = match word & STATE_MASK {
                _ if word & !STATE_MASK != began => return None,
                FULL => return Some(self.contents()).filter(|_| self.change(word, IDLE)),
                WRITING | ABANDONED => began | ABANDONED,
                _ => IDLE,
            };
            if self.change(word, next) {
                return None;
            }
        }
    }

    fn contents(&self) -> (i32, Vec<u8>) {
        let len = self.len.load(Relaxed) as usize;
        let words = self.body.iter().take(len.div_ceil(size_of::<u64>()));
        let mut body: Vec<u8> = words.flat_map(|word| word.load(Relaxed).to_ne_bytes()).collect();
        body.truncate(len);
        (self.kind.load(Relaxed), body)
    }
}

type Table = [Slot; SLOTS];

/// A memory file of slots. Many pipes share one, so that a pipe needs no descriptor more.
#[pyclass(frozen, module = "brokerd._native")]
pub struct HandoffSlots {
    file: File,
    address: usize,
}

impl HandoffSlots {
    /// # Panics
    /// If there is no such slot.
    pub fn slot(&self, index: usize) -> &Slot {
        // SAFETY: the mapping lasts as long as `self`, is aligned to a page and has only atomics.
        unsafe { &(*ptr::with_exposed_provenance::<Table>(self.address))[index] }
    }
}

#[pymethods]
impl HandoffSlots {
    /// Makes new slots, or takes over a descriptor of those that another process has made.
    #[new]
    fn new(fd: Option<RawFd>) -> io::Result<Self> {
        let file = match fd {
            // SAFETY: the caller gives up the descriptor.
            Some(fd) => unsafe { File::from_raw_fd(fd) },
            None => memfd_create("pipe-handoff", MemfdFlags::CLOEXEC)?.into(),
        };
        file.set_len(size_of::<Table>() as u64)?;
        let (len, access) = (size_of::<Table>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses a free address, and the file is as long as the mapping.
        let start = unsafe { mmap(ptr::null_mut(), len, access, MapFlags::SHARED, &file, 0) }?;
        Ok(Self { file, address: start.expose_provenance() })
    }

    fn fileno(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    fn __len__(&self) -> usize {
        SLOTS
    }
}

impl Drop for HandoffSlots {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and no slot is borrowed any more.
        let _ =
            unsafe { munmap(ptr::with_exposed_provenance_mut(self.address), size_of::<Table>()) };
    }
}
