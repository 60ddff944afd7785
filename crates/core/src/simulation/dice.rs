//! Every choice of a run, drawn from its seed.

use std::time::Duration;

use crate::random::Random;

pub struct Dice(Random);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Random(seed))
    }

    pub fn below(&mut self, end: u64) -> u64 {
        self.0.next() % end
    }

    pub fn one_in(&mut self, odds: u64) -> bool {
        self.below(odds) == 0
    }

    pub fn index(&mut self, len: usize) -> Option<usize> {
        (len > 0).then(|| self.below(len as u64) as usize)
    }

    pub fn pick<T>(&mut self, items: impl IntoIterator<Item = T>) -> Option<T> {
        let mut items: Vec<T> = items.into_iter().collect();
        self.index(items.len()).map(|index| items.swap_remove(index))
    }

    pub fn of<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len() as u64) as usize]
    }

    /// One of `items` once in `odds`, and otherwise nothing.
    pub fn rarely<T: Copy>(&mut self, odds: u64, items: &[T]) -> Option<T> {
        self.one_in(odds).then(|| self.of(items))
    }

    /// From few values, so that deadlines often coincide.
    pub fn duration(&mut self) -> Duration {
        let millis = self.of(&[0, 1, 10, 10, 20, 50, 100, 500, 4000]);
        self.rarely(50, &[Duration::MAX]).unwrap_or(Duration::from_millis(millis))
    }

    pub fn rare_duration(&mut self, odds: u64) -> Option<Duration> {
        self.one_in(odds).then(|| self.duration())
    }

    pub fn timeout(&mut self) -> Option<Duration> {
        self.rarely(4, &[Duration::ZERO]).or_else(|| self.rare_duration(2))
    }

    /// A number at some edge.
    pub fn extreme(&mut self) -> u64 {
        self.of(&[0, 1, 2, 65_537, u32::MAX.into(), 1 << 44, 1 << 63, u64::MAX - 1, u64::MAX])
    }
}
