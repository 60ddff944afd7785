//! Handles: numbers that C holds as pointers, and the tables of what they name.
//!
//! A handle is a slot's generation, its index and its kind. Slots are never deallocated, so any
//! number can be checked. Nothing here takes a lock, which a fork could leave held.

use std::alloc::{self, Layout};
use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};
use std::thread::LocalKey;

use brokerd_client::{Error, Result};
use brokerd_protocol::error;

use crate::arguments::{null, result};
use crate::status::{brokerd_status, guard};

const KIND_BITS: u32 = 4;
const KIND_MASK: usize = (1 << KIND_BITS) - 1;

/// The upper half of a handle, and of the head of a free list, counts changes.
const GENERATION: usize = 1 << 32;

/// Indices begin here, so that chunk `n` has those from `2^n` up to `2^(n + 1)`, and 0 is none.
const FIRST_INDEX: u32 = 16;
const INDEX_BITS: u32 = 32 - KIND_BITS;

/// By their numbers. An address from `malloc` has the number 0.
const KINDS: [&str; 13] = [
    "",
    "client",
    "queue",
    "topic",
    "loan",
    "message",
    "claim",
    "draft",
    "object",
    "stream",
    "handler",
    "responder",
    "poller",
];

/// What a handle can name. [`kind!`] implements it.
pub(crate) trait Kind: Sized + Send + 'static {
    const NUMBER: usize;
    fn table() -> &'static Table<Self>;
    fn spare() -> &'static LocalKey<Spare<Self>>;
}

/// Gives a type the table of one of the [`KINDS`].
macro_rules! kind {
    ($type:ty, $name:literal) => {
        impl $crate::handle::Kind for $type {
            const NUMBER: usize = $crate::handle::number_of($name);

            #[inline(always)]
            fn table() -> &'static $crate::handle::Table<Self> {
                static TABLE: $crate::handle::Table<$type> = $crate::handle::Table::new();
                &TABLE
            }

            #[inline(always)]
            fn spare() -> &'static std::thread::LocalKey<$crate::handle::Spare<Self>> {
                thread_local! {
                    static SPARE: $crate::handle::Spare<$type> =
                        const { $crate::handle::Spare::new() };
                }
                &SPARE
            }
        }
    };
}
pub(crate) use kind;

pub(crate) const fn number_of(name: &str) -> usize {
    const fn are_equal(left: &[u8], right: &[u8]) -> bool {
        match (left, right) {
            ([a, left @ ..], [b, right @ ..]) => *a == *b && are_equal(left, right),
            _ => left.len() == right.len(),
        }
    }
    let mut number = 1;
    while !are_equal(KINDS[number].as_bytes(), name.as_bytes()) {
        number += 1;
    }
    number
}

/// All zeros are a free slot.
struct Slot<T> {
    /// The handle of `value`. While there is none, the last handle without its kind.
    handle: AtomicUsize,
    next_free: AtomicU32,
    value: UnsafeCell<MaybeUninit<T>>,
}

pub(crate) struct Table<T> {
    chunks: [AtomicPtr<Slot<T>>; INDEX_BITS as usize],
    unused: AtomicUsize,
    /// The index of the first free slot, under a count that tells a list that has changed back.
    free: AtomicUsize,
}

/// A free slot that a thread keeps, so that a stream of messages needs no atomic exchange here.
pub(crate) struct Spare<T: Kind>(Cell<u32>, PhantomData<T>);

impl<T: Kind> Spare<T> {
    pub const fn new() -> Self {
        Self(Cell::new(0), PhantomData)
    }
}

impl<T: Kind> Drop for Spare<T> {
    fn drop(&mut self) {
        T::table().push_free(self.0.get());
    }
}

impl<T> Table<T> {
    pub const fn new() -> Self {
        Self {
            chunks: [const { AtomicPtr::new(ptr::null_mut()) }; INDEX_BITS as usize],
            unused: AtomicUsize::new(FIRST_INDEX as usize),
            free: AtomicUsize::new(0),
        }
    }

    #[inline(always)]
    fn slot(&self, index: u32) -> Option<&Slot<T>> {
        let number = index.checked_ilog2()?;
        let chunk = self.chunks.get(number as usize)?.load(Acquire);
        // SAFETY: a chunk has `2^number` slots, and is never deallocated.
        (!chunk.is_null()).then(|| unsafe { &*chunk.add((index - (1 << number)) as usize) })
    }

    #[inline(never)]
    fn push_free(&self, index: u32) {
        let Some(slot) = self.slot(index) else { return };
        let _ = self.free.fetch_update(Release, Relaxed, |head| {
            slot.next_free.store(head as u32, Relaxed);
            Some(next_generation(head) | index as usize)
        });
    }

    #[inline(never)]
    fn pop_free(&self) -> u32 {
        let popped = self.free.fetch_update(Acquire, Acquire, |head| {
            Some(next_generation(head) | self.slot(head as u32)?.next_free.load(Relaxed) as usize)
        });
        popped.map_or_else(|_| self.grow(), |head| head as u32)
    }

    fn grow(&self) -> u32 {
        let index = self.unused.fetch_add(1, Relaxed);
        let chunk = self.chunks.get(index.ilog2() as usize).expect("too many handles are open");
        if chunk.load(Acquire).is_null() {
            let layout = Layout::array::<Slot<T>>(1 << index.ilog2()).expect("the chunk fits");
            // SAFETY: a slot is not empty.
            let new = unsafe { alloc::alloc_zeroed(layout) };
            assert!(!new.is_null(), "there is no memory for more handles");
            if chunk.compare_exchange(ptr::null_mut(), new.cast(), AcqRel, Acquire).is_err() {
                // SAFETY: another thread was quicker, so nobody has seen this one.
                unsafe { alloc::dealloc(new, layout) };
            }
        }
        index as u32
    }
}

