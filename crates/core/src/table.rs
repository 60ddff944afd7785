//! Storage by keys that are never reused, so that a stale key finds nothing.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use brokerd_protocol::limits::MAX_PAGE_ROWS;
use serde::{Deserialize, Serialize};

/// A slot's generation above its index.
pub trait Key: Copy {
    fn from_bits(bits: u64) -> Self;
    fn bits(self) -> u64;

    /// A small number that no two live keys of one table share.
    fn index(self) -> usize {
        self.bits() as u32 as usize
    }
}

#[cfg(test)]
thread_local! {
    /// How often this thread has read an entry of any table. Tests measure work by it.
    pub static LOOKUPS: std::cell::Cell<u64> = const { std::cell::Cell::new(0) };
}

/// A slot that has been used this often is retired, which leaves two bits of a key to its handle.
const GENERATIONS: u32 = 1 << 30;

#[derive(Serialize, Deserialize)]
struct Slot<T> {
    generation: u32,
    value: Option<T>,
}

#[derive(Serialize, Deserialize)]
pub struct Table<K, T> {
    slots: Vec<Slot<T>>,
    vacant: Vec<u32>,
    len: usize,
    key: PhantomData<K>,
}

impl<K, T> Default for Table<K, T> {
    fn default() -> Self {
        Self { slots: Vec::new(), vacant: Vec::new(), len: 0, key: PhantomData }
    }
}

impl<K: Key, T> Table<K, T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn insert(&mut self, value: T) -> K {
        let index = self.vacant.pop().map_or(self.slots.len(), |index| index as usize);
        if index == self.slots.len() {
            self.slots.push(Slot { generation: 0, value: None });
        }
        self.slots[index].value = Some(value);
        self.len += 1;
        self.key_at(index)
    }

    pub fn remove(&mut self, key: K) -> Option<T> {
        let slot = self.slot_mut(key)?;
        let value = slot.value.take()?;
        slot.generation += 1;
        if slot.generation < GENERATIONS {
            self.vacant.push(key.index() as u32);
        }
        self.len -= 1;
        Some(value)
    }

    #[inline]
    pub fn get(&self, key: K) -> Option<&T> {
        #[cfg(test)]
        LOOKUPS.set(LOOKUPS.get() + 1);
        let slot = self.slots.get(key.index())?;
        slot.value.as_ref().filter(|_| u64::from(slot.generation) == key.bits() >> 32)
    }

    #[inline]
    pub fn get_mut(&mut self, key: K) -> Option<&mut T> {
        self.slot_mut(key)?.value.as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &T)> {
        self.iter_from(0)
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().filter_map(|slot| slot.value.as_ref())
    }

    /// The keys of one page of a listing, and where the next page starts.
    pub fn page(&self, from: u64) -> (Vec<K>, Option<u64>) {
        let mut keys = self.iter_from(from.try_into().unwrap_or(usize::MAX)).map(|(key, _)| key);
        (keys.by_ref().take(MAX_PAGE_ROWS).collect(), keys.next().map(|key| key.index() as u64))
    }

    /// For each slot, the key that it has or will have next.
    pub fn numbering(&self) -> Vec<u64> {
        (0..self.slots.len()).map(|index| self.key_at(index).bits()).collect()
    }

    /// An empty table that goes on from another's [`numbering`](Self::numbering). It gets that
    /// one's entries by [`restore`](Self::restore), and then needs [`reopen`](Self::reopen).
    pub fn numbered(keys: &[u64]) -> Self {
        let slot = |key: &u64| Slot { generation: (key >> 32) as u32, value: None };
        Self { slots: keys.iter().map(slot).collect(), ..Self::default() }
    }

    pub fn restore(&mut self, key: K, value: T) {
        self.slot_mut(key).expect("the numbering has the key").value = Some(value);
        self.len += 1;
    }

    /// Lets the slots that have not been restored be used again.
    pub fn reopen(&mut self) {
        let is_vacant = |slot: &Slot<T>| slot.value.is_none() && slot.generation < GENERATIONS;
        let indices = (0..self.slots.len() as u32).rev();
        self.vacant = indices.filter(|&index| is_vacant(&self.slots[index as usize])).collect();
    }

    fn iter_from(&self, index: usize) -> impl Iterator<Item = (K, &T)> {
        (index..self.slots.len())
            .filter_map(|index| Some((self.key_at(index), self.slots[index].value.as_ref()?)))
    }

    #[inline]
    fn slot_mut(&mut self, key: K) -> Option<&mut Slot<T>> {
        let slot = self.slots.get_mut(key.index())?;
        (u64::from(slot.generation) == key.bits() >> 32).then_some(slot)
    }

    fn key_at(&self, index: usize) -> K {
        K::from_bits(u64::from(self.slots[index].generation) << 32 | index as u64)
    }
}

/// For keys that the broker itself keeps alive. Those from clients go through `get`.
impl<K: Key, T> Index<K> for Table<K, T> {
    type Output = T;

    #[inline]
    #[track_caller]
    fn index(&self, key: K) -> &T {
        self.get(key).expect("the broker keeps no stale key")
    }
}

impl<K: Key, T> IndexMut<K> for Table<K, T> {
    #[inline]
    #[track_caller]
    fn index_mut(&mut self, key: K) -> &mut T {
        self.get_mut(key).expect("the broker keeps no stale key")
    }
}
