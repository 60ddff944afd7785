//! Loom's atomics under the names that the code under test imports, and ways to weaken them.

use std::cell::Cell;

pub use loom::sync::atomic::Ordering;

#[derive(Clone, Copy, PartialEq)]
pub enum Sabotage {
    /// Splits the exchange that publishes a position into a load and a store.
    SplitPublish,
    /// Splits the setting of a flag likewise.
    SplitFlag,
    /// Makes every load and store of a position relaxed.
    RelaxedPositions,
    /// Makes every change of a word relaxed.
    RelaxedWords,
}

thread_local! {
    // Loom runs all threads of a model on the thread of its test.
    static SABOTAGE: Cell<Option<Sabotage>> = const { Cell::new(None) };
}

pub fn sabotaged(sabotage: Sabotage, model: fn()) {
    SABOTAGE.set(Some(sabotage));
    loom::model(model);
}

fn unless(sabotage: Sabotage, order: Ordering) -> Ordering {
    if SABOTAGE.get() == Some(sabotage) { Ordering::Relaxed } else { order }
}

#[derive(Default)]
pub struct AtomicU64(loom::sync::atomic::AtomicU64);

impl AtomicU64 {
    pub fn load(&self, order: Ordering) -> u64 {
        self.0.load(unless(Sabotage::RelaxedPositions, order))
    }

    pub fn store(&self, value: u64, order: Ordering) {
        self.0.store(value, unless(Sabotage::RelaxedPositions, order));
    }

    fn load_then_store(&self, change: impl FnOnce(u64) -> u64) -> u64 {
        let before = self.0.load(Ordering::Acquire);
        self.0.store(change(before), Ordering::Release);
        before
    }

    pub fn swap(&self, value: u64, order: Ordering) -> u64 {
        match SABOTAGE.get() {
            Some(Sabotage::SplitPublish) => self.load_then_store(|_| value),
            _ => self.0.swap(value, unless(Sabotage::RelaxedPositions, order)),
        }
    }

    pub fn fetch_or(&self, bits: u64, order: Ordering) -> u64 {
        match SABOTAGE.get() {
            Some(Sabotage::SplitFlag) => self.load_then_store(|word| word | bits),
            _ => self.0.fetch_or(bits, unless(Sabotage::RelaxedWords, order)),
        }
    }

    pub fn fetch_and(&self, bits: u64, order: Ordering) -> u64 {
        self.0.fetch_and(bits, order)
    }

    pub fn compare_exchange(
        &self,
        from: u64,
        to: u64,
        set: Ordering,
        fetch: Ordering,
    ) -> Result<u64, u64> {
        self.0.compare_exchange(from, to, unless(Sabotage::RelaxedWords, set), fetch)
    }

    pub fn fetch_update(
        &self,
        set: Ordering,
        fetch: Ordering,
        next: impl FnMut(u64) -> Option<u64>,
    ) -> Result<u64, u64> {
        let weaken = |order| unless(Sabotage::RelaxedWords, order);
        self.0.fetch_update(weaken(set), weaken(fetch), next)
    }
}

/// The models' payloads have one byte.
pub fn store_bytes(words: &[AtomicU64], _at: usize, bytes: &[u8]) {
    words[0].store(bytes[0].into(), Ordering::Relaxed);
}

pub fn load_bytes(words: &[AtomicU64], _at: usize, len: usize, out: &mut Vec<u8>) {
    out.extend(vec![words[0].load(Ordering::Relaxed) as u8; len]);
}
