//! Messages on their way in.

use std::collections::VecDeque;
use std::time::Duration;

use brokerd_protocol::limits::{MAX_CHUNK_BYTES, MAX_HEADERS_BYTES, MAX_INLINE_BYTES};
use brokerd_protocol::shared::permit;
use brokerd_protocol::{Error, ErrorKind, Handle, Payload, Post, Ticket, WhenFull, error};

use crate::client::Caller;
use crate::durable::Answer;
use crate::holds::Held;
use crate::message::{Body, Message};
use crate::queue::{Letter, Load, Part, Phase, Putter, Queue};
use crate::table::{ClientId, ObjectId, QueueId};
use crate::waiting::Awaits;
use crate::{Broker, Host, Result};

impl<H: Host> Broker<H> {
    pub(crate) fn put(
        &mut self,
        caller: Caller,
        queue: Handle,
        post: &Post<'_>,
        timeout: Option<Duration>,
        permit: Option<Ticket>,
        or_direct: bool,
    ) -> Result<()> {
        let target = self.find_inlet(queue);
        let or_direct = or_direct && post.is_plain() && self.may_use_direct_rings(caller.client);
        if or_direct
            && target.as_ref().is_ok_and(|&id| self.send_put_to_direct_ring(id, caller, post))
        {
            return Ok(());
        }
        let putter = Putter { or_direct, ..Putter::new(caller, permit) };
        self.queue_up(putter, target, std::slice::from_ref(post), timeout)
    }

    /// A put whose ticket is no longer good is a put like any other.
    pub(crate) fn put_on_credit(
        &mut self,
        caller: Caller,
        queue: Handle,
        post: &Post<'_>,
        timeout: &Option<Duration>,
        ticket: Ticket,
        or_direct: bool,
    ) -> Result<()> {
        let id = match Held::from_handle(queue) {
            Some(Held::Queue(id)) if self.redeem_credit(id, caller, ticket, post) => id,
            _ => {
                // Only members are given credit, but anyone can make up a ticket.
                self.check_member(caller.client)?;
                return self.put(caller, queue, post, *timeout, None, or_direct);
            }
        };
        let mut letter = self.check_post(caller.client, post)?;
        letter.message.ask_for_receipt(caller.client, post);
        self.accept(id, letter);
        if !or_direct {
            self.state.queues[id].habit.interrupt();
        }
        // It was on its way when the queue dropped its backlog.
        if self.state.queues[id].phase == Phase::Closed {
            self.purge(id);
        }
        Ok(())
    }

