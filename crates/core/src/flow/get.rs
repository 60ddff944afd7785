//! Who gets which messages, and when.

use brokerd_protocol::limits::{MAX_BATCH, MAX_CHUNK_BYTES, MAX_REPLY_BYTES};
use brokerd_protocol::{
    Block, Delivery, Error, Event, Fate, Get, Handle, Order, Payload, Ticket, Until, error,
};

use crate::client::Caller;
use crate::holds::Held;
use crate::message::{Body, Message};
use crate::queue::{Getter, Queue, Terms};
use crate::table::{ClientId, QueueId};
use crate::waiting::Awaits;
use crate::{Broker, Extent, Host, Result, Time};

/// The most that a message's frame has beside its weight and a copied payload.
pub const FRAME_OVERHEAD: usize = 96;

enum Verdict {
    Deliver(u64),
    Fail(Error),
    /// The consumer has come to a mark, and goes on with this cursor.
    Mark(Error, u32),
    Wait,
    WaitUntil(Time),
}

/// What a frame says about a message beside the message itself.
#[derive(Clone, Copy, Default)]
pub(super) struct Handover {
    pub claim: u64,
    pub ticket: Option<Ticket>,
    pub report: bool,
    pub shared: bool,
}

impl Queue {
    fn judge(&self, getter: &Getter, now: Time) -> Verdict {
        if let Some(cursor) = getter.terms.cursor.filter(|&cursor| cursor < self.segments.passed())
        {
            let error = match self.segments.loss_after(cursor) {
                Some(reason) => error!(ProducerLost, "a producer of {self} was lost: {reason}"),
                None => error!(EpochEnd, "an epoch of {self} has ended"),
            };
            return Verdict::Mark(error, cursor + 1);
        }
        if self.has_ended() {
            return Verdict::Fail(match &self.producers.loss {
                Some(reason) => {
                    error!(ProducerLost, "{self} has ended, and a producer was lost: {reason}")
                }
                None => error!(ShutDown, "{self} has been shut down, and has no more messages"),
            });
        }
        let (available, segment) = (self.available(), self.segments.first());
        let is_the_rest = self.is_sealed() && segment.delayed == 0;
        match getter.until {
            _ if available == 0 => {}
            _ if available >= getter.count => return Verdict::Deliver(getter.count),
            Until::Any => return Verdict::Deliver(available),
            Until::Linger => {
                let due = self.oldest_ready() + getter.linger;
                let is_due = due <= now || is_the_rest || getter.overdue.is_some();
                return if is_due { Verdict::Deliver(available) } else { Verdict::WaitUntil(due) };
            }
            Until::FullOrEnd if is_the_rest => return Verdict::Deliver(available),
            Until::Full if is_the_rest && segment.offered + segment.claimed == 0 => {
                let count = getter.count;
                return Verdict::Fail(error!(
                    ShortBatch,
                    "only {available} messages remain in {self}, not {count}; take them as a smaller batch"
                ));
            }
            Until::FullOrEnd | Until::Full => {}
        }
        // "Empty" would be a lie if an offer to another consumer came back, or if another consumer
        // has just finished the messages before a mark, which is about to be passed.
        match getter.overdue.filter(|_| !self.segments.can_pass_mark()) {
            Some(since) if self.lanes.iter().all(|lane| lane.opened > since) => {
                Verdict::Fail(match available {
                    0 => error!(Empty, "{self} has no message"),
                    _ => error!(Empty, "{self} has only {available} of {} messages", getter.count),
                })
            }
            _ => Verdict::Wait,
        }
    }

    fn oldest_ready(&self) -> Time {
        let candidates =
            if self.rules.order == Order::Fifo { 1 } else { self.segments.first().ready as usize };
        self.backlog.iter().take(candidates).map(|message| message.since).min().unwrap_or_default()
    }
}

impl<H: Host> Broker<H> {
    pub(crate) fn get(&mut self, caller: Caller, get: Get) -> Result<()> {
        let id = self.look_at_queue(get.queue)?;
        let count = u64::from(get.count.unwrap_or(1));
        if !(1..=MAX_BATCH as u64).contains(&count) {
            return Err(error!(
                Invalid,
                "a batch cannot have {count} messages; ask for 1 to {MAX_BATCH}"
            ));
        }
        let terms = Terms {
            claim: get.claim,
            deadline: get.deadline.filter(|_| get.claim),
            cursor: get.cursor,
        };
        let getter =
            Getter { caller, terms, count, until: get.until, linger: get.linger, overdue: None };
        let is_plain = self.getter_suits_direct_ring(id, &getter);
        if is_plain && self.send_to_direct_ring(id, caller) {
            return Ok(());
        }
        self.close_direct_ring(id);
        self.state.queues[id].habit.note_get(is_plain);
        if self.serve_from_lane_ahead(id, &getter) {
            return Ok(());
        }
        self.park(caller, Awaits::Messages(id), get.timeout, 0)?;
        let queue = &mut self.state.queues[id];
        queue.forgive(caller.client);
        queue.getters.push(getter);
        if let verdict @ Verdict::Mark(..) = queue.judge(&getter, self.state.now) {
            self.carry_out(id, &getter, verdict);
        }
        self.stir(id);
        // Its queue is hungry now, which may entitle a put to memory.
        self.state.memory.note_change();
        Ok(())
    }

