//! Looking at messages without taking them.

use std::sync::Arc;
use std::time::SystemTime;

use brokerd_protocol::limits::MAX_BATCH;
use brokerd_protocol::{Peeked, Request};

use super::Queue;
use crate::connection::Connection;
use crate::{Message, MessageId, Result};

/// A message that is still in its queue, and what the daemon knows of it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Sighting {
    /// Its payload and its envelope.
    pub message: Message,
    /// What a [claim](crate::Claim::id) on it would say.
    pub id: MessageId,
    /// See [`Claim::put_at`](crate::Claim::put_at). It is in the future while the message is delayed.
    pub put_at: SystemTime,
    /// The [number](crate::ClientInfo::id) of the client that has claimed it, and since when.
    pub claim: Option<(u64, SystemTime)>,
}

/// The messages of the answer to a request that shows some.
pub(crate) fn ask_to_see(
    connection: &Arc<Connection>,
    request: &Request<'_>,
) -> Result<Vec<Sighting>> {
    let (pending, mut parcels) = (connection.ask(request)?, Vec::new());
    connection.complete(pending.reply())?.done()?;
    connection
        .with(|session| Ok(session.take(pending.id(), usize::MAX, &mut |it| parcels.push(it))))?;
    let time_of = connection.wall_clock();
    let sightings = parcels.iter_mut().map(|parcel| Sighting {
        id: MessageId::new(connection, parcel.message_id),
        put_at: time_of(parcel.since),
        claim: parcel
            .extras
            .as_ref()
            .and_then(|it| it.claim)
            .map(|(client, since)| (client, time_of(since))),
        message: Message::adopt(connection, parcel),
    });
    Ok(sightings.collect())
}

impl Queue {
    /// The next `count` messages, or as many as are ready. They stay queued.
    pub fn peek(&self, count: usize) -> Result<Vec<Message>> {
        Ok(self.peek_at(Peeked::Ready, count)?.into_iter().map(|it| it.message).collect())
    }

    /// Up to `count` of the ready, the claimed or the delayed messages, which stay as they are.
    pub fn peek_at(&self, which: Peeked, count: usize) -> Result<Vec<Sighting>> {
        let (queue, count) = (self.handle(), count.min(MAX_BATCH) as u32);
        ask_to_see(self.connection(), &Request::Peek { queue, count, which })
    }
}
