//! The ring as a pipe: bytes arrive once and in order, and no cell is read while it is written.

use std::sync::Arc;

use loom::cell::Cell;
use loom::thread;

use crate::atomic::{Sabotage, sabotaged};
use crate::ring::{Cursor, Reader, Ring, Writer};

/// So small that three bytes fill it and wrap around. Loom reports any race on a cell.
#[derive(Default)]
pub struct TinyRing {
    tail: Cursor,
    head: Cursor,
    bytes: [Cell<u8>; 2],
}

// SAFETY: the models exist to check this, and loom stops one at the first race.
#[allow(unsafe_code)]
unsafe impl Sync for TinyRing {}

impl Ring for TinyRing {
    const CAPACITY: usize = 2;

    fn tail(&self) -> &Cursor {
        &self.tail
    }

    fn head(&self) -> &Cursor {
        &self.head
    }

    fn store(&self, at: usize, bytes: &[u8]) {
        self.bytes[at..at + bytes.len()].iter().zip(bytes).for_each(|(cell, byte)| cell.set(*byte));
    }

    fn load(&self, at: usize, len: usize, out: &mut Vec<u8>) {
        out.extend(self.bytes[at..at + len].iter().map(Cell::get));
    }
}

fn stream() {
    let ring = Arc::new(TinyRing::default());
    let writing = thread::spawn({
        let ring = Arc::clone(&ring);
        move || {
            let (mut writer, bytes) = (Writer::default(), [1, 2, 3, 4]);
            let mut sent = writer.write(&*ring, &bytes[..1]).unwrap().len;
            for _ in 0..2 {
                sent += writer.write(&*ring, &bytes[sent..]).unwrap().len;
            }
            bytes[..sent].to_vec()
        }
    });
    let (mut reader, mut received) = (Reader::default(), Vec::new());
    for _ in 0..2 {
        reader.read(&*ring, &mut received).unwrap();
    }
    let sent = writing.join().unwrap();
    reader.read(&*ring, &mut received).unwrap();
    assert_eq!(received, sent);
}

#[test]
fn bytes_arrive_once_and_in_order() {
    loom::model(stream);
}

#[test]
#[should_panic = "Causality violation"]
fn relaxed_positions_race_on_the_bytes() {
    sabotaged(Sabotage::RelaxedPositions, stream);
}

/// A write that succeeds is read, and one that fails is not, so its writer can send it another way.
fn close_as_the_writer_writes() {
    let ring = Arc::new(TinyRing::default());
    let writing = thread::spawn({
        let ring = Arc::clone(&ring);
        move || {
            let mut writer = Writer::default();
            let sent = [1, 2].into_iter().take_while(|&byte| writer.write(&*ring, &[byte]).is_ok());
            sent.collect::<Vec<u8>>()
        }
    });
    let mut received = Vec::new();
    Reader::default().close(&*ring, &mut received).unwrap();
    assert_eq!(received, writing.join().unwrap(), "the two sides disagree");
}

#[test]
fn both_sides_agree_on_where_a_closed_ring_ends() {
    loom::model(close_as_the_writer_writes);
}

#[test]
#[should_panic = "the two sides disagree"]
fn the_writer_needs_one_atomic_step_to_find_the_ring_closed() {
    sabotaged(Sabotage::SplitPublish, close_as_the_writer_writes);
}
