//! No wake-up is lost: a side that goes to sleep as its peer moves is woken by that move.

use std::sync::Arc;

use loom::thread;

use crate::atomic::{Sabotage, sabotaged};
use crate::pipe::TinyRing;
use crate::ring::{Reader, Writer};

fn reader_sleeps_as_the_writer_writes() {
    let ring = Arc::new(TinyRing::default());
    let writing = thread::spawn({
        let ring = Arc::clone(&ring);
        move || Writer::default().write(&*ring, &[1]).unwrap().wake_peer
    });
    let sleeps = Reader::default().await_bytes(&*ring);
    let woken = writing.join().unwrap();
    assert!(woken || !sleeps, "a lost wake-up");
}

fn writer_sleeps_as_the_reader_makes_room() {
    let (ring, mut writer) = (Arc::new(TinyRing::default()), Writer::default());
    assert_eq!(writer.write(&*ring, &[1, 2, 3]).unwrap().len, 2);
    let reading = thread::spawn({
        let ring = Arc::clone(&ring);
        move || Reader::default().read(&*ring, &mut Vec::new()).unwrap().wake_peer
    });
    let sleeps = writer.await_room(&*ring);
    let woken = reading.join().unwrap();
    assert!(woken || !sleeps, "a lost wake-up");
}

#[test]
fn a_write_wakes_the_reader() {
    loom::model(reader_sleeps_as_the_writer_writes);
}

#[test]
fn a_read_wakes_the_writer() {
    loom::model(writer_sleeps_as_the_reader_makes_room);
}

/// Both sides sleep whenever they are stuck. Loom reports it if both sleep for good.
#[test]
fn a_stream_through_a_full_ring_ends() {
    use loom::sync::mpsc::channel;

    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let ring = Arc::new(TinyRing::default());
        let ((wake_reader, reader_socket), (wake_writer, writer_socket)) = (channel(), channel());
        let writing = thread::spawn({
            let ring = Arc::clone(&ring);
            move || {
                let (mut writer, mut rest) = (Writer::default(), &[1, 2, 3][..]);
                while !rest.is_empty() {
                    let moved = writer.write(&*ring, rest).unwrap();
                    rest = &rest[moved.len..];
                    if moved.wake_peer {
                        wake_reader.send(()).unwrap();
                    }
                    if !rest.is_empty() && writer.await_room(&*ring) {
                        writer_socket.recv().unwrap();
                    }
                }
                writer_socket
            }
        });
        let (mut reader, mut received) = (Reader::default(), Vec::new());
        while received.len() < 3 {
            if reader.await_bytes(&*ring) {
                reader_socket.recv().unwrap();
            }
            if reader.read(&*ring, &mut received).unwrap().wake_peer {
                wake_writer.send(()).unwrap();
            }
        }
        let _writer_socket = writing.join().unwrap();
        assert_eq!(received, [1, 2, 3]);
    });
}

#[test]
#[should_panic = "a lost wake-up"]
fn the_writer_needs_one_atomic_step_to_wake_the_reader() {
    sabotaged(Sabotage::SplitPublish, reader_sleeps_as_the_writer_writes);
}

#[test]
#[should_panic = "a lost wake-up"]
fn the_reader_needs_one_atomic_step_to_sleep() {
    sabotaged(Sabotage::SplitFlag, reader_sleeps_as_the_writer_writes);
}

#[test]
#[should_panic = "a lost wake-up"]
fn the_reader_needs_one_atomic_step_to_wake_the_writer() {
    sabotaged(Sabotage::SplitPublish, writer_sleeps_as_the_reader_makes_room);
}

#[test]
#[should_panic = "a lost wake-up"]
fn the_writer_needs_one_atomic_step_to_sleep() {
    sabotaged(Sabotage::SplitFlag, writer_sleeps_as_the_reader_makes_room);
}
