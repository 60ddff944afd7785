//! Gets of every kind, the taking of offers, and the ends of claims.

use brokerd_protocol::{Get, Handle, Request, Until};

use super::Family;
use super::producing::{is_swamped, stream_to, take_put_ticket};
use crate::ClientId;
use crate::ids::Caller;
use crate::simulation::actor::{Kind, Parcel, Purpose};
use crate::simulation::world::World;

pub const ALL: Family = &[
    (12, get),
    (8, consume),
    (8, relay),
    (30, take),
    (12, acknowledge),
    (8, give_up),
    (1, extend),
];

/// A get as this client always makes it.
fn usual(world: &World, client: ClientId, queue: Handle) -> Get {
    let actor = &world.actors[&client];
    let (claim, cursor) = (actor.number.is_multiple_of(2), actor.cursors.get(&queue).copied());
    Get { queue, claim, cursor, ..Get::default() }
}

fn get(world: &mut World, client: ClientId) -> Option<()> {
    let queue = world.held(client, &[Kind::Queue])?;
    let usual = Some(usual(world, client, queue))
        .filter(|_| world.actors[&client].unanswered.len() < 16)?;
    let dice = &mut world.dice;
    let batches = [Until::Linger, Until::FullOrEnd, Until::Full];
    let get = Get {
        queue,
        timeout: dice.timeout(),
        claim: !dice.one_in(3),
        count: dice.rarely(2, &[2, 3, 5, 12]),
        until: dice.rarely(3, &batches).unwrap_or_default(),
        linger: dice.duration(),
        deadline: dice.rare_duration(3),
        cursor: usual.cursor.filter(|_| !dice.one_in(8)),
    };
    world.ask(client, Purpose::Messages(queue), Request::Get(get));
    Some(())
}

fn consume(world: &mut World, client: ClientId) -> Option<()> {
    world.held(client, &[Kind::Queue]).map(|queue| consume_from(world, client, queue))
}

/// Streams through one queue for long enough to earn credit and a direct ring.
fn relay(world: &mut World, client: ClientId) -> Option<()> {
    let queue = world.held(client, &[Kind::Queue]).filter(|_| !is_swamped(world, client))?;
    for _ in 0..2 {
        stream_to(world, client, queue);
        take_put_ticket(world, client);
        world.turn();
        consume_from(world, client, queue);
    }
    Some(())
}

/// A loop of gets, each of which first looks at what is on offer.
fn consume_from(world: &mut World, client: ClientId, queue: Handle) {
    let purpose = Purpose::Messages(queue);
    for _ in 0..world.dice.below(10) {
        let is_waiting = world.actors[&client].unanswered.values().any(|other| *other == purpose);
        if take(world, client).or_else(|| super::direct::take(world, client)).is_none()
            && !is_waiting
        {
            let (count, timeout) = (world.dice.rarely(6, &[4]), world.dice.timeout());
            let get = Get { count, timeout, ..usual(world, client, queue) };
            world.ask(client, purpose, Request::Get(get));
            world.turn();
        }
    }
}

/// Tries for the tickets of a lane, which may have been taken back long ago.
pub fn take(world: &mut World, client: ClientId) -> Option<()> {
    let lanes = &mut world.actors.get_mut(&client)?.lanes;
    let (&id, lane) =
        world.dice.pick(lanes.iter_mut().filter(|(_, lane)| !lane.offers.is_empty()))?;
    let len = lane.offers.len();
    if !world.broker.host.take(client, lane.offers[0].ticket?, len) {
        lanes.remove(&id);
        return None;
    }
    let parcels: Vec<Parcel> = lane.offers.drain(..len).collect();
    world.trace(format_args!("{client:?} takes {len} of #{id}"));
    if parcels.iter().any(|parcel| parcel.report) {
        world.tell(client, Request::Took { lane: id });
    }
    for parcel in parcels {
        if world.drive.is_none() {
            world.model.take(Caller { client, id }, parcel.tag);
        }
        if let Some(handle) = parcel.exclusive.filter(|_| parcel.claim == 0) {
            assert_has_no_other_reader(world, handle);
        }
        world.actor(client).adopt(parcel);
    }
    Some(())
}

/// Whoever gets a block that is not shared may write to it.
pub fn assert_has_no_other_reader(world: &World, handle: Handle) {
    for (client, actor) in &world.actors {
        let is_reader = actor.holds.iter().any(|hold| hold.block.handle == handle);
        assert!(!is_reader, "{handle} is given away while {client:?} reads it");
    }
}

/// Ends one of the client's claims, with or without asking for an answer.
fn settle(
    world: &mut World,
    client: ClientId,
    request: impl FnOnce(u64) -> Request<'static>,
) -> Option<()> {
    let index = world.dice.index(world.actors[&client].claims.len())?;
    let request = request(world.actor(client).claims.remove(index));
    if world.dice.one_in(2) {
        world.tell(client, request);
    } else {
        world.ask(client, Purpose::Nothing, request);
    }
    Some(())
}

fn acknowledge(world: &mut World, client: ClientId) -> Option<()> {
    let as_get = world.dice.one_in(5);
    let acks = 0..=world.dice.below(4);
    acks.filter_map(|_| settle(world, client, |claim| Request::Ack { claim, as_get })).last()
}

fn give_up(world: &mut World, client: ClientId) -> Option<()> {
    let (way, delay) = (world.dice.below(4), world.dice.rare_duration(3).unwrap_or_default());
    settle(world, client, |claim| match way {
        0 => Request::Reject { claim, reason: "it is bad" },
        1 => Request::ReleaseClaim { claim },
        _ => Request::Retry { claim, delay, reason: "" },
    })
}

fn extend(world: &mut World, client: ClientId) -> Option<()> {
    let claim = *world.dice.pick(&world.actors[&client].claims)?;
    let deadline = world.dice.duration();
    world.ask(client, Purpose::Nothing, Request::Extend { claim, deadline });
    Some(())
}
