//! Which consumer gets which messages, and when.

use brokerd_protocol::limits::{MAX_BATCH, MAX_REPLY_BYTES};
use brokerd_protocol::{Delivery, Error, Event, Fate, Get, Order, Payload, Until, error};

use super::waiting::{Offer, Terms, WaitingGet};
use super::{Queue, Queues};
use crate::Result;
use crate::clients::Awaits;
use crate::ids::{Caller, ClientId, QueueId};
use crate::objects::{Context, Message, Reader};
use crate::time::Time;

enum Verdict {
    Deliver(u64),
    Fail(Error),
    /// The consumer has come to a mark, and goes on with this cursor.
    Mark(Error, u32),
    Wait,
    WaitUntil(Time),
}

impl Queue {
    fn judge(&self, get: &WaitingGet, now: Time) -> Verdict {
        let (segments, count) = (&self.messages.segments, get.count);
        if let Some(cursor) = get.terms.cursor.filter(|&cursor| cursor < segments.passed()) {
            let error = match segments.loss_after(cursor) {
                Some(reason) => error!(ProducerLost, "a producer of {self} was lost: {reason}"),
                None => error!(EpochEnd, "an epoch of {self} has ended"),
            };
            return Verdict::Mark(error, cursor + 1);
        }
        if self.has_ended() {
            return Verdict::Fail(match &self.producers.loss {
                Some(why) => {
                    error!(ProducerLost, "{self} has ended, and a producer was lost: {why}")
                }
                None => error!(ShutDown, "{self} has been shut down, and has no more messages"),
            });
        }
        let (available, segment) = (self.available(), segments.first());
        let is_the_rest = self.is_sealed() && segment.delayed == 0;
        match get.until {
            _ if available == 0 => {}
            _ if available >= count => return Verdict::Deliver(count),
            Until::Any => return Verdict::Deliver(available),
            Until::Linger => {
                let due = self.oldest_ready() + get.linger;
                let is_due = due <= now || is_the_rest || get.overdue.is_some();
                return if is_due { Verdict::Deliver(available) } else { Verdict::WaitUntil(due) };
            }
            Until::FullOrEnd if is_the_rest => return Verdict::Deliver(available),
            Until::Full if is_the_rest && segment.offered + segment.claimed == 0 => {
                return Verdict::Fail(error!(
                    ShortBatch,
                    "only {available} messages remain in {self}, not {count}; take them as a \
                     smaller batch"
                ));
            }
            Until::FullOrEnd | Until::Full => {}
        }
        // "Empty" would be a lie if an offer to another consumer came back, or if another consumer
        // has just finished the messages before a mark, which is about to be passed.
        match get.overdue.filter(|_| !segments.can_pass_mark()) {
            Some(since) if self.gets.lanes.iter().all(|lane| lane.opened > since) => {
                Verdict::Fail(match available {
                    0 if self.rules.paused => error!(Empty, "{self} is paused"),
                    0 => error!(Empty, "{self} has no message"),
                    _ => error!(Empty, "{self} has only {available} of {count} messages"),
                })
            }
            _ => Verdict::Wait,
        }
    }

    /// Whether others may read its payloads, and whether its ranks are no priorities.
    pub(super) fn kind_of_delivery(&self) -> [bool; 2] {
        [self.topic().is_some(), self.rules.order == Order::Shuffle]
    }

    #[inline]
    pub(super) fn note_delivery(&mut self, message: &Message, at: Time) {
        self.messages.note_delivery(message);
        self.timings.wait.add(at - message.since);
    }

    fn oldest_ready(&self) -> Time {
        let ready = self.messages.segments.first().ready as usize;
        let candidates = if self.rules.order == Order::Fifo { 1 } else { ready };
        let bundled = self.messages.backlog.bundled_since();
        let times = self.messages.backlog.upcoming().take(candidates).map(|it| it.since);
        times.chain(bundled).min().unwrap_or_default()
    }
}

