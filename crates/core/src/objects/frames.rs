//! A message's way in from a client's frame, and out in another.

use std::time::Duration;

use brokerd_protocol::limits::{MAX_CHUNK_BYTES, MAX_HEADERS_BYTES, MAX_REPLY_BYTES};
use brokerd_protocol::{Block, Delivery, Event, Extent, Payload, Post, error};
use serde::{Deserialize, Serialize};

use super::holds::not_held;
use super::{Body, Message, Objects};
use crate::Result;
use crate::clients::Env;
use crate::ids::{BlockId, Caller, ClientId, Held};

/// The most that a message's frame has beside its weight and a copied payload.
const FRAME_OVERHEAD: usize = 96;

/// A message that has been checked, but not yet charged for. It holds what it contains.
#[derive(Serialize, Deserialize)]
pub struct Incoming {
    pub message: Message,
    pub delay: Duration,
    /// Its payload was a fresh loan, so it has waited for memory already.
    pub was_loan: bool,
}

impl Objects {
    /// Makes a message of a post. It takes over the post's loan even if it fails.
    #[inline]
    pub fn receive(&mut self, env: &Env, client: ClientId, post: &Post<'_>) -> Result<Incoming> {
        let block = match post.payload {
            Payload::Block(Block { handle, .. }) => {
                Some(self.block_held_by(client, handle).ok_or_else(|| not_held(handle))?)
            }
            Payload::Bytes(_) => None,
        };
        let loan = block.filter(|&id| self.blocks[id].writer == Some(client));
        let was_loan = loan.is_some_and(|id| !self.blocks[id].is_sent);
        let message = self.compose(post, block, was_loan);
        if let Ok(message) = &message {
            self.add_holds_of(message);
        }
        if let Some(id) = loan.filter(|_| !post.keep) {
            self.release(env, client, Held::Block(id));
        }
        let mut message = message?;
        message.payer = self.payer(client);
        Ok(Incoming { message, delay: post.delay, was_loan })
    }

    /// Takes over the loan of a post that has no use.
    pub fn ignore(&mut self, env: &Env, client: ClientId, post: &Post<'_>) {
        if let Ok(incoming) = self.receive(env, client, post) {
            self.drop_holds_of(&incoming.message);
        }
    }

    #[inline]
    fn compose(&mut self, post: &Post, block: Option<BlockId>, is_loan: bool) -> Result<Message> {
        let (headers, len) = (post.headers.encoded().len(), post.size());
        if headers > MAX_HEADERS_BYTES {
            let limit = MAX_HEADERS_BYTES;
            return Err(error!(Limit, "headers of {headers} bytes are over the limit of {limit}"));
        }
        let mut refs = Vec::new();
        for &handle in &post.refs {
            refs.push(self.find_public(handle)?);
        }
        let mut message = self.recycler.reuse(post, refs);
        match (block, post.payload) {
            (Some(id), _) => {
                self.extent_of(id, 0, len)?;
                self.drop_stale_copy(id);
                if is_loan {
                    self.blocks[id].is_sent = true;
                    self.resize(id, len);
                }
                message.body = Body::Block { id, len };
            }
            (None, Payload::Bytes(bytes)) if bytes.len() <= MAX_CHUNK_BYTES => {
                message.set_inline(bytes);
            }
            (None, _) => {
                return Err(error!(
                    Limit,
                    "a payload of {len} bytes is over the limit of {MAX_CHUNK_BYTES} for a frame; \
                     write it into a loan"
                ));
            }
        }
        Ok(message)
    }

    /// Sends a message in the frame that `event` makes of its delivery.
    #[inline]
    pub fn send(
        &self,
        env: &mut Env,
        to: Caller,
        message: &Message,
        event: impl FnOnce(Delivery<'_>) -> Event<'_>,
    ) {
        let copy = self.copied_extent(env, to.client, message).map(|it| env.host.read_arena(it));
        let mut delivery = self.delivery(message);
        if let Some(copy) = &copy {
            (delivery.payload, delivery.shared) = (Payload::Bytes(copy), false);
        }
        env.host.send(to.client, to.id, &event(delivery));
    }

    /// A message as it reaches a client that maps the arena.
    #[inline]
    pub fn delivery<'m>(&self, message: &'m Message) -> Delivery<'m> {
        let block = message.block().map(|id| &self.blocks[id]);
        Delivery {
            payload: self.payload(message),
            // Anyone but the one message that carries the block may be looking at it.
            shared: block.is_some_and(|it| it.is_public || it.holds.all > 1),
            // Clients would hold more than half of the budget, or too much for what has spilled.
            tight: block.is_some_and(|it| {
                let more = if it.holds.clients == 0 { it.len } else { 0 };
                let viewed = self.usage.with_clients + more;
                viewed > self.budget / 2 || self.hinders_recall(viewed)
            }),
            encoding: message.encoding,
            headers: message.headers(),
            refs: message.refs().iter().map(|held| held.handle()).collect(),
            ..Delivery::default()
        }
    }

    #[inline]
    pub fn payload<'a>(&self, message: &'a Message) -> Payload<'a> {
        match message.body {
            Body::Inline(ref bytes) => Payload::Bytes(bytes),
            Body::Block { id, len } => Payload::Block(Block { len, ..self.block(id) }),
        }
    }

    /// Where a message's payload lies, if this client gets a copy of it in the frame.
    #[inline]
    fn copied_extent(&self, env: &Env, client: ClientId, message: &Message) -> Option<Extent> {
        let is_copied = message.block().is_some()
            && !env.clients[client].peer.mapped
            && message.size() <= MAX_CHUNK_BYTES as u64;
        is_copied.then(|| self.address_of(message))?
    }

    /// What a client comes to hold by taking a message.
    pub fn gained_by<'m>(
        &self,
        env: &Env,
        client: ClientId,
        message: &'m Message,
    ) -> impl Iterator<Item = Held> + use<'m> {
        let block = message.block().filter(|_| self.copied_extent(env, client, message).is_none());
        block.map(Held::Block).into_iter().chain(message.refs().iter().copied())
    }

    /// A client has taken a message.
    #[inline]
    pub fn give_contents(&mut self, env: &Env, client: ClientId, message: &Message) {
        self.gained_by(env, client, message).for_each(|held| self.give(env, client, held));
    }

    /// How many of these messages go in one answer.
    pub fn fitting_in_reply<'m>(
        &self,
        env: &Env,
        client: ClientId,
        messages: impl Iterator<Item = &'m Message>,
    ) -> usize {
        let mut bytes = 0;
        let fits = |message: &&Message| {
            let copied = self.copied_extent(env, client, message).map_or(0, |it| it.len as usize);
            bytes += FRAME_OVERHEAD + message.weight() + copied;
            bytes <= MAX_REPLY_BYTES
        };
        messages.take_while(fits).count()
    }
}