    pub(crate) fn make_overdue(&mut self, id: QueueId, caller: Caller) {
        self.state.queues[id].getters.make_overdue(caller, self.state.now);
        self.stir(id);
    }

    pub(super) fn pass_marks(&mut self, id: QueueId) {
        let queue = &mut self.state.queues[id];
        if queue.segments.pass_mark() {
            while queue.segments.pass_mark() {}
            self.close_lanes(id, |lane| lane.ahead);
            self.judge_getters(id, true);
        }
    }

    pub(super) fn serve_getters(&mut self, id: QueueId) {
        if self.state.queues[id].has_ended() {
            self.close_lanes(id, |_| true);
        }
        if !self.state.queues[id].getters.is_empty() {
            self.judge_getters(id, false);
            self.press_idle_offers(id);
        }
    }

    fn judge_getters(&mut self, id: QueueId, everyone: bool) {
        let mut position = 0;
        while let Some(getter) = self.state.queues[id].getters.get(position) {
            let verdict = self.state.queues[id].judge(&getter, self.state.now);
            if !self.carry_out(id, &getter, verdict) {
                let queue = &self.state.queues[id];
                position += 1;
                if !everyone && queue.available() == 0 {
                    let Some(overdue) = queue.getters.next_overdue(position) else { return };
                    position = overdue;
                }
            }
        }
    }

    /// False if the consumer goes on waiting.
    fn carry_out(&mut self, id: QueueId, getter: &Getter, verdict: Verdict) -> bool {
        let caller = getter.caller;
        let (outcome, cursor) = match verdict {
            Verdict::Wait => return false,
            Verdict::WaitUntil(due) => {
                self.wake_queue_by(id, due);
                return false;
            }
            // A large answer on top of others could get the client dropped, with its messages.
            Verdict::Deliver(_) if self.host.is_congested(caller.client) => return false,
            Verdict::Deliver(len) => (self.gather(id, getter, len), None),
            Verdict::Fail(error) => (Err(error), None),
            Verdict::Mark(error, cursor) => (Err(error), Some(cursor)),
        };
        self.state.queues[id].getters.remove(caller);
        self.unpark(caller);
        match outcome {
            Ok(messages) if self.state.clients[caller.client].peer.rings => {
                self.open_lane(id, getter, messages)
            }
            Ok(messages) => self.deliver(id, getter, messages),
            Err(error) => self.reply(
                caller,
                &Event::Failed {
                    code: error.kind().code(),
                    message: error.message(),
                    cursor,
                    count: 0,
                },
            ),
        }
        true
    }

    /// Removes the next `len` messages, or as many of them as go in one answer.
    fn gather(&mut self, id: QueueId, getter: &Getter, len: u64) -> Result<Vec<Message>> {
        let is_exact = matches!(getter.until, Until::Full | Until::FullOrEnd);
        let upcoming = || self.state.queues[id].backlog.iter().take(len as usize);
        let mut fitting = self.fitting_in_reply(getter.caller.client, upcoming());
        if is_exact && fitting < len as usize {
            return Err(error!(
                Limit,
                "{len} messages are over the limit of {MAX_REPLY_BYTES} bytes for one answer; ask for fewer"
            ));
        }
        if !is_exact
            && getter.terms.claim
            && let Some(suspect) = upcoming().position(|message| message.suspect)
        {
            fitting = fitting.min(suspect.max(1));
        }
        let queue = &mut self.state.queues[id];
        Ok((0..fitting).map_while(|_| queue.pop()).collect())
    }

