//! Queues, of which topics, subscriptions and workers' inboxes are kinds.
//!
//! Messages come in through [puts] and on [credit], and go out through [gets], as [offers] and
//! [claims], or past the broker through [direct] rings.
//!
//! Whatever changes a queue marks it *dirty*. The next flush lets each dirty queue do all that has
//! become possible, so a run of puts is delivered in one go.

#[cfg(any(test, feature = "simulation"))]
mod audit;
mod backlog;
mod batches;
mod changes;
mod claims;
mod copies;
mod credit;
mod declared;
mod direct;
mod drafts;
mod durable;
mod ending;
mod errands;
mod gets;
mod handover;
mod history;
mod lanes;
mod messages;
mod offers;
mod opening;
mod peeks;
mod puts;
mod queue;
mod reports;
mod rules;
mod segments;
mod spilling;
mod topics;
mod waiting;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;

use brokerd_log::Phase;
use brokerd_protocol::{Error, Event, Fate};
use serde::{Deserialize, Serialize};

pub use self::claims::Outcome;
use self::copies::Lack;
pub use self::declared::check_declaration;
#[cfg(any(test, feature = "simulation"))]
pub use self::direct::message_of;
use self::direct::{Places, may_use_rings};
use self::durable::Disk;
pub use self::durable::{Answer, Restorer};
pub use self::lanes::Lanes;
pub use self::opening::max_queues;
use self::queue::{Claim, Queue, Role};
pub use self::rules::Rules;
pub use self::waiting::{Part, PutTerms};
use crate::Result;
use crate::by_client::ByClient;
use crate::clients::Awaits;
use crate::ids::{Caller, ClientId, Held, QueueId};
use crate::lookup::Lookup;
use crate::objects::{Context, Message, Objects, Urgency};
use crate::random::Random;
use crate::table::Table;
use crate::time::{Time, Timer};

#[derive(Default, Serialize, Deserialize)]
pub struct Queues {
    table: Table<QueueId, Queue>,
    /// A name holds its queue, and a group's name its subscription. A topic's does not, since a
    /// topic keeps nothing.
    names: BTreeMap<String, QueueId>,
    topics: BTreeMap<String, QueueId>,
    groups: BTreeMap<(QueueId, String), QueueId>,
    declared: BTreeMap<String, Rules>,
    users: ByClient<User>,
    dirty: VecDeque<QueueId>,
    /// Where things have been handed out ahead, so that taking them back visits nothing else.
    with_lanes: BTreeSet<QueueId>,
    with_credit: BTreeSet<QueueId>,
    /// Those that wait for something to come from the spill file, or to go there.
    awaiting_disk: BTreeSet<QueueId>,
    /// The copies that are not whole yet.
    lacks: BTreeMap<QueueId, Lack>,
    rings: Places,
    disk: Disk,
    seeds: Random,
}

/// What one client has here.
#[derive(Default, Serialize, Deserialize)]
struct User {
    /// By their numbers.
    claims: Lookup<u64, Claim>,
    producers: BTreeMap<u64, QueueId>,
    credit_on: BTreeSet<QueueId>,
    /// The queues at whose direct rings it has a seat.
    rings: BTreeSet<QueueId>,
}

impl Queues {
    /// The arena has the last `places` places for direct rings.
    pub fn new(seed: u64, places: usize) -> Self {
        Self { seeds: Random(seed), rings: Places::new(places), ..Self::default() }
    }

    pub fn add_client(&mut self, client: ClientId) {
        self.users.insert(client, User::default());
    }

    /// Passes the work of a client that has hung up on to others. Its requests must have been
    /// cancelled. Says whether it may still be writing to a direct ring.
    pub fn disconnect(&mut self, cx: &mut Context, client: ClientId) -> bool {
        self.close_rings_of(cx, client);
        self.close_lanes_of(cx, client);
        self.drop_credit_of(cx, client);
        self.fail_claims_of(cx, client);
        self.lose_producers_of(cx, client);
        self.rings.awaits(client)
    }

    /// Forgets a client whose mappings are gone.
    pub fn remove_client(&mut self, client: ClientId) {
        self.rings.release(client, |_| true);
        self.rings.former_users.remove(&client);
        self.users.remove(client);
    }

    #[inline]
    fn mark_dirty(&mut self, id: QueueId) {
        if !mem::replace(&mut self.table[id].is_dirty, true) {
            self.dirty.push_back(id);
        }
    }

    /// Something outside this part has changed, which may let a queue's waiting requests go on.
    pub fn recheck(&mut self, id: QueueId) {
        self.mark_dirty(id);
    }

    /// For [`Timer::Queue`].
    pub fn wake(&mut self, id: QueueId) {
        self.table[id].wake_at = None;
        self.mark_dirty(id);
    }