#[inline(always)]
fn next_generation(word: usize) -> usize {
    (word & !(GENERATION - 1)).wrapping_add(GENERATION)
}

#[inline(always)]
fn index_of(handle: usize) -> u32 {
    handle as u32 >> KIND_BITS
}

/// Whether the handle is of this kind, be it stale or not.
#[inline(always)]
pub(crate) fn is<T: Kind>(handle: *const T) -> bool {
    handle.addr() & KIND_MASK == T::NUMBER
}

#[inline(always)]
fn find<T: Kind>(handle: *const T) -> Result<&'static Slot<T>> {
    match T::table().slot(index_of(handle.addr())) {
        Some(slot) if is(handle) && slot.handle.load(Acquire) == handle.addr() => Ok(slot),
        slot => Err(refuse(handle.addr(), T::NUMBER, slot.is_some())),
    }
}

#[cold]
fn refuse(handle: usize, kind: usize, has_slot: bool) -> Error {
    let wanted = KINDS[kind];
    match KINDS.get(handle & KIND_MASK) {
        _ if handle == 0 => null(wanted),
        Some(&found) if found == wanted && has_slot => {
            error!(Stale, "the {wanted} {handle:#x} has been freed or ended; do not use it again")
        }
        Some(&found) if found != wanted && !found.is_empty() => {
            error!(Invalid, "{handle:#x} is a brokerd_{found}; pass a brokerd_{wanted}")
        }
        _ => error!(Invalid, "{handle:#x} is no handle; pass a brokerd_{wanted}"),
    }
}

#[inline(always)]
pub(crate) fn insert<T: Kind>(value: T) -> *mut T {
    let index = match T::spare().try_with(|spare| spare.0.take()) {
        Ok(0) | Err(_) => T::table().pop_free(),
        Ok(index) => index,
    };
    let slot = T::table().slot(index).expect("a free slot exists");
    let generation = next_generation(slot.handle.load(Relaxed));
    let handle = generation | (index as usize) << KIND_BITS | T::NUMBER;
    // SAFETY: the slot is free, and this thread alone has its index.
    unsafe { (*slot.value.get()).write(value) };
    slot.handle.store(handle, Release);
    ptr::without_provenance_mut(handle)
}

/// The value, for the length of the exported call that was given `handle`.
#[inline(always)]
pub(crate) fn get<'a, T: Kind + Sync>(handle: *const T) -> Result<&'a T> {
    // SAFETY: `find` saw a value. By the contract, nobody changes or frees it during the call.
    find(handle).map(|slot| unsafe { (*slot.value.get()).assume_init_ref() })
}

/// As [`get`], for a handle that C passes without `const`.
#[inline(always)]
pub(crate) fn get_mut<'a, T: Kind>(handle: *mut T) -> Result<&'a mut T> {
    // SAFETY: `find` saw a value. By the contract, no other call is using it.
    find(handle).map(|slot| unsafe { (*slot.value.get()).assume_init_mut() })
}

/// Ends the handle.
#[inline(always)]
pub(crate) fn take<T: Kind>(handle: *mut T) -> Result<T> {
    let (slot, index) = (find(handle)?, index_of(handle.addr()));
    slot.handle.store(handle.addr() & !KIND_MASK, Relaxed);
    // SAFETY: `find` saw a value, and now no longer will. By the contract, no other call is using it.
    let value = unsafe { (*slot.value.get()).assume_init_read() };
    match T::spare().try_with(|spare| spare.0.replace(index)).unwrap_or(index) {
        0 => {}
        surplus => T::table().push_free(surplus),
    }
    Ok(value)
}

/// The whole of a call that gives C one new handle.
#[inline(always)]
pub(crate) fn give<T: Kind>(
    place: Option<&mut *mut T>,
    make: impl FnOnce() -> Result<T>,
) -> brokerd_status {
    guard(|| {
        let place = result(place, KINDS[T::NUMBER], ptr::null_mut())?;
        *place = insert(make()?);
        Ok(())
    })
}

/// The whole of a call that frees a handle.
#[inline(always)]
pub(crate) fn free<T: Kind>(handle: *mut T) -> brokerd_status {
    guard(|| if handle.is_null() { Ok(()) } else { take(handle).map(drop) })
}

#[cfg(test)]
mod tests {
    use std::thread;

    use brokerd_client::ErrorKind;

    use super::*;

    struct Number(usize);
    kind!(Number, "object");

    #[test]
    fn threads_never_share_a_slot_and_return_theirs_when_they_end() {
        let churn = |thread: usize| {
            for round in 0..200 {
                let values = (0..50).map(|place| thread << 32 | round << 16 | place);
                let handles: Vec<_> = values.map(|it| (insert(Number(it)), it)).collect();
                for (handle, value) in handles {
                    assert_eq!(take(handle).unwrap().0, value);
                    assert_eq!(get(handle).err().unwrap().kind(), ErrorKind::Stale);
                }
            }
        };
        let threads: Vec<_> = (0..4).map(|it| thread::spawn(move || churn(it))).collect();
        threads.into_iter().for_each(|thread| thread.join().unwrap());

        let used = Number::table().unused.load(Relaxed);
        assert!(used <= FIRST_INDEX as usize + 4 * 51);
        (FIRST_INDEX as usize..used).for_each(|value| _ = insert(Number(value)));
        assert_eq!(Number::table().unused.load(Relaxed), used);
    }
}
