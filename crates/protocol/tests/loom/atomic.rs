//! Loom's atomics and a futex under the names that the code under test imports, ways to weaken
//! them, and a way to die between any two of them.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

pub use loom::sync::atomic::Ordering;
use loom::thread::{self, Thread, ThreadId};
use rustix::io::Errno;

#[derive(Clone, Copy, PartialEq)]
pub enum Sabotage {
    /// Splits the exchange that publishes a position into a load and a store.
    SplitPublish,
    /// Splits the setting or clearing of a flag likewise.
    SplitFlag,
    /// Splits every compare-and-swap likewise.
    SplitSwap,
    /// Makes every load and store of a position relaxed.
    RelaxedPositions,
    /// Makes every change of a word relaxed.
    RelaxedWords,
    /// Leaves out the fences.
    NoFences,
    /// Lets a sequentially consistent load move before the change that it follows.
    EarlyLoads,
    /// Whoever has slept on a futex wakes nobody there.
    NoPassingOn,
    /// A futex wakes one sleeper, however many it is asked to.
    SingleWakeUps,
}

/// Which values a load can return.
#[derive(Clone, Copy, PartialEq)]
pub enum Memory {
    /// As loom has it: a sequentially consistent access is hardly more than an acquire or a release.
    Weak,
    /// A sequentially consistent load follows a fence, as compilers for POWER have it. That fence
    /// orders more than the load does, so this is only for the models that need a total order.
    Fenced,
    /// Only the latest. This is for long models, whose orderings shorter ones have checked.
    Sequential,
}

thread_local! {
    // Loom runs all threads of a model on the thread of its test.
    static SABOTAGE: Cell<Option<Sabotage>> = const { Cell::new(None) };
    static MEMORY: Cell<Memory> = const { Cell::new(Memory::Weak) };
    /// The thread that is to die, and how many more writes it makes.
    static DOOMED: Cell<Option<(ThreadId, usize)>> = const { Cell::new(None) };
}

/// Holds for the rest of the test.
pub fn sabotage(sabotage: Sabotage) {
    SABOTAGE.set(Some(sabotage));
}

pub fn sabotaged(how: Sabotage, model: fn()) {
    sabotage(how);
    loom::model(model);
}

/// Holds for the rest of the test.
pub fn use_memory(memory: Memory) {
    MEMORY.set(memory);
}

fn is(sabotage: Sabotage) -> bool {
    SABOTAGE.get() == Some(sabotage)
}

fn is_sequential() -> bool {
    MEMORY.get() == Memory::Sequential
}

fn on_this_memory(order: Ordering) -> Ordering {
    if is_sequential() { Ordering::SeqCst } else { order }
}

fn unless(sabotage: Sabotage, order: Ordering) -> Ordering {
    if is(sabotage) { Ordering::Relaxed } else { on_this_memory(order) }
}

struct Death;

/// Runs `step`, but ends it before any further write once it has made `writes`. Says whether it did.
pub fn dies_after(writes: usize, step: impl FnOnce()) -> bool {
    DOOMED.set(Some((thread::current().id(), writes)));
    let outcome = catch_unwind(AssertUnwindSafe(step));
    DOOMED.set(None);
    match outcome {
        Err(panic) if !panic.is::<Death>() => resume_unwind(panic),
        outcome => outcome.is_err(),
    }
}

fn before_write() {
    match DOOMED.get().filter(|&(doomed, _)| doomed == thread::current().id()) {
        Some((_, 0)) => resume_unwind(Box::new(Death)),
        Some((doomed, writes)) => DOOMED.set(Some((doomed, writes - 1))),
        None => {}
    }
}

fn before_load(order: Ordering) -> Ordering {
    if order == Ordering::SeqCst && is(Sabotage::EarlyLoads) {
        return Ordering::Acquire;
    }
    if order == Ordering::SeqCst && MEMORY.get() == Memory::Fenced {
        loom::sync::atomic::fence(order);
    }
    on_this_memory(order)
}

pub fn fence(order: Ordering) {
    if !is(Sabotage::NoFences) && !is_sequential() {
        loom::sync::atomic::fence(order);
    }
}

pub struct AtomicU64(loom::sync::atomic::AtomicU64);

impl Default for AtomicU64 {
    fn default() -> Self {
        let word = loom::sync::atomic::AtomicU64::default();
        // To loom the first value is not sequentially consistent, so a load could still return it.
        if is_sequential() {
            word.store(0, Ordering::SeqCst);
        }
        Self(word)
    }
}

impl AtomicU64 {
    pub fn load(&self, order: Ordering) -> u64 {
        self.0.load(unless(Sabotage::RelaxedPositions, before_load(order)))
    }

    pub fn store(&self, value: u64, order: Ordering) {
        before_write();
        match is_sequential() {
            true => _ = self.0.swap(value, Ordering::SeqCst),
            false => self.0.store(value, unless(Sabotage::RelaxedPositions, order)),
        }
    }

    /// Makes a change in two steps, between which another thread's is lost.
    fn load_then_store(&self, change: impl FnOnce(u64) -> Option<u64>) -> Result<u64, u64> {
        let before = self.0.fetch_add(0, Ordering::Acquire);
        self.0.swap(change(before).ok_or(before)?, Ordering::Release);
        Ok(before)
    }

