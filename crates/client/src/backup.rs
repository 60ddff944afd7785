//! What a backup and a restore are made of: copies of queues, and drafts that become queues.

use brokerd_protocol::{Placement, Request, Settings};

use crate::connection::Reply;
use crate::hold::Hold;
use crate::queue::peek::ask_to_see;
use crate::{Client, Queue, Result, Sighting};

/// How many messages one answer has at most.
const BATCH: u32 = 4096;

/// The unfinished messages that a queue had at one instant. They share their payloads with the
/// originals, and so keep those in the daemon until they have been read.
#[derive(Debug)]
pub struct QueueCopy(Hold);

impl QueueCopy {
    /// Some more of them, in their order, or none at the end.
    pub fn read(&self) -> Result<Vec<Sighting>> {
        ask_to_see(self.0.connection(), &Request::ReadCopy { copy: self.0.handle(), count: BATCH })
    }
}

impl Client {
    /// Copies these queues as they all are now. Their producers and consumers go on meanwhile.
    pub fn copy_queues(&self, queues: &[Queue]) -> Result<Vec<QueueCopy>> {
        let (connection, queues) = (self.connection(), queues.iter().map(Queue::handle).collect());
        match connection.call(&Request::Copy { queues })? {
            Reply::Refs(copies) => {
                Ok(copies.into_iter().map(|it| QueueCopy(Hold::adopt(connection, it))).collect())
            }
            other => Err(other.into_error()),
        }
    }

    /// An anonymous queue that may be durable. Unless it is [installed](Self::install), it ends with
    /// this client, or with the daemon.
    pub fn draft(&self, settings: &Settings) -> Result<Queue> {
        Queue::open(self.connection(), &Request::Draft { settings: settings.clone().into() })
    }

    /// Gives all `drafts` their names, or none. With `replace`, the queues that have those are deleted.
    pub fn install(&self, drafts: Vec<Placement<'_>>, replace: bool) -> Result<()> {
        self.connection().call(&Request::Install { drafts, replace })?.done()
    }
}
