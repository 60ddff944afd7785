//! Waiting for claims, as `get`, `subscribe` and `work` all do.

use std::pin::pin;
use std::time::Duration;

use brokerd_client::{Claim, Client, Error, ErrorKind, Queue};

use super::failure::Result;
use super::interrupt::{CHECK_INTERVAL, Interrupt};
use super::{report, stdio};

/// What a wait has brought.
pub enum Next {
    Claims(Vec<Claim>),
    TimedOut,
    /// The time is up, but the daemon has not said that the queue is empty.
    Unanswered(Error),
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
            match block_on(&queue.client(), queue.claim_many_async(count, timeout), interrupt)? {
                None => return Ok(Next::Interrupted),
                Some(Ok(claims)) => return Ok(Next::Claims(claims)),
                Some(Err(error)) => error,
            };
        match error.kind() {
            _ if error.is_unanswered() => return Ok(Next::Unanswered(error)),
            ErrorKind::Empty => return Ok(Next::TimedOut),
            ErrorKind::EpochEnd => return Ok(Next::EpochEnd),
            ErrorKind::ShutDown => return Ok(Next::End),
            // Other producers may go on, so this only warns. The queue's end reports it as an
            // error.
            ErrorKind::ProducerLost if queue.marks_passed() > marks => {
                report::note(format_args!("warning: {error}"));
            }
            _ => return Err(error.into()),
        }
    }
}

/// Gives up with `None` at a signal, and with an error once nobody reads the output.
fn block_on<F: Future>(
    client: &Client,
    future: F,
    interrupt: &Interrupt,
) -> Result<Option<F::Output>> {
    let mut future = pin!(future);
    while !interrupt.has_come() {
        match client.block_on_timeout(future.as_mut(), CHECK_INTERVAL) {
            Some(output) => return Ok(Some(output)),
            None if interrupt.has_come() => {}
            None => stdio::check_stdout()?,
        }
    }
    Ok(None)
}
