//! Recomputes from scratch all that the broker keeps count of.

use std::collections::{BTreeMap, BTreeSet};

use brokerd_protocol::Request;
use brokerd_protocol::wire::PREFIX_BYTES;

use super::actor::Life;
use super::world::World;
use crate::State;
use crate::holds::Held;
use crate::memory::{OBJECT_COST, QUEUE_COST};
use crate::message::Message;
use crate::queue::{Load, Phase, Role};
use crate::table::ObjectId;
use crate::time::Timer;

/// What holds after every call into the broker.
pub const CHECKS: &[fn(&World)] = &[
    holds,
    topics,
    loads,
    books,
    arena,
    views,
    credits,
    lanes,
    direct_rings,
    waits,
    answers,
    scheduler,
];

/// Every message that counts against the budget.
fn accepted(state: &State) -> impl Iterator<Item = &Message> {
    let claims = state.clients.iter().flat_map(|(_, client)| client.claims.iter());
    let queued = state.queues.iter().flat_map(|(_, queue)| queue.messages());
    let stored = state.refs.values().chain(state.scheduler.arguments());
    let stored = stored.chain(state.disk.staged().map(|(_, message)| message));
    queued.chain(claims.map(|(_, claim)| &claim.message)).chain(stored)
}

/// Each block that is loaned ahead, and its size.
fn spares(state: &State) -> impl Iterator<Item = (ObjectId, u64)> {
    let stocks = state.clients.iter().flat_map(|(_, client)| &client.stocks);
    stocks.flat_map(|(&size, stock)| stock.spares.iter().map(move |&id| (id, size)))
}

/// One entry for each hold that there is.
fn all_holds(state: &State) -> Vec<Held> {
    let mut holds = Vec::new();
    accepted(state).for_each(|message| message.for_each_hold(|held| holds.push(held)));
    holds.extend(state.refs.holds().chain(state.scheduler.holds()).chain(state.disk.holds()));
    holds
        .extend(state.queue_names.values().chain(state.groups.values()).map(|&id| Held::Queue(id)));
    holds.extend(state.clients.iter().flat_map(|(_, client)| client.holds.keys()));
    for (_, queue) in state.queues.iter() {
        let letters = queue.putters.iter().flat_map(|putter| &putter.letters);
        letters.for_each(|letter| letter.message.for_each_hold(|held| holds.push(held)));
        holds.extend(queue.topic().into_iter().chain(queue.dead_letters).map(Held::Queue));
    }
    holds
}

fn holds(world: &World) {
    let state = &world.broker.state;
    let mut counts = BTreeMap::<Held, u64>::new();
    all_holds(state).into_iter().for_each(|held| *counts.entry(held).or_default() += 1);
    let spares: BTreeSet<ObjectId> = spares(state).map(|(id, _)| id).collect();
    for (id, object) in state.objects.iter() {
        assert_eq!(object.holds, counts.remove(&Held::Object(id)).unwrap_or(0), "{id:?}");
        assert_eq!(object.holds == 0, spares.contains(&id), "only spares have no holder: {id:?}");
    }
    for (id, queue) in state.queues.iter() {
        let held = Held::Queue(id);
        let clients = state.clients.iter().filter(|(_, client)| client.holds.contains_key(&held));
        assert_eq!(queue.clients, clients.count() as u64, "{id:?}");
        assert_eq!(queue.holds, counts.remove(&held).unwrap_or(0), "{id:?}");
        assert!(queue.holds > 0 || queue.is_stirred, "{id:?} has leaked");
        assert_eq!(queue.is_stirred, state.stirred.contains(&id), "{id:?}");
    }
    state.refs.audit(state, &mut counts);
    assert!(counts.is_empty(), "{counts:?} are held, but gone");
}

/// Topics and their subscriptions know each other, and each name leads to what bears it.
fn topics(world: &World) {
    let state = &world.broker.state;
    let (mut groups, mut names) = (BTreeMap::new(), BTreeMap::new());
    for (id, queue) in state.queues.iter() {
        match &queue.role {
            Role::Subscription { topic, group } => {
                assert!(state.queues[*topic].subscribers().is_some_and(|it| it.contains(&id)));
                if let Some(group) = group {
                    assert_eq!(groups.insert((*topic, group.clone()), id), None, "{id:?}");
                }
            }
            Role::Topic(subscribers) => {
                assert!(subscribers.iter().all(|&it| state.queues[it].topic() == Some(id)));
                if queue.phase == Phase::Open {
                    assert_eq!(names.insert(queue.name.clone().unwrap(), id), None, "{id:?}");
                }
            }
            Role::Queue | Role::Inbox => {}
        }
    }
    assert_eq!((&groups, &names), (&state.groups, &state.topic_names));
}

