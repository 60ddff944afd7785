//! The daemon takes back what it handed out ahead, and both sides agree on who got each ticket.

use std::sync::Arc;

use loom::thread;

use crate::atomic::{Sabotage, sabotaged};
use crate::pipe::TinyRing;
use crate::ring::{Reader, Writer};
use crate::ticket::Word;

#[test]
fn each_message_sent_ahead_is_taken_or_taken_back() {
    loom::model(|| {
        let word = Arc::new(Word::default());
        let client = thread::spawn({
            let word = Arc::clone(&word);
            move || [word.take(0, 1).then_some(1), word.take(1, 2).then_some(2)]
        });
        let reached = word.skip_to(4);
        let taken: u64 = client.join().unwrap().into_iter().flatten().sum();
        assert_eq!(taken, reached);
        assert_eq!(word.count(), 4);
    });
}

#[test]
fn an_old_ticket_is_no_good_when_its_word_is_used_again() {
    loom::model(|| {
        let word = Arc::new(Word::default());
        let client = thread::spawn({
            let word = Arc::clone(&word);
            move || word.take(0, 1)
        });
        let reached = word.skip_to(1);
        assert_eq!(word.skip_to(2), 1, "the second offer was never sent, so it was not taken");
        assert_eq!(client.join().unwrap(), reached == 1);
    });
}

/// A put whose ticket was taken has returned, so the daemon must find it once it has revoked.
fn credit(publish_first: bool) {
    let shared = Arc::new((TinyRing::default(), Word::default()));
    let producer = thread::spawn({
        let shared = Arc::clone(&shared);
        move || {
            let ((ring, word), mut writer) = (&*shared, Writer::default());
            let put = |&count: &u8| {
                let take = || word.take(count.into(), 1);
                let taken_early = !publish_first && take();
                writer.write(ring, &[count]).unwrap();
                taken_early || publish_first && take()
            };
            (0..2).take_while(put).count()
        }
    });
    let ((ring, word), mut puts) = (&*shared, Vec::new());
    let granted = word.skip_to(2) as usize;
    Reader::default().read(ring, &mut puts).unwrap();
    assert!(puts.len() >= granted, "a put that returned is missing");
    assert_eq!(producer.join().unwrap(), granted);
}

#[test]
fn a_put_on_credit_is_in_the_ring_when_the_credit_is_revoked() {
    loom::model(|| credit(true));
}

#[test]
#[should_panic = "a put that returned is missing"]
fn taking_the_ticket_first_loses_puts() {
    loom::model(|| credit(false));
}

#[test]
#[should_panic = "a put that returned is missing"]
fn a_relaxed_word_loses_puts() {
    sabotaged(Sabotage::RelaxedWords, || credit(true));
}
