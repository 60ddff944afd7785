//! Registered producers, whose ends tell consumers whether they have seen all the data.

use std::sync::Arc;
use std::time::Duration;

use brokerd_protocol::Request;

use crate::claim::shorten;
use crate::connection::Connection;
use crate::hold::Hold;
use crate::{Result, blocking_forms};

/// A promise to [`finish`](Self::finish), from [`Queue::producer`](crate::Queue::producer).
///
/// If it is dropped instead, or its process dies, each consumer gets
/// [`ProducerLost`](crate::ErrorKind::ProducerLost) after the messages put so far, and again in
/// place of the queue's clean end.
#[derive(Debug)]
#[must_use = "dropping a producer reports it as lost"]
pub struct Producer {
    queue: Arc<Hold>,
    number: u64,
    finished: bool,
}

impl Producer {
    pub(crate) fn new(queue: Arc<Hold>, number: u64) -> Self {
        Self { queue, number, finished: false }
    }

    fn connection(&self) -> &Connection {
        self.queue.connection()
    }

    blocking_forms! {
        /// Waits until every registered producer has ended this epoch, then marks its end once.
        end_epoch, try_end_epoch, end_epoch_timeout = end_epoch_async() -> ()
    }

    /// [`end_epoch`](Self::end_epoch) as a future.
    pub async fn end_epoch_async(&self, timeout: Option<Duration>) -> Result<()> {
        let request =
            Request::EndEpoch { queue: self.queue.handle(), producer: Some(self.number), timeout };
        self.connection().request(&request).await?.done()
    }

    /// Says that this producer has put all that it had.
    pub fn finish(self) -> Result<()> {
        self.end(None)
    }

    /// Says that this producer could not go on. Consumers are told the reason.
    pub fn fail(self, reason: &str) -> Result<()> {
        self.end(Some(shorten(reason)))
    }

    fn end(mut self, failure: Option<&str>) -> Result<()> {
        self.finished = true;
        self.connection().call(&Request::Finish { producer: self.number, failure })?.done()
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        if !self.finished {
            let failure = Some("it was dropped without finishing");
            let _ = self.connection().tell(&Request::Finish { producer: self.number, failure });
        }
    }
}