fn loads(world: &World) {
    let state = &world.broker.state;
    for (id, queue) in state.queues.iter() {
        let (items, bytes) = (queue.messages().count(), queue.messages().map(Message::size).sum());
        assert_eq!(queue.load, Load { items: items as u64, bytes }, "{id:?}");

        let claims = state.clients.iter().flat_map(|(_, client)| client.claims.iter());
        let claimed: Vec<&Message> = claims
            .filter(|(_, claim)| claim.queue == id)
            .map(|(_, claim)| &claim.message)
            .collect();
        assert_eq!(queue.claimed, claimed.len() as u64, "{id:?}");

        // A wrong count for a later segment shows once that is the first.
        let count = |messages: &mut dyn Iterator<Item = &Message>| {
            messages.filter(|message| message.segment <= queue.segments.passed()).count() as u64
        };
        let offers = queue.lanes.iter().flat_map(|lane| &lane.offers);
        let first = queue.segments.first();
        assert_eq!(first.ready, count(&mut queue.backlog.iter()), "{id:?}");
        assert_eq!(first.delayed, count(&mut queue.delayed.values()), "{id:?}");
        assert_eq!(
            first.offered,
            count(&mut offers.map(|(_, message)| message).chain(&queue.front)),
            "{id:?}"
        );
        assert_eq!(first.claimed, count(&mut claimed.into_iter()), "{id:?}");

        // A subscription also counts what it has missed as dropped, and a topic keeps nothing.
        // Tasks are taken back from an inbox, which is no end.
        let totals = &queue.totals;
        let ended = totals.done + totals.dead_lettered + totals.expired + totals.dropped;
        if queue.topic().is_none()
            && queue.subscribers().is_none()
            && !world.model.unmodelled.contains(&id)
            && (world.drive.is_none() || queue.name.is_some())
        {
            assert_eq!(totals.put, ended + queue.unfinished(), "{id:?} has {totals:?}");
        }
    }
}

fn books(world: &World) {
    let (state, memory) = (&world.broker.state, &world.broker.state.memory);
    let credits = state.queues.iter().flat_map(|(_, queue)| queue.credits.values());
    let direct_rings = state.direct_rings.open().map(|direct| direct.cost());
    let promised: u64 = credits.map(|credit| credit.left * credit.cost).chain(direct_rings).sum();
    assert_eq!(memory.ahead, promised + spares(state).map(|(_, size)| size).sum::<u64>());
    assert!(memory.ahead <= memory.budget / 16, "{} bytes are handed out ahead", memory.ahead);

    let fixed = state.queues.len() as u64 * QUEUE_COST
        + state.objects.len() as u64 * OBJECT_COST
        + state.refs.books()
        + state.scheduler.books();
    assert_eq!(memory.books, fixed + promised + accepted(state).map(Message::cost).sum::<u64>());

    let inline: usize = accepted(state).map(Message::inline_len).sum();
    let stored: u64 = state.objects.iter().map(|(_, object)| object.len).sum();
    assert_eq!(memory.live, inline as u64 + stored);

    let with_clients = state.objects.iter().filter(|&(id, _)| {
        state.clients.iter().any(|(_, client)| client.holds.contains_key(&Held::Object(id)))
    });
    assert_eq!(memory.with_clients, with_clients.map(|(_, object)| object.len).sum::<u64>());
}

fn arena(world: &World) {
    let (state, memory) = (&world.broker.state, &world.broker.state.memory);
    assert!(state.objects.iter().all(|(_, object)| object.len <= object.place.extent.len));
    let places = state.objects.iter().map(|(_, object)| object.place);
    memory.allocator.audit(memory.budget, places, &world.broker.host.trimming);
    assert!(memory.allocator.used() + memory.allocator.warm() <= memory.budget);
}

/// What a client holds exists, and no block changes under its view.
fn views(world: &World) {
    let state = &world.broker.state;
    for (client, actor) in &world.actors {
        for hold in &actor.holds {
            let block = hold.block;
            let extent = match Held::from_handle(block.handle).expect("a handle is well formed") {
                Held::Object(id) => state.objects.get(id).map(|object| Some(object.place.extent)),
                held => world.broker.find_public(held.handle()).ok().map(|_| None),
            };
            let extent = extent.unwrap_or_else(|| panic!("{client:?} has lost {block:?}"));
            if let (Some(view), Some(extent)) = (&hold.view, extent) {
                assert!(
                    block.offset == extent.start && block.len <= extent.len,
                    "{client:?} looks at {block:?}, of which only {extent:?} is kept"
                );
                let is_intact = world.broker.host.bytes(block) == &view[..];
                assert!(is_intact, "{block:?} has changed under the view of {client:?}");
            }
        }
    }
}

