//! Safe code cannot make the bytes under a view change, except through that view.

use std::fs;
use std::pin::pin;

use brokerd_client::{Array, SendError};
use rustix::process::Signal;

use crate::kit::*;

on_both_transports!(
    a_loan_that_may_have_arrived_is_apart_from_its_consumer,
    a_loan_that_was_refused_can_be_changed_and_sent_again,
    text_is_not_borrowed_from_the_arena,
);

fn a_loan_that_may_have_arrived_is_apart_from_its_consumer(daemon: &Daemon) {
    let (producer, consumer) = (daemon.client(), daemon.queue());
    let mut loan = producer.queue("q").unwrap().loan(LARGE).unwrap();
    loan.fill(7);

    // The put is sent, and its answer is never read.
    daemon.process.signal(Signal::STOP);
    let stat = format!("/proc/{}/stat", daemon.process.0.id());
    wait_until("the daemon has stopped", || fs::read_to_string(&stat).unwrap().contains(") T "));
    let mut sending = pin!(loan.send_async(None));
    assert!(producer.block_on_timeout(sending.as_mut(), BRIEF).is_none());
    producer.close();
    let failure: SendError = producer.block_on_timeout(sending, DEADLINE).unwrap().unwrap_err();
    assert_eq!(failure.error().kind(), Disconnected);
    daemon.process.signal(Signal::CONT);

    let (mut loan, mut message) = (failure.into_loan(), consumer.get_timeout(DEADLINE).unwrap());
    assert!(message.is_shared(), "the consumer could write to the producer's loan");
    assert_eq!(*loan, [7; LARGE]);
    loan.fill(8);
    assert_eq!(*message, [7; LARGE]);
    message.make_mut().fill(9);
    assert_eq!(*loan, [8; LARGE]);
}

fn a_loan_that_was_refused_can_be_changed_and_sent_again(daemon: &Daemon) {
    let small = daemon.queue_with(Settings::new().max_bytes(LARGE as u64 / 2));
    let mut loan = small.loan(LARGE).unwrap();
    loan.fill(7);
    let failure = loan.try_send().unwrap_err();
    assert_eq!(failure.error().kind(), TooLarge);

    let mut loan = failure.into_loan();
    loan[0] = 8;
    loan.truncate(3);
    loan.send().unwrap();
    assert_eq!(*small.get().unwrap(), [8, 7, 7]);
}

fn text_is_not_borrowed_from_the_arena(daemon: &Daemon) {
    let queue = daemon.queue();
    queue.put_value(&"é".repeat(LARGE)).unwrap();
    queue.put(Array::new(&[LARGE], &[0u8; LARGE]).unwrap()).unwrap();

    let message = queue.get().unwrap();
    let text: &str = message.value().unwrap();
    assert!(message.is_in_arena() && !message.as_ptr_range().contains(&text.as_ptr()));
    assert_eq!(text, "é".repeat(LARGE));

    let message = queue.get().unwrap();
    let dtype = message.array().unwrap().dtype();
    assert!(message.is_in_arena() && !message.as_ptr_range().contains(&dtype.as_ptr()));
    assert_eq!(dtype, "|u1");
}