    pub(crate) fn put_many(
        &mut self,
        caller: Caller,
        queue: Handle,
        posts: &[Post<'_>],
        timeout: Option<Duration>,
        part: Option<Part>,
        permit: Option<Ticket>,
    ) -> Result<()> {
        let (mut target, client) = (self.find_inlet(queue), caller.client);
        if let (Ok(&id), Some(part)) = (target.as_ref(), part) {
            if !posts.is_empty() {
                target = self.check_turn(id, client, part).map(|()| id);
            } else if !part.more {
                self.end_turn(id, client, Some(part));
                self.reply_done(caller, 0);
                return Ok(());
            }
        }
        let putter = Putter { accepted: Some(0), part, ..Putter::new(caller, permit) };
        self.queue_up(putter, target, posts, timeout)
    }

    /// Parks a put behind the others, from where [`admit`](Self::admit) takes it.
    fn queue_up(
        &mut self,
        putter: Putter,
        target: Result<QueueId>,
        posts: &[Post<'_>],
        timeout: Option<Duration>,
    ) -> Result<()> {
        let caller = putter.caller;
        // Every post is looked at even if one is bad, because a put always takes over its loans.
        let (mut letters, mut target) = (VecDeque::with_capacity(posts.len()), target);
        for post in posts {
            match self.check_post(caller.client, post) {
                Ok(mut letter) => {
                    letter.message.ask_for_receipt(caller.client, post);
                    letters.push_back(letter);
                }
                Err(error) => target = target.and(Err(error)),
            }
        }
        let bytes = letters.iter().map(|letter| letter.message.cost() as usize).sum();
        let parked = target.and_then(|id| {
            self.state.queues[id].check_open()?;
            letters.iter().try_for_each(|letter| self.check_size(id, &letter.message))?;
            self.park(caller, Awaits::Room(id), timeout, bytes).map(|()| id)
        });
        match parked {
            Ok(id) => {
                self.close_direct_ring_for_put(id);
                let putters = &mut self.state.queues[id].putters;
                // A second part that is sent too soon must not pass the first.
                let is_ahead = |other: &&Putter| other.part.is_some() && !other.letters.is_empty();
                let position = match putter.part {
                    Some(_) if !letters.is_empty() => putters.iter().take_while(is_ahead).count(),
                    _ => putters.len(),
                };
                putters.insert(position, Putter { letters, ..putter });
                self.stir(id);
                Ok(())
            }
            Err(error) => {
                self.drop_letters(letters);
                Err(error)
            }
        }
    }

    #[inline(always)]
    pub(crate) fn check_post(&mut self, client: ClientId, post: &Post<'_>) -> Result<Letter> {
        let object = match post.payload {
            Payload::Block(block) => Some(self.object_held_by(client, block.handle)?),
            Payload::Bytes(_) => None,
        };
        let loan = object.filter(|&id| self.state.objects[id].writer == Some(client));
        let was_loan = loan.is_some_and(|id| !self.state.objects[id].sent);
        let message = self.compose(post, object, loan.is_some());
        if let Ok(message) = &message {
            message.for_each_hold(|held| self.retain(held));
        }
        if let Some(id) = loan.filter(|_| !post.keep) {
            self.release(client, Held::Object(id));
        }
        let mut message = message?;
        message.payer = self.payer(client);
        Ok(Letter { message, delay: post.delay, was_loan })
    }

    #[inline(always)]
    fn compose(
        &mut self,
        post: &Post<'_>,
        object: Option<ObjectId>,
        is_loan: bool,
    ) -> Result<Message> {
        let (headers, len) = (post.headers.encoded().len(), post.size());
        if headers > MAX_HEADERS_BYTES {
            return Err(error!(
                Limit,
                "headers of {headers} bytes are over the limit of {MAX_HEADERS_BYTES}"
            ));
        }
        let mut refs = Vec::new();
        for &handle in &post.refs {
            refs.push(self.find_public(handle)?);
        }
        let mut message = self.spent.reuse(post, refs);
        match (object, post.payload) {
            (Some(id), _) => {
                self.extent_of(id, 0, len)?;
                if is_loan && !std::mem::replace(&mut self.state.objects[id].sent, true) {
                    self.resize(id, len);
                }
                message.body = Body::Object { id, len };
            }
            (None, Payload::Bytes(bytes)) if bytes.len() <= MAX_CHUNK_BYTES => {
                message.set_inline(bytes);
            }
            (None, _) => {
                return Err(error!(
                    Limit,
                    "a payload of {len} bytes is over the limit of {MAX_CHUNK_BYTES} for a frame; write it into a loan"
                ));
            }
        }
        Ok(message)
    }

    fn check_size(&self, id: QueueId, message: &Message) -> Result<()> {
        let (queue, size) = (&self.state.queues[id], message.size());
        if let Some(max) = queue.rules.max_bytes.filter(|&max| size > max) {
            return Err(error!(
                TooLarge,
                "a payload of {size} bytes is over the max_bytes of {queue}, which is {max}; split it, or use a larger queue"
            ));
        }
        self.check_storable(id, message)?;
        if message.weight() > MAX_INLINE_BYTES {
            self.cost_of_blocks(&[message.weight() as u64])?;
        }
        Ok(())
    }

    pub(super) fn drop_letters(&mut self, letters: VecDeque<Letter>) {
        for letter in letters {
            letter.message.for_each_hold(|held| self.let_go(held));
        }
    }

    /// Lets waiting puts in, in order, for as long as there is room and memory.
    pub(crate) fn admit(&mut self, id: QueueId) {
        while !self.awaits_turn(id)
            && let Some(putter) = self.state.queues[id].putters.front()
        {
            let (caller, position) = (putter.caller, putter.accepted.unwrap_or(0));
            let Some(size) = putter.letters.front().map(|letter| letter.message.size()) else {
                self.finish_putter(id, None);
                continue;
            };
            if self.batch_awaits_credit(id) || self.publisher_lacks_memory(id) {
                return;
            }
            if !self.make_room(id, size) {
                self.leave_line(caller);
                if self.state.queues[id].rules.when_full != WhenFull::Refuse {
                    return;
                }
                self.fail(caller, &self.state.queues[id].full());
                continue;
            }
            if let Err(error) = self.check_letter(caller.client, id) {
                self.fail(caller, &error);
                continue;
            }
            let Some(letter) = self.pop_affordable_letter(id, caller) else { return };
            if self.state.queues[id].rules.durable {
                self.stage(id, caller, position, letter);
            } else {
                self.accept(id, letter);
            }
            if self.state.queues[id].putters.front().is_some_and(|putter| putter.letters.is_empty())
            {
                self.finish_putter(id, Some(size));
            }
        }
    }

    /// Whether the first putter is a batch that must let puts on credit arrive before it begins.
    /// They cannot be held back, so they would land in the middle if the batch had to wait for
    /// room.
    fn batch_awaits_credit(&mut self, id: QueueId) -> bool {
        let putter = &self.state.queues[id].putters[0];
        if putter.accepted != Some(0) || putter.letters.len() < 2 || self.is_overdue(putter.caller)
        {
            return false;
        }
        self.take_back_credits(id);
        !self.state.queues[id].credits.is_empty()
    }

    /// Whether a message may go in, once unused credit is back and all takes are counted.
    pub(super) fn make_room(&mut self, id: QueueId, size: u64) -> bool {
        let is_full = |queue: &Queue, reserved| {
            queue.bounds_puts() && queue.can_ever_hold(size) && !queue.has_room(reserved, size)
        };
        while let reserved = self.state.queues[id].reserved
            && let Some(outlet) = self.find_laggard(id, |queue| is_full(queue, reserved))
        {
            self.settle_front(id);
            self.take_back_credits(id);
            if outlet != id {
                self.settle_lanes(outlet, true);
            }
            if is_full(&self.state.queues[outlet], self.state.queues[id].reserved) {
                return false;
            }
        }
        true
    }

    /// Whether a topic's first putter waits for memory, and must go on waiting. That is quicker to
    /// find out than whether each subscription has room.
    fn publisher_lacks_memory(&mut self, id: QueueId) -> bool {
        let queue = &self.state.queues[id];
        if self.state.memory.line.is_empty() || queue.subscribers().is_none() {
            return false;
        }
        let Putter { caller, letters, .. } = &queue.putters[0];
        self.keeps_waiting(*caller, self.cost_of_put(id, &letters[0].message).0)
    }

    /// The memory that a message needs to go in, and the size of the block for a payload that came
    /// in a frame and is large.
    fn cost_of_put(&self, id: QueueId, message: &Message) -> (u64, Option<u64>) {
        let spilled =
            Some(message.inline_len() as u64).filter(|&len| len > MAX_INLINE_BYTES as u64);
        let books = (message.cost() - spilled.unwrap_or(0)) * self.state.queues[id].copies();
        let blocks = self.cost_of_blocks(spilled.as_slice()).unwrap_or(self.state.memory.budget);
        (books + blocks, spilled)
    }

    /// The first putter's next letter, with a block if its payload came in a frame and is large.
    fn pop_affordable_letter(&mut self, id: QueueId, caller: Caller) -> Option<Letter> {
        let Letter { message, was_loan, .. } =
            self.state.queues[id].putters.front()?.letters.front()?;
        let mut blocks = Vec::new();
        if !was_loan {
            let (cost, spilled) = self.cost_of_put(id, message);
            let Some(obtained) = self.obtain(caller, Some(id), cost, spilled.as_slice()) else {
                self.join_line(caller, Some(id), cost, Vec::new());
                return None;
            };
            self.leave_line(caller);
            blocks = obtained;
        }
        if !self.use_permit(id) {
            blocks.into_iter().for_each(|block| self.free_object(block));
            self.fail(caller, &error!(Cancelled, "the put was withdrawn"));
            return None;
        }
        let putter = self.state.queues[id].putters.front_mut()?;
        putter.accepted = putter.accepted.map(|accepted| accepted + 1);
        let mut letter = putter.letters.pop_front()?;
        if let (&[id], Body::Inline(bytes)) = (blocks.as_slice(), &letter.message.body) {
            let len = bytes.len() as u64;
            self.resize(id, len);
            self.state.memory.accounts.charge_object(letter.message.payer, id, len);
            self.retain(Held::Object(id));
            self.host.write_arena(self.block(id).offset, bytes);
            letter.message.body = Body::Object { id, len };
        }
        Some(letter)
    }

    /// Commits the first putter to one more message, unless it has been withdrawn.
    fn use_permit(&mut self, id: QueueId) -> bool {
        let Queue { putters, rules, .. } = &mut self.state.queues[id];
        let Some(Putter { caller, permit: Some((word, count)), .. }) = putters.front_mut() else {
            return true;
        };
        let next = permit::after_one(*count, rules.durable);
        self.host.advance_permit(caller.client, *word, std::mem::replace(count, next), next)
    }

    /// Answers the first putter, all of whose letters are in. `size` is that of its last.
    fn finish_putter(&mut self, id: QueueId, size: Option<u64>) {
        let Some(Putter { caller, accepted, or_direct, part, .. }) =
            self.state.queues[id].putters.pop_front()
        else {
            return;
        };
        self.unpark(caller);
        if let Some(part) = part {
            self.pass_turn(id, caller.client, part);
        }
        if !or_direct {
            self.state.queues[id].habit.interrupt();
        }
        if self.state.queues[id].rules.durable {
            return self.answer_after_sync(caller, Answer::Done(accepted.unwrap_or(0)));
        }
        if let (Some(size), None) = (size, accepted) {
            // Before the answer, so that the next put finds it.
            self.extend_credit(id, caller.client, size);
        }
        self.reply_done(caller, accepted.unwrap_or(0));
    }

    /// Ends a parked put. A batch that only ran out of time or room is told how far it got.
    pub(crate) fn withdraw_putter(&mut self, id: QueueId, caller: Caller, error: &Error) {
        let putters = &mut self.state.queues[id].putters;
        let position = putters.iter().position(|putter| putter.caller == caller);
        let Some(putter) = position.and_then(|position| putters.remove(position)) else { return };
        let is_opening = putter.part.is_some() && putter.letters.is_empty();
        self.drop_letters(putter.letters);
        self.end_turn(id, caller.client, putter.part);
        self.stir(id);
        match putter.accepted {
            // The opening of a turn has no messages, so a count would look like success.
            Some(0) if is_opening => self.reply_failure(caller, error),
            Some(0) if error.kind() == ErrorKind::Full => self.reply_done(caller, 0),
            Some(accepted) if error.kind() == ErrorKind::Full => {
                self.answer_for(id, caller, Answer::Done(accepted));
            }
            Some(accepted @ 1..) => {
                let error = error.clone().with_count(accepted as usize);
                self.answer_for(id, caller, Answer::from(&error));
            }
            _ => self.reply_failure(caller, error),
        }
    }

    /// Takes a letter into a queue, or into every subscription of a topic.
    #[inline(always)]
    fn accept(&mut self, id: QueueId, Letter { message, delay, .. }: Letter) {
        match self.state.queues[id].subscribers() {
            None => self.enqueue(id, message, delay),
            Some(_) => self.fan_out(id, message, delay),
        }
    }

    fn fan_out(&mut self, id: QueueId, message: Message, delay: Duration) {
        for subscriber in self.subscribers_of(id) {
            if self.subscriber_takes(subscriber, message.size()) {
                message.for_each_hold(|held| self.retain(held));
                self.enqueue(subscriber, message.clone(), delay);
            }
        }
        self.state.queues[id].totals.put += 1;
        message.for_each_hold(|held| self.let_go(held));
        self.stir(id);
    }

    /// Whether a subscription wants a message. If it only has no room, that counts as a drop.
    fn subscriber_takes(&mut self, id: QueueId, size: u64) -> bool {
        let refuses = |broker: &Self| {
            let queue = &broker.state.queues[id];
            !queue.can_ever_hold(size)
                || (queue.rules.when_full == WhenFull::Refuse
                    && !queue.has_room(Load::default(), size))
        };
        if self.state.queues[id].phase != Phase::Open {
            return false;
        }
        if refuses(self) {
            self.settle_lanes(id, false);
        }
        let refused = refuses(self);
        self.state.queues[id].totals.dropped += u64::from(refused);
        !refused
    }

    /// Adds a message to a queue whatever its bounds, after which a queue that drops does so.
    #[inline(always)]
    pub(crate) fn enqueue(&mut self, id: QueueId, mut message: Message, delay: Duration) {
        self.close_direct_ring_for_put(id);
        message.serial = self.state.next_serial();
        let Queue { rules, habit, .. } = &mut self.state.queues[id];
        habit.note_message(message.is_plain() && delay.is_zero(), message.size());
        message.inherit_ttl(rules.ttl);
        debug_assert!(rules.durable || message.key().is_none(), "no move leaves the disk");
        if rules.durable {
            self.store_transfer(id, &mut message, delay);
        }
        self.lodge(id, message, delay);
    }

    /// [`enqueue`](Self::enqueue) for a message that has its serial, and that the disk knows of.
    #[inline(always)]
    pub(crate) fn lodge(&mut self, id: QueueId, mut message: Message, delay: Duration) {
        let (serial, now) = (message.serial, self.state.now);
        let queue = &mut self.state.queues[id];
        message.id = serial;
        message.segment = queue.segments.last();
        queue.totals.put += 1;
        self.state.memory.charge_message(&message);
        if delay.is_zero() {
            queue.push(message, serial, now);
        } else {
            queue.push_delayed(message, serial, now + delay);
        }
        if queue.rules.when_full == WhenFull::DropOldest {
            self.drop_excess(id);
        }
        self.stir(id);
    }

    /// Messages on offer are as good as gone. Dropping them could keep a consumer from ever winning
    /// one.
    fn drop_excess(&mut self, id: QueueId) {
        loop {
            let queue = &mut self.state.queues[id];
            let offers = || queue.lanes.iter().flat_map(|lane| &lane.offers);
            let items = queue.load.items - offers().count() as u64;
            let bytes = queue.load.bytes - offers().map(|(_, message)| message.size()).sum::<u64>();
            let is_over =
                queue.rules.max_items.is_some_and(|max| items > max) || !queue.can_ever_hold(bytes);
            if !is_over || items <= queue.wanted() {
                return;
            }
            let Some(oldest) = queue.pop_oldest() else { return };
            queue.totals.dropped += 1;
            self.discard(oldest);
        }
    }
}