    pub(crate) fn fitting_in_reply<'m>(
        &self,
        client: ClientId,
        messages: impl Iterator<Item = &'m Message>,
    ) -> usize {
        let mut bytes = 0;
        let fits = |message: &&Message| {
            bytes += FRAME_OVERHEAD
                + message.weight()
                + self.copied_extent(client, message).map_or(0, |extent| extent.len as usize);
            bytes <= MAX_REPLY_BYTES
        };
        messages.take_while(fits).count()
    }

    /// Hands messages to a client without rings, for which sending them is the same as its taking
    /// them.
    fn deliver(&mut self, id: QueueId, getter: &Getter, messages: Vec<Message>) {
        let len = messages.len() as u64;
        for message in messages {
            let claim = if getter.terms.claim { self.state.next_serial() } else { 0 };
            self.send_message(
                id,
                getter.caller,
                &message,
                Handover { claim, ..Handover::default() },
            );
            self.hand_over(id, getter.caller.client, getter.terms, claim, message);
        }
        self.reply_done(getter.caller, len);
    }

    /// A consumer has taken a message, which no stage of its queue counts any more.
    #[inline(always)]
    pub(super) fn hand_over(
        &mut self,
        id: QueueId,
        client: ClientId,
        terms: Terms,
        claim: u64,
        mut message: Message,
    ) {
        self.share_contents(client, &message);
        let newest = &mut self.state.queues[id].newest_taken;
        *newest = message.serial.max(*newest);
        if terms.claim {
            self.begin_claim(id, client, claim, terms.deadline, message);
        } else {
            let queue = &mut self.state.queues[id];
            queue.tasks += 1;
            queue.totals.done += 1;
            self.send_receipt(&mut message, Fate::Done);
            self.discard(message);
        }
        // Its queue may be hungry now.
        self.state.memory.note_change();
        self.stir(id);
    }

    #[inline]
    pub(crate) fn share_contents(&mut self, client: ClientId, message: &Message) {
        if let Some(object) =
            message.object().filter(|_| self.copied_extent(client, message).is_none())
        {
            self.hold(client, Held::Object(object));
        }
        message.refs().iter().for_each(|&held| self.hold(client, held));
    }

    /// Where the payload is, if this client gets a copy of it in the frame.
    #[inline]
    pub(crate) fn copied_extent(&self, client: ClientId, message: &Message) -> Option<Extent> {
        let Body::Object { id, len } = message.body else { return None };
        let is_copied = !self.state.clients[client].peer.mapped && len <= MAX_CHUNK_BYTES as u64;
        is_copied.then(|| Extent { start: self.block(id).offset, len })
    }

    /// What a frame says of a payload, given the `copy` of its
    /// [`copied_extent`](Self::copied_extent).
    #[inline(always)]
    pub(crate) fn payload<'a>(&self, message: &'a Message, copy: Option<&'a [u8]>) -> Payload<'a> {
        match (copy, &message.body) {
            (Some(bytes), _) => Payload::Bytes(bytes),
            (None, Body::Inline(bytes)) => Payload::Bytes(bytes),
            (None, &Body::Object { id, len }) => Payload::Block(Block { len, ..self.block(id) }),
        }
    }

    #[inline(always)]
    pub(super) fn send_message(
        &mut self,
        id: QueueId,
        to: Caller,
        message: &Message,
        handover: Handover,
    ) {
        let copy =
            self.copied_extent(to.client, message).map(|extent| self.host.read_arena(extent));
        let queue = &self.state.queues[id];
        let is_shared =
            |id| handover.shared || queue.topic().is_some() || self.state.objects[id].is_shared();
        let delivery = Delivery {
            payload: self.payload(message, copy.as_deref()),
            shared: copy.is_none() && message.object().is_some_and(is_shared),
            tight: message.object().is_some_and(|id| self.would_be_tight(id)),
            ticket: handover.ticket,
            claim: handover.claim,
            report: handover.report,
            encoding: message.encoding,
            failures: message.failures,
            headers: message.headers(),
            refs: message.refs().iter().map(|held| held.handle()).collect(),
            priority: if queue.rules.order == Order::Shuffle { 0 } else { message.rank },
            // Only a claim can come again. The frames of plain gets stay short.
            message_id: if handover.claim == 0 { 0 } else { message.id },
            ttl: message.expiry().map(|expiry| expiry - self.state.now),
            durable: handover.claim != 0 && message.key().is_some(),
        };
        self.host.send(to.client, to.id, &Event::Message(delivery));
    }

    pub(crate) fn peek(&mut self, caller: Caller, queue: Handle, count: u32) -> Result<u64> {
        let id = self.find_queue(queue)?;
        if caller.id == 0 {
            return Err(error!(Invalid, "a peek needs an id"));
        }
        // An offer may have promised its consumer the only view. One that cannot come back in order
        // is as good as taken.
        self.close_lanes(id, |lane| lane.ahead);
        self.take_back_offers(id);
        let upcoming = || self.state.queues[id].backlog.iter().take(MAX_BATCH.min(count as usize));
        let messages: Vec<Message> =
            upcoming().take(self.fitting_in_reply(caller.client, upcoming())).cloned().collect();
        for message in &messages {
            self.send_message(
                id,
                caller,
                message,
                Handover { shared: true, ..Handover::default() },
            );
            self.share_contents(caller.client, message);
        }
        Ok(messages.len() as u64)
    }
}
