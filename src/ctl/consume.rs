//! Waiting for claims, as `get`, `subscribe` and `work` all do.

use std::time::Duration;

use brokerd_client::{Claim, ErrorKind, Queue};

use super::failure::Result;
use super::interrupt::Interrupt;
use super::report;

/// What a wait has brought.
pub enum Next {
    Claims(Vec<Claim>),
    TimedOut,
    EpochEnd,
    /// The queue is shut down and drained.
    End,
    Interrupted,
}

/// Claims what is there, up to `count`, once there is anything.
pub fn next(
    queue: &Queue,
    count: usize,
    timeout: Option<Duration>,
    interrupt: &Interrupt,
) -> Result<Next> {
    loop {
        let marks = queue.marks_passed();
        let error =
            match interrupt.block_on(&queue.client(), queue.claim_many_async(count, timeout)) {
                None => return Ok(Next::Interrupted),
                Some(Ok(claims)) => return Ok(Next::Claims(claims)),
                Some(Err(error)) => error,
            };
        match error.kind() {
            ErrorKind::Empty => return Ok(Next::TimedOut),
            ErrorKind::EpochEnd => return Ok(Next::EpochEnd),
            ErrorKind::ShutDown => return Ok(Next::End),
            // Other producers may go on. The loss comes again as an error, at the queue's end.
            ErrorKind::ProducerLost if queue.marks_passed() > marks => {
                report::note(format_args!("warning: {error}"));
            }
            _ => return Err(error.into()),
        }
    }
}