    pub fn swap(&self, value: u64, order: Ordering) -> u64 {
        before_write();
        if is(Sabotage::SplitPublish) {
            return self.load_then_store(|_| Some(value)).unwrap();
        }
        self.0.swap(value, unless(Sabotage::RelaxedPositions, order))
    }

    pub fn fetch_or(&self, bits: u64, order: Ordering) -> u64 {
        before_write();
        if is(Sabotage::SplitFlag) {
            return self.load_then_store(|word| Some(word | bits)).unwrap();
        }
        self.0.fetch_or(bits, unless(Sabotage::RelaxedWords, order))
    }

    pub fn fetch_and(&self, bits: u64, order: Ordering) -> u64 {
        before_write();
        if is(Sabotage::SplitFlag) {
            return self.load_then_store(|word| Some(word & bits)).unwrap();
        }
        self.0.fetch_and(bits, on_this_memory(order))
    }

    pub fn compare_exchange(
        &self,
        from: u64,
        to: u64,
        set: Ordering,
        fetch: Ordering,
    ) -> Result<u64, u64> {
        before_write();
        if is(Sabotage::SplitSwap) {
            return self.load_then_store(|word| (word == from).then_some(to));
        }
        self.0.compare_exchange(from, to, unless(Sabotage::RelaxedWords, set), fetch)
    }

    pub fn fetch_update(
        &self,
        set: Ordering,
        fetch: Ordering,
        next: impl FnMut(u64) -> Option<u64>,
    ) -> Result<u64, u64> {
        before_write();
        let weaken = |order| unless(Sabotage::RelaxedWords, order);
        self.0.fetch_update(weaken(set), weaken(fetch), next)
    }
}

/// A word, and what the kernel knows of it as a futex.
pub struct AtomicU32 {
    word: loom::sync::atomic::AtomicU32,
    /// Its latest value, hidden from loom.
    shadow: Cell<u32>,
    asleep: RefCell<Vec<Thread>>,
    have_slept: RefCell<Vec<ThreadId>>,
}

impl Default for AtomicU32 {
    fn default() -> Self {
        let (word, shadow, asleep, have_slept) = Default::default();
        let this = Self { word, shadow, asleep, have_slept };
        this.word.store(0, Ordering::SeqCst);
        this
    }
}

impl AtomicU32 {
    /// Relaxed loads feed only statistics and spinning, so stale ones are not worth exploring.
    pub fn load(&self, order: Ordering) -> u32 {
        match order {
            Ordering::Relaxed => self.shadow.get(),
            _ => self.word.load(before_load(order)),
        }
    }

    /// Loom would leave a store unordered with an exchange that it races with, as no processor does.
    pub fn store(&self, value: u32, order: Ordering) {
        self.swap(value, order);
    }

    pub fn swap(&self, value: u32, order: Ordering) -> u32 {
        before_write();
        let before = self.word.swap(value, on_this_memory(order));
        self.shadow.set(value);
        before
    }

    pub fn fetch_add(&self, value: u32, order: Ordering) -> u32 {
        before_write();
        let before = self.word.fetch_add(value, order);
        self.shadow.set(before + value);
        before
    }

    pub fn fetch_update(
        &self,
        set: Ordering,
        fetch: Ordering,
        mut next: impl FnMut(u32) -> Option<u32>,
    ) -> Result<u32, u32> {
        before_write();
        let mut word = self.shadow.get();
        loop {
            let value = next(word).ok_or(word)?;
            match self.word.compare_exchange(word, value, set, fetch) {
                Err(other) => word = other,
                done => return done.inspect(|_| self.shadow.set(value)),
            }
        }
    }

    /// Loom may switch threads before this, but not between this and the next access.
    fn latest(&self) -> u32 {
        let never = u32::MAX;
        self.word.compare_exchange(never, never, Ordering::Relaxed, Ordering::Relaxed).unwrap_err()
    }
}

/// There is no time limit and no spurious wake-up, so a lost wake-up is a deadlock.
pub fn futex_wait(word: &AtomicU32, expected: u32, _limit: Duration) -> rustix::io::Result<()> {
    if word.latest() != expected {
        return Err(Errno::AGAIN);
    }
    word.asleep.borrow_mut().push(thread::current());
    word.have_slept.borrow_mut().push(thread::current().id());
    thread::park();
    Ok(())
}

pub fn futex_wake(word: &AtomicU32, sleepers: u32) {
    before_write();
    word.latest();
    if is(Sabotage::NoPassingOn) && word.have_slept.borrow().contains(&thread::current().id()) {
        return;
    }
    let mut asleep = word.asleep.borrow_mut();
    let woken = asleep.len().min(if is(Sabotage::SingleWakeUps) { 1 } else { sleepers as usize });
    asleep.drain(..woken).for_each(|thread| thread.unpark());
}

pub fn back_off() {}

pub fn processor() -> u32 {
    0
}

/// The models' payloads and deliveries fit one word.
pub fn store_bytes(words: &[AtomicU64], _at: usize, bytes: &[u8]) {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    words[0].store(u64::from_le_bytes(word), Ordering::Relaxed);
}

pub fn load_bytes(words: &[AtomicU64], _at: usize, len: usize, out: &mut Vec<u8>) {
    if len > 0 {
        out.extend(&words[0].load(Ordering::Relaxed).to_le_bytes()[..len]);
    }
}