    fn wake_by(&mut self, cx: &mut Context, id: QueueId, due: Time) {
        cx.env.clock.plan_by(&mut self.table[id].wake_at, due, Timer::Queue(id));
    }

    /// Lets one dirty queue do all that it can. False if there is none.
    #[inline]
    pub fn advance(&mut self, cx: &mut Context) -> bool {
        let Some(id) = self.dirty.pop_front() else { return false };
        if self.table.get(id).is_some() {
            self.advance_queue(cx, id);
        }
        true
    }

    /// A step that may enable an earlier one marks the queue dirty again.
    fn advance_queue(&mut self, cx: &mut Context, id: QueueId) {
        self.poll_takes(cx, id);
        self.pass_time(cx, id);
        self.table[id].is_dirty = false;

        if !self.defers_puts(cx, id) {
            self.admit_puts(cx, id);
        }
        self.recall_ahead(cx, id);
        self.run_errands(cx, id);
        self.close_spent_ring(cx, id);
        self.pass_marks(cx, id);
        self.consider_ring(cx, id);
        self.feed_ring(cx, id);
        self.adjust_gate(cx, id);
        self.serve_gets(cx, id);
        self.top_up_credit(cx, id);
        self.serve_joins(cx, id);
        self.watch_ring(cx, id);
        self.review_deadlines(cx, id);
        self.spill_backlog(cx, id);

        let Queue { messages, direct, .. } = &self.table[id];
        let dues = messages.next_due(cx.env.now()).into_iter().chain(direct.first_expiry());
        if let Some(due) = dues.min() {
            self.wake_by(cx, id, due);
        }
        if let Some(topic) = self.table[id].topic().filter(|&it| self.table[it].puts.awaits_room())
        {
            self.mark_dirty(topic);
        }
    }

    /// Whether anyone waits for the room or the memory that a take would free.
    fn awaits_takes(&self, objects: &Objects, id: QueueId) -> bool {
        let queue = &self.table[id];
        !queue.puts.waiting.is_empty()
            || objects.is_short()
            || queue.topic().is_some_and(|topic| !self.table[topic].puts.waiting.is_empty())
    }

    /// Makes delayed messages ready, and drops those that have outlived their time to live.
    fn pass_time(&mut self, cx: &mut Context, id: QueueId) {
        let now = cx.env.now();
        while let Some(mut message) = self.table[id].messages.pop_delayed(now) {
            message.serial = cx.env.clock.next_serial();
            self.store_move(cx, id, &message, None);
            self.close_ring_if_ranked(cx, id);
            self.table[id].messages.push(message);
        }
        self.close_ring_if_expired(cx, id);
        self.drop_expired(cx, id);
    }

    #[inline]
    fn drop_expired(&mut self, cx: &mut Context, id: QueueId) {
        while let Some(message) = self.table[id].messages.pop_expired(cx.env.now()) {
            self.table[id].totals.expired += 1;
            self.discard(cx, message, Fate::Dropped);
        }
    }

    /// The end of a message that a queue had accepted.
    #[inline]
    fn discard(&mut self, cx: &mut Context, mut message: Message, fate: Fate) {
        if message.extras.is_some() {
            send_receipt(cx, &mut message, fate);
            self.store_end(cx, &message);
        }
        cx.objects.discard(message);
    }

    /// Ends a request that waits on a queue.
    pub fn fail(&mut self, cx: &mut Context, caller: Caller, error: &Error) {
        match cx.env.clients.awaits(caller) {
            Some(Awaits::Room(id)) => return self.withdraw_put(cx, id, caller, error),
            Some(Awaits::Messages(id)) => {
                self.table[id].gets.waiting.remove(caller);
                self.drop_errand(id, caller);
            }
            Some(Awaits::Join(id)) => self.table[id].joins.retain(|join| join.caller != caller),
            Some(Awaits::Producers(id)) => {
                self.table[id].producers.at_barrier.retain(|_, other| *other != caller);
            }
            Some(Awaits::Disk(_)) => {}
            _ => return,
        }
        cx.env.fail(caller, error);
    }

    /// Whether the consumers of a queue that `client` wants memory for have nothing to go on with.
    pub fn is_starved(&mut self, id: QueueId, client: ClientId) -> bool {
        // Those who wait for another's batch to end must leave it the memory to do so.
        self.table[id].puts.turn.is_none_or(|turn| turn.client == client)
            && self.find_target(id, |target| !target.is_starved()).is_none()
    }

    pub fn urgency(&mut self, objects: &Objects, id: QueueId, by: ClientId, cost: u64) -> Urgency {
        let is_deep = |target: &Queue| target.backlog_cost() + cost > objects.budget() / 32;
        // The first test spares a topic the search through its subscriptions.
        if !objects.fits(cost) {
            Urgency::Deep
        } else if self.is_starved(id, by) {
            Urgency::Starved
        } else if !objects.waitlist().is_empty() && self.find_target(id, is_deep).is_none() {
            Urgency::Shallow
        } else {
            Urgency::Deep
        }
    }