fn credits(world: &World) {
    let state = &world.broker.state;
    for (id, queue) in state.queues.iter() {
        let staged =
            || state.disk.staged().filter(|(other, _)| *other == id).map(|(_, it)| it.size());
        let mut reserved = Load { items: staged().count() as u64, bytes: staged().sum() };
        for (client, credit) in &queue.credits {
            reserved.items += credit.left;
            reserved.bytes += credit.left * credit.size.unwrap_or(0);
            assert!(state.clients[*client].credits.contains(&id));
            if !credit.open && world.actors[client].life != Life::Rogue {
                let is_put = |(sender, frame): &&(_, Vec<u8>)| {
                    let (_, request) = Request::decode(&frame[PREFIX_BYTES..]);
                    sender == client && matches!(request, Ok(Request::Put { ticket: Some(_), .. }))
                };
                let on_the_way = world.frames.iter().filter(is_put).count() as u64;
                assert!((1..=on_the_way).contains(&credit.left), "{id:?} awaits no real put");
            }
        }
        assert_eq!(queue.reserved, reserved, "{id:?}");
        assert_eq!(state.with_credits.contains(&id), !queue.credits.is_empty(), "{id:?}");
        assert!(queue.low_on_credit.iter().all(|client| queue.credits.contains_key(client)));
    }
}

fn lanes(world: &World) {
    let state = &world.broker.state;
    let mut listed = BTreeSet::new();
    for (id, queue) in state.queues.iter() {
        assert_eq!(state.with_lanes.contains(&id), !queue.lanes.is_empty(), "{id:?}");
        for lane in &queue.lanes {
            assert!(!lane.ahead || queue.lanes.len() == 1, "a lane ahead has company in {id:?}");
            let tickets = lane.tickets.end().count() - lane.tickets.next().count();
            assert_eq!(tickets, lane.offers.len() as u64, "{id:?}");
            listed.insert((lane.caller.client, lane.caller.id, id));
        }
    }
    for (id, client) in state.clients.iter() {
        assert!(client.lanes.iter().all(|(&lane, &queue)| listed.remove(&(id, lane, queue))));
        assert_eq!(state.with_stocks.contains(&id), !client.stocks.is_empty(), "{id:?}");
    }
    assert!(listed.is_empty(), "their clients do not know of the lanes {listed:?}");
}

/// A queue with a direct ring has no other way out, nor in unless it is a front.
fn direct_rings(world: &World) {
    let state = &world.broker.state;
    let queues = || state.queues.iter().filter_map(|(id, queue)| Some((id, queue.direct?)));
    assert_eq!(queues().count(), state.direct_rings.open().count());
    for (id, key) in queues() {
        let queue = &state.queues[id];
        assert!(
            state.direct_rings.open().any(|direct| (direct.queue, direct.key) == (id, key)),
            "{id:?}"
        );
        assert!(queue.getters.is_empty() && queue.lanes.is_empty() && state.tidy_is_due, "{id:?}");
        if world.broker.front_key(id).is_none() {
            assert!(queue.suits_direct_ring() && queue.unfinished() == 0, "{id:?}");
            assert!(queue.putters.is_empty() && queue.credits.is_empty(), "{id:?}");
        }
        assert!(state.memory.line.is_empty(), "{id:?} keeps memory that is waited for");
    }
}

/// Every timeout has its timer, and no timer has outlived its purpose.
fn waits(world: &World) {
    let state = &world.broker.state;
    let mut timeouts = 0;
    for &(due, timer) in &state.timers {
        match timer {
            Timer::Queue(id) => assert_eq!(state.queues[id].wake_at, Some(due)),
            Timer::Claim(client, claim) => {
                assert!(state.clients[client].claims.contains_key(&claim));
            }
            Timer::Request(caller) => {
                assert_eq!(state.clients[caller.client].waiting[&caller.id].deadline, Some(due));
                timeouts += 1;
            }
            _ => {}
        }
    }
    let waiting = state.clients.iter().flat_map(|(_, client)| client.waiting.values());
    let pending = waiting.filter(|waiting| waiting.deadline.is_some_and(|due| due > state.now));
    assert!(pending.count() <= timeouts, "a timeout has no timer");
}

fn scheduler(world: &World) {
    let (state, host) = (&world.broker.state, &world.broker.host);
    state.scheduler.audit(state, |id| {
        let offers = state.queues[id].lanes.iter().flat_map(|lane| {
            let first = lane.tickets.next();
            let taken = host.count(lane.caller.client, first).saturating_sub(first.count());
            lane.offers.iter().skip(taken as usize).map(|(_, message)| message)
        });
        offers.chain(state.queues[id].backlog.iter()).collect()
    });
}

/// A client that awaits an answer has a request that is parked, or still on its way.
fn answers(world: &World) {
    let is_listening = |life| matches!(life, Life::Running | Life::Stopped);
    for (&client, actor) in world.actors.iter().filter(|(_, actor)| is_listening(actor.life)) {
        let waiting = &world.broker.state.clients[client].waiting;
        let forgotten = actor.unanswered.keys().find(|id| !waiting.contains_key(id));
        let is_heard = world.frames.iter().all(|(sender, _)| *sender != client);
        assert!(forgotten.is_none() || !is_heard, "{client:?} gets no answer to {forgotten:?}");
    }
}