impl Queues {
    pub fn get(&mut self, cx: &mut Context, caller: Caller, get: Get) -> Result<()> {
        let Get { queue, timeout, claim, count, until, linger, deadline, cursor } = get;
        let (id, count) = (self.find_source(queue)?, u64::from(count.unwrap_or(1)));
        if !(1..=MAX_BATCH as u64).contains(&count) {
            let advice = format!("ask for 1 to {MAX_BATCH}");
            return Err(error!(Invalid, "a batch cannot have {count} messages; {advice}"));
        }
        let terms = Terms { claim, deadline: deadline.filter(|_| claim), cursor };
        let get = WaitingGet { caller, terms, count, until, linger, overdue: None };
        cx.env.park(caller, Awaits::Messages(id), timeout)?;
        let queue = &mut self.table[id];
        queue.gets.lanes.note_request(caller.client);
        queue.gets.waiting.push(get);
        match queue.judge(&get, cx.env.now()) {
            verdict @ Verdict::Mark(..) => _ = self.carry_out(cx, id, &get, verdict),
            _ => self.close_ring_unless_it_serves(cx, id, &get),
        }
        self.mark_dirty(id);
        // The queue may be starved now, which entitles a put to more memory.
        cx.objects.recheck_waitlist();
        Ok(())
    }

    /// A get whose time is up is answered as soon as the answer is certain.
    pub fn time_out_get(&mut self, id: QueueId, caller: Caller, now: Time) {
        self.table[id].gets.waiting.make_overdue(caller, now);
        self.mark_dirty(id);
    }

    pub(super) fn pass_marks(&mut self, cx: &mut Context, id: QueueId) {
        let segments = &mut self.table[id].messages.segments;
        if segments.pass_mark() {
            while segments.pass_mark() {}
            self.close_ring(cx, id);
            self.judge_gets(cx, id, true);
        }
    }

    pub(super) fn serve_gets(&mut self, cx: &mut Context, id: QueueId) {
        if self.table[id].has_ended() {
            self.close_lane(cx, id);
        }
        if !self.table[id].gets.waiting.is_empty() && self.announce_messages(cx, id) {
            self.judge_gets(cx, id, false);
            self.take_back_stalled_offers(cx, id);
        }
    }

    /// Once no message can be delivered, it looks only at overdue gets, unless `everyone` has news.
    fn judge_gets(&mut self, cx: &mut Context, id: QueueId, everyone: bool) {
        let mut position = 0;
        while let Some(&get) = self.table[id].gets.waiting.get(position) {
            if !self.carry_out(cx, id, &get, self.table[id].judge(&get, cx.env.now())) {
                let queue = &self.table[id];
                position += 1;
                if !everyone && (queue.available() == 0 || !queue.gets.lanes.is_empty()) {
                    let Some(overdue) = queue.gets.waiting.next_overdue(position) else { return };
                    position = overdue;
                }
            }
        }
    }

    /// False if the consumer goes on waiting.
    fn carry_out(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        get: &WaitingGet,
        verdict: Verdict,
    ) -> bool {
        let caller = get.caller;
        let (outcome, cursor) = match verdict {
            Verdict::Wait => return false,
            Verdict::WaitUntil(due) => {
                self.wake_by(cx, id, due);
                return false;
            }
            Verdict::Deliver(_) if !self.table[id].gets.lanes.is_empty() => return false,
            // A large answer on top of others could get the client dropped, with its messages.
            Verdict::Deliver(_) if cx.env.host.is_congested(caller.client) => return false,
            Verdict::Deliver(len) => {
                let least =
                    if matches!(get.until, Until::Full | Until::FullOrEnd) { len } else { 1 };
                let by = Reader { client: caller.client, is_overdue: get.overdue.is_some() };
                match self.recall_next(cx, id, (least as usize, len as usize), by).transpose() {
                    Some(len) => (len.and_then(|len| self.gather(cx, id, get, len)), None),
                    None => return false,
                }
            }
            Verdict::Fail(error) => (Err(error), None),
            Verdict::Mark(error, cursor) => (Err(error), Some(cursor)),
        };
        self.table[id].gets.waiting.remove(caller);
        cx.env.unpark(caller);
        match outcome {
            Ok(all) if cx.env.clients[caller.client].peer.rings => {
                self.table[id].direct.note_get(cx.env.now());
                self.open_lane(cx, id, get, all);
            }
            Ok(all) => self.deliver(cx, id, get, all),
            Err(error) => {
                let (code, message) = (error.kind().code(), error.message());
                cx.env.reply(caller, &Event::Failed { code, message, cursor, count: 0 });
            }
        }
        true
    }

