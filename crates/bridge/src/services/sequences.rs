//! Keeps apart the sequences of machines that have chosen the same id.

use std::cell::RefCell;
use std::collections::HashSet;

/// The ids that all other machines' open sequences have on this one.
#[derive(Default)]
pub struct SequenceIds(RefCell<HashSet<String>>);

/// A sequence's id on this machine, which no other has until this is dropped.
pub struct LocalId<'a> {
    all: &'a SequenceIds,
    pub text: String,
}

impl SequenceIds {
    /// The caller's own id if it is free, and otherwise that with a suffix.
    pub fn take(&self, wanted: &str) -> LocalId<'_> {
        let (mut taken, mut text, mut number) = (self.0.borrow_mut(), wanted.to_owned(), 1);
        while !taken.insert(text.clone()) {
            number += 1;
            text = format!("{wanted}~{number}");
        }
        LocalId { all: self, text }
    }
}

impl Drop for LocalId<'_> {
    fn drop(&mut self) {
        self.all.0.borrow_mut().remove(&self.text);
    }
}