    /// Takes back all memory that was handed out ahead, and counts what consumers have taken.
    pub fn reclaim(&mut self, cx: &mut Context) {
        match cx.objects.can_spill(cx.env.now(), 1) {
            // What is on offer in a ring cannot spill.
            true => self.close_rings(cx),
            false => self.close_stocked_rings(cx),
        }
        cx.objects.take_back_all_spares(&mut cx.env);
        self.with_credit.clone().into_iter().for_each(|id| self.take_back_credit_on(cx, id));
        self.poll_all_takes(cx);
    }

    /// A request has begun to wait for memory, so takes from rings must be reported from now on.
    pub fn await_takes(&mut self) {
        self.rings.queues().collect::<Vec<_>>().into_iter().for_each(|id| self.mark_dirty(id));
    }

    /// [Reclaims](Self::reclaim) memory, and takes back every offer.
    pub fn take_back_all(&mut self, cx: &mut Context) {
        self.reclaim(cx);
        self.close_rings(cx);
        self.with_lanes.clone().into_iter().for_each(|id| self.close_lane(cx, id));
    }

    /// Ends all that a client expects of its shared words, after [`Self::take_back_all`].
    pub fn leave_rings(&mut self, cx: &mut Context, client: ClientId) {
        self.drop_credit_of(cx, client);
        self.rings.former_users.extend(may_use_rings(cx, client).then_some(client));
        for (caller, awaits) in cx.env.clients.parked_by(client) {
            match awaits {
                Awaits::Room(id) => self.void_permit(cx, id, caller),
                Awaits::Messages(id)
                    if self.table[id].errands.iter().all(|it| it.caller != caller) =>
                {
                    self.table[id].gets.waiting.remove(caller);
                    cx.env.offer_nothing(caller);
                }
                _ => {}
            }
        }
    }

    /// Refuses `cost` more bytes to a client at its quota, counting only what is really in use.
    pub fn check_quota(&mut self, cx: &mut Context, client: ClientId, cost: u64) -> Result<()> {
        cx.objects.check_quota(client, cost).or_else(|_| {
            let (clients, uid) = (cx.env.clients.all(), cx.env.clients[client].peer.uid);
            let of_user = clients.iter().filter(|(_, other)| other.peer.uid == uid);
            for other in of_user.map(|(id, _)| id).collect::<Vec<_>>() {
                cx.objects.take_back_spares(&mut cx.env, other);
                let queues = self.users[other].credit_on.clone();
                queues.into_iter().for_each(|id| self.take_back_credit(cx, id, other));
            }
            self.poll_all_takes(cx);
            cx.objects.check_quota(client, cost)
        })
    }

    /// Takes back what has not been used since the last call. Says whether more may follow.
    pub fn tidy(&mut self, cx: &mut Context) -> bool {
        self.retry_declared_durability(cx);
        self.poll_all_takes(cx);
        self.close_idle_rings(cx);
        self.with_credit.clone().into_iter().for_each(|id| self.end_idle_credit(cx, id));
        !self.with_credit.is_empty() || self.has_rings() || !self.dirty.is_empty()
    }

    pub fn ids(&self) -> impl Iterator<Item = QueueId> {
        self.table.iter().map(|(id, _)| id)
    }

    pub fn is_anonymous(&self, id: QueueId) -> bool {
        self.table[id].is_anonymous()
    }

    pub fn is_open(&self, id: QueueId) -> bool {
        self.table[id].phase == Phase::Open
    }

    /// The messages in a queue that no consumer is known to have taken.
    pub fn messages(&self, id: QueueId) -> impl Iterator<Item = &Message> {
        self.table[id].unclaimed()
    }

    /// The queues and references that a queue keeps alive.
    pub fn holds_of(&self, id: QueueId) -> impl Iterator<Item = Held> {
        let contained = self.messages(id).flat_map(Message::refs).copied();
        let bundled = self.table[id].messages.bundles().flat_map(|it| &it.holds).copied();
        contained.chain(bundled).chain(self.table[id].dead_letters.map(Held::Queue))
    }
}

/// Tells a message's producer how it has left its queue, if that was asked for.
fn send_receipt(cx: &mut Context, message: &mut Message, fate: Fate) {
    let Some(mut owed) = message.receipt() else { return };
    // Whoever drops dead letters has dealt with them.
    let fate = if owed.is_dead_letter && fate == Fate::Dropped { Fate::Done } else { fate };
    owed.is_dead_letter = owed.follows && fate == Fate::DeadLettered;
    message.extras_mut().receipt = owed.is_dead_letter.then_some(owed);
    if cx.env.clients.is_connected(owed.producer) {
        cx.env.host.send(owed.producer, 0, &Event::Receipt { receipt: owed.number, fate });
    }
}