    /// Removes the next `len` messages, or as many of them as go in one answer.
    fn gather(
        &mut self,
        cx: &Context,
        id: QueueId,
        get: &WaitingGet,
        len: usize,
    ) -> Result<Vec<Message>> {
        let messages = &mut self.table[id].messages;
        let upcoming = || messages.backlog.upcoming().take(len);
        let mut fitting = cx.objects.fitting_in_reply(&cx.env, get.caller.client, upcoming());
        if matches!(get.until, Until::Full | Until::FullOrEnd) {
            if fitting < len {
                return Err(error!(
                    Limit,
                    "{len} messages are over the limit of {MAX_REPLY_BYTES} bytes for one answer; \
                     ask for fewer"
                ));
            }
        } else if let Some(suspect) = upcoming().position(|it| it.is_suspect && get.terms.claim) {
            fitting = fitting.min(suspect.max(1));
        }
        Ok((0..fitting).map_while(|_| messages.pop()).collect())
    }

    /// For a client without rings, sending messages is the same as its taking them.
    fn deliver(&mut self, cx: &mut Context, id: QueueId, get: &WaitingGet, messages: Vec<Message>) {
        let len = messages.len() as u64;
        for message in messages {
            let claim = if get.terms.claim { cx.env.clock.next_serial() } else { 0 };
            let offer = Offer { claim, message };
            let (kind, now) = (self.table[id].kind_of_delivery(), cx.env.now());
            cx.objects.send(&mut cx.env, get.caller, &offer.message, |it| {
                Event::Message(delivery(it, &offer.message, claim, kind, now))
            });
            self.hand_over(cx, id, get.caller.client, get.terms, offer, now);
        }
        cx.env.reply_done(get.caller, len);
    }

    /// A consumer has taken a message `at` some time, which no state of its queue counts any more.
    #[inline]
    pub(super) fn hand_over(
        &mut self,
        cx: &mut Context,
        id: QueueId,
        to: ClientId,
        terms: Terms,
        offer: Offer,
        at: Time,
    ) {
        cx.objects.give_contents(&cx.env, to, &offer.message);
        let queue = &mut self.table[id];
        queue.note_delivery(&offer.message, at);
        if terms.claim {
            let deadline = terms.deadline.map(|deadline| cx.env.now() + deadline);
            self.begin_claim(cx.env.clock, id, to, offer, at, deadline);
        } else {
            (queue.tasks, queue.totals.done) = (queue.tasks + 1, queue.totals.done + 1);
            self.discard(cx, offer.message, Fate::Done);
        }
        // The queue may be starved now.
        cx.objects.recheck_waitlist();
        self.mark_dirty(id);
    }
}

/// Adds to a delivery what only a queue's messages have.
#[inline]
pub(super) fn delivery<'a>(
    it: Delivery<'a>,
    message: &Message,
    claim: u64,
    [is_shared, is_shuffle]: [bool; 2],
    now: Time,
) -> Delivery<'a> {
    Delivery {
        shared: it.shared || (is_shared && matches!(it.payload, Payload::Block(_))),
        claim,
        failures: message.failures,
        priority: if is_shuffle { 0 } else { message.rank },
        // Only a claim can come again. The frames of plain gets stay short.
        message_id: if claim == 0 { 0 } else { message.id },
        ttl: message.expiry().map(|expiry| expiry - now),
        durable: claim != 0 && message.key().is_some(),
        since: if claim == 0 { 0 } else { message.since.0 },
        ..it
    }
}
