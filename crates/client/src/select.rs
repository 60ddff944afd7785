//! Waiting on several queues at once.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;
use std::time::Duration;

use brokerd_protocol::{Error, ErrorKind, error};

use crate::connection::{Connection, Deadline};
use crate::{Claim, Message, Queue, Result, blocking_forms};

/// Takes from whichever of several queues has a message, and tells its position among them.
///
/// The queues take turns, so a busy one starves no other. One that has ended is passed over until
/// all have. Any other error of any queue, such as an epoch's end, is the call's error.
#[derive(Debug)]
pub struct Select {
    queues: Vec<Queue>,
    first: AtomicUsize,
}

impl Select {
    /// Selects among `queues`, which one client must have opened.
    pub fn new(queues: impl IntoIterator<Item = Queue>) -> Result<Self> {
        let queues: Vec<Queue> = queues.into_iter().collect();
        let Some(first) = queues.first() else {
            return Err(error!(Invalid, "there is no queue to wait on; give at least one"));
        };
        if queues.iter().any(|queue| !Arc::ptr_eq(queue.connection(), first.connection())) {
            return Err(error!(
                Invalid,
                "the queues belong to different clients; open them all through one"
            ));
        }
        Ok(Self { queues, first: AtomicUsize::new(0) })
    }

    fn connection(&self) -> &Connection {
        self.queues[0].connection()
    }

    /// The queues, in their positions.
    pub fn queues(&self) -> &[Queue] {
        &self.queues
    }

    blocking_forms! {
        /// [`Queue::get`] from any of the queues.
        get, try_get, get_timeout = get_async() -> (usize, Message)
    }

    /// [`get`](Self::get) as a future.
    pub async fn get_async(&self, timeout: Option<Duration>) -> Result<(usize, Message)> {
        self.race(timeout, |queue, timeout| queue.get_async(timeout)).await
    }

    blocking_forms! {
        /// [`Queue::claim`] from any of the queues.
        claim, try_claim, claim_timeout = claim_async() -> (usize, Claim)
    }

    /// [`claim`](Self::claim) as a future.
    pub async fn claim_async(&self, timeout: Option<Duration>) -> Result<(usize, Claim)> {
        self.race(timeout, |queue, timeout| queue.claim_async(timeout)).await
    }

    async fn race<'q, T, F: Future<Output = Result<T>>>(
        &'q self,
        timeout: Option<Duration>,
        take: impl Fn(&'q Queue, Option<Duration>) -> F,
    ) -> Result<(usize, T)> {
        let (len, first) = (self.queues.len(), self.first.load(Ordering::Relaxed));
        let deadline = Deadline::after(timeout);
        let enter = |position: usize, timeout| {
            (position % len, Box::pin(take(&self.queues[position % len], timeout)))
        };
        // A queue with a direct ring would win every race against one that must be asked.
        if len > 1 {
            self.first.store((first + 1) % len, Ordering::Relaxed);
            match take(&self.queues[first], Some(Duration::ZERO)).await {
                Err(error) if error.is_unanswered() && deadline.has_passed() => return Err(error),
                Err(error) if is_passed_over(&error) => {}
                outcome => return outcome.map(|taken| (first, taken)),
            }
        }
        let mut racers: Vec<_> =
            (first..first + len).map(|position| enter(position, deadline.remaining())).collect();
        let mut failure: Option<Error> = None;
        poll_fn(|context| {
            let mut index = 0;
            while let Some((position, racer)) = racers.get_mut(index) {
                match racer.as_mut().poll(context) {
                    Poll::Pending => index += 1,
                    Poll::Ready(Err(error)) if is_passed_over(&error) => {
                        failure = failure
                            .take()
                            .filter(|kept| kept.kind() == ErrorKind::Empty)
                            .or(Some(error));
                        racers.remove(index);
                    }
                    Poll::Ready(outcome) => {
                        return Poll::Ready(outcome.map(|taken| (*position, taken)));
                    }
                }
            }
            failure
                .take_if(|_| racers.is_empty())
                .map_or(Poll::Pending, |error| Poll::Ready(Err(error)))
        })
        .await
    }
}

fn is_passed_over(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Empty | ErrorKind::ShutDown)
}
