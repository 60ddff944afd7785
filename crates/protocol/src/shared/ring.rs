//! A pipe of bytes from one writer to one reader, neither of which trusts the other.
//!
//! Each side keeps its own position in private memory and only publishes a copy. It reads the
//! other's position once, checks it, and uses the checked value.

use super::atomic::{AtomicU64, Ordering};

/// Why a ring cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RingError {
    /// The peer published a position that it cannot have reached.
    Corrupt,
    /// The reader has [closed](Reader::close) the ring, and will not see this write.
    Closed,
}

/// One side's position, above two flags that the other side sets.
///
/// They share a word so that one exchange both publishes the position and finds the flags.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Cursor(AtomicU64);

/// The other side sleeps until the position moves.
const AWAITED: u64 = 1;
/// The reader has taken the position as final.
const CLOSED: u64 = 2;
const FLAG_BITS: u32 = 2;

impl Cursor {
    /// Moves the cursor, and returns the flags, which it clears.
    #[inline]
    fn publish(&self, position: u64) -> u64 {
        self.0.swap(position << FLAG_BITS, Ordering::AcqRel) & (AWAITED | CLOSED)
    }

    /// Sets a flag, and returns the position. Any later move finds the flag.
    fn raise(&self, flag: u64) -> u64 {
        self.0.fetch_or(flag, Ordering::AcqRel) >> FLAG_BITS
    }

    /// Asks to be woken when the cursor leaves `seen`, and says whether it is safe to sleep.
    fn await_move(&self, seen: u64) -> bool {
        self.raise(AWAITED) == seen
    }

    #[inline]
    fn position(&self) -> u64 {
        self.0.load(Ordering::Acquire) >> FLAG_BITS
    }
}

/// The shared part of a ring.
pub trait Ring {
    /// How many bytes it holds.
    const CAPACITY: usize;

    /// How far the writer has written.
    fn tail(&self) -> &Cursor;
    /// How far the reader has read.
    fn head(&self) -> &Cursor;
    /// Stores `bytes` from index `at`, without wrapping.
    fn store(&self, at: usize, bytes: &[u8]);
    /// Appends `len` bytes from index `at` to `out`, without wrapping.
    fn load(&self, at: usize, len: usize, out: &mut Vec<u8>);
}

/// What a write or a read achieved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moved {
    /// How many bytes went in or came out.
    pub len: usize,
    /// Whether the peer sleeps, and must now be woken.
    pub wake_peer: bool,
}

/// The writer's private half of a ring.
#[derive(Clone, Copy, Debug, Default)]
pub struct Writer {
    tail: u64,
    /// The reader's position when we last looked. Looking costs a cache miss.
    head: u64,
}

impl Writer {
    /// Goes on from where another writer, which has gone, left the ring.
    pub fn resume<R: Ring>(ring: &R) -> Self {
        let tail = ring.tail().position();
        Self { tail, head: tail.saturating_sub(R::CAPACITY as u64) }
    }

    /// How many bytes have ever been written.
    pub fn position(&self) -> u64 {
        self.tail
    }

    /// Writes as much of `bytes` as fits.
    #[inline]
    pub fn write<R: Ring>(&mut self, ring: &R, bytes: &[u8]) -> Result<Moved, RingError> {
        if self.room::<R>() < bytes.len() {
            let head = ring.head().position();
            if head < self.head || head > self.tail {
                return Err(RingError::Corrupt);
            }
            self.head = head;
        }
        let len = bytes.len().min(self.room::<R>());
        if len == 0 {
            return Ok(Moved::default());
        }
        let at = self.tail as usize % R::CAPACITY;
        let (first, wrapped) = bytes[..len].split_at(len.min(R::CAPACITY - at));
        ring.store(at, first);
        if !wrapped.is_empty() {
            ring.store(0, wrapped);
        }
        self.tail += len as u64;
        match ring.tail().publish(self.tail) {
            flags if flags & CLOSED != 0 => Err(RingError::Closed),
            flags => Ok(Moved { len, wake_peer: flags != 0 }),
        }
    }

    /// Whether the next write would find the ring closed. Only that one does.
    #[inline]
    pub fn is_closed(&self, ring: &impl Ring) -> bool {
        ring.tail().0.load(Ordering::Relaxed) & CLOSED != 0
    }

    /// Whether `len` bytes would fit now.
    #[inline]
    pub fn has_room<R: Ring>(&self, ring: &R, len: usize) -> bool {
        self.room::<R>() >= len
            || self.tail.wrapping_sub(ring.head().position()) <= (R::CAPACITY - len) as u64
    }

    /// After a short write: asks to be woken when there is room. False if there may be already.
    pub fn await_room(&self, ring: &impl Ring) -> bool {
        ring.head().await_move(self.head)
    }

    #[inline]
    fn room<R: Ring>(&self) -> usize {
        R::CAPACITY - (self.tail - self.head) as usize
    }
}

/// The reader's private half of a ring. A copy can watch for bytes while the original is locked.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Reader {
    head: u64,
}

impl Reader {
    /// How many bytes it has read in all.
    pub fn position(&self) -> u64 {
        self.head
    }

    /// Appends everything that has been written to `out`, where the writer cannot change it.
    #[inline]
    pub fn read<R: Ring>(&mut self, ring: &R, out: &mut Vec<u8>) -> Result<Moved, RingError> {
        let len = self.peek(ring, out)?;
        self.skip(len);
        Ok(Moved { len, wake_peer: len > 0 && self.release(ring) })
    }

    /// The first part of a [`read`](Self::read): copies, and says how much.
    #[inline]
    pub fn peek<R: Ring>(&self, ring: &R, out: &mut Vec<u8>) -> Result<usize, RingError> {
        self.copy(ring, ring.tail().position(), out)
    }

    /// The last [`peek`](Self::peek). Each write is either in it, or fails as [`RingError::Closed`].
    pub fn close<R: Ring>(&self, ring: &R, out: &mut Vec<u8>) -> Result<usize, RingError> {
        self.copy(ring, ring.tail().raise(CLOSED), out)
    }

    #[inline]
    fn copy<R: Ring>(&self, ring: &R, tail: u64, out: &mut Vec<u8>) -> Result<usize, RingError> {
        let len = tail.wrapping_sub(self.head);
        if len == 0 {
            return Ok(0);
        }
        if len > R::CAPACITY as u64 {
            return Err(RingError::Corrupt);
        }
        let (at, len) = (self.head as usize % R::CAPACITY, len as usize);
        let first = len.min(R::CAPACITY - at);
        ring.load(at, first, out);
        ring.load(0, len - first, out);
        Ok(len)
    }

    /// The second part: counts bytes as read.
    #[inline]
    pub fn skip(&mut self, len: usize) {
        self.head += len as u64;
    }

    /// The last part: lets the writer reuse them, and says whether it must be woken.
    #[inline]
    pub fn release(&self, ring: &impl Ring) -> bool {
        ring.head().publish(self.head) & AWAITED != 0
    }

    /// Whether anything has been written since the last read.
    #[inline]
    pub fn has_bytes(&self, ring: &impl Ring) -> bool {
        ring.tail().position() != self.head
    }

    /// Asks to be woken by the next write. False if it has already happened.
    pub fn await_bytes(&self, ring: &impl Ring) -> bool {
        ring.tail().await_move(self.head)
    }

    /// Spares the writer a wake-up, when the reader will look again anyway.
    pub fn stay_awake(&self, ring: &impl Ring) {
        ring.tail().0.fetch_and(!AWAITED, Ordering::Relaxed);
    }
}
