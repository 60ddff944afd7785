//! Earning a direct ring, and putting and taking there.

use std::time::Duration;

use brokerd_protocol::shared::direct::{Item, TryError};
use brokerd_protocol::{DirectAccess, Get, Payload, Post, Request, Settings};

use super::Family;
use super::consuming::take as take_offer;
use super::producing::{is_swamped, send, take_put_ticket};
use crate::ClientId;
use crate::simulation::actor::{Actor, Kind, Life, Purpose};
use crate::simulation::host::{payload, tag_of};
use crate::simulation::world::World;

pub const ALL: Family =
    &[(1, open), (6, rush), (3, compete), (20, bustle), (15, put), (10, take), (1, leave)];

fn open(world: &mut World, client: ClientId) -> Option<()> {
    let mut settings = Box::new(Settings::new());
    settings.max_items = world.dice.of(&[None, Some(1), Some(2), Some(5), Some(40)]);
    let name = world.dice.of(&[Some("c"), Some("c"), Some("a.dead"), None]);
    world.ask(
        client,
        Purpose::Hold(Kind::Queue),
        Request::Open { name, settings, existing: false },
    );
    Some(())
}

/// Plain puts and gets, until the queue has a direct ring or has had every chance to earn one.
fn rush(world: &mut World, client: ClientId) -> Option<()> {
    let (actor, broker) = (&world.actors[&client], &world.broker);
    let queues = actor.holding(&[Kind::Queue]).into_iter().map(|at| actor.holds[at].block.handle);
    let suitable = queues.filter_map(|queue| Some((queue, broker.state.queues.find(queue).ok()?)));
    let (queue, id) = world.dice.pick(suitable.filter(|&(queue, id)| {
        let real = &broker.state.queues.table()[id];
        let pass = actor.passes.get(&queue).map(DirectAccess::key);
        actor.peer.rings
            && real.suits_ring()
            && real.messages.load.items < 8
            && (pass.is_none() || pass != real.direct.ring)
    }))?;
    let (purpose, longest) = (Purpose::Messages(queue), world.dice.of(&[16, 512, 513, 4096]));
    for _ in 0..20 {
        let had_direct_ring = world.broker.state.queues.table().get(id)?.direct.ring.is_some();
        world.last_tag += 1;
        let bytes = payload(world.last_tag, if world.dice.one_in(4) { longest } else { 16 });
        send(world, client, queue, Post { payload: Payload::Bytes(&bytes), ..Post::default() });
        take_put_ticket(world, client);
        let consumer = world.someone(|it| it.life == Life::Running && it.peer.rings)?;
        let actor = &world.actors[&consumer];
        let is_waiting = actor.unanswered.values().any(|other| *other == purpose);
        let get = Get { queue, cursor: actor.cursors.get(&queue).copied(), ..Get::default() };
        if take_offer(world, consumer).is_none() && !is_waiting {
            world.ask(consumer, purpose, Request::Get(get));
        }
        world.turn();
        if had_direct_ring || world.actors[&client].unanswered.len() > 4 {
            break;
        }
    }
    if world.broker.state.queues.table().get(id)?.direct.ring.is_some() {
        // One that has lasted leaves the next as easy to earn.
        world.pass(Duration::from_millis(100));
    }
    Some(())
}

/// A backlog, and then gets by turns, until its front is in a direct ring.
fn compete(world: &mut World, client: ClientId) -> Option<()> {
    let queue = world.held(client, &[Kind::Queue]).filter(|_| !is_swamped(world, client))?;
    let id = world.broker.state.queues.find(queue).ok()?;
    let is_rival = |it: &Actor| it.life == Life::Running && it.peer.rings;
    let rivals: Vec<_> =
        world.actors.iter().filter(|(_, it)| is_rival(it)).map(|(&id, _)| id).collect();
    (rivals.len() > 1 && world.broker.state.queues.table()[id].suits_ring()).then_some(())?;
    let payloads: Vec<_> = (1..=44).map(|number| payload(world.last_tag + number, 16)).collect();
    world.last_tag += payloads.len() as u64;
    let posts = payloads.iter().map(|it| Post { payload: Payload::Bytes(it), ..Post::default() });
    let request = Request::PutMany {
        queue,
        posts: posts.collect(),
        timeout: None,
        batch: None,
        more: false,
        ticket: None,
    };
    world.ask(client, Purpose::Nothing, request);
    for &rival in rivals.iter().cycle().take(20) {
        let get = Get { queue, timeout: Some(Duration::ZERO), ..Get::default() };
        world.ask(rival, Purpose::Messages(queue), Request::Get(get));
        world.turn();
        take_offer(world, rival);
    }
    Some(())
}

/// One of the client's passes, which may have been for a direct ring of long ago.
fn pass(world: &mut World, client: ClientId) -> Option<DirectAccess> {
    world.dice.pick(world.actors[&client].passes.values().copied())
}

fn leave(world: &mut World, client: ClientId) -> Option<()> {
    pass(world, client).filter(|_| world.dice.one_in(4)).map(|pass| give_up(world, client, pass))
}

fn give_up(world: &mut World, client: ClientId, pass: DirectAccess) {
    world.actor(client).passes.retain(|_, other| *other != pass);
    world.tell(client, Request::CloseDirect { number: pass.number });
}

fn bustle(world: &mut World, client: ClientId) -> Option<()> {
    let steps = (0..8).map_while(|_| {
        let step = world.dice.of(&[put, take]);
        (world.actors[&client].life == Life::Running).then(|| step(world, client))?
    });
    steps.last()
}

fn put(world: &mut World, client: ClientId) -> Option<()> {
    let pass = pass(world, client).filter(|pass| !pass.is_front && !is_swamped(world, client))?;
    match world.broker.host.reserve(client, pass) {
        Ok(slot) => {
            let actor = world.actor(client);
            (actor.life, actor.writing) = (Life::Writing, Some((pass, slot)));
            if !world.dice.one_in(6) {
                finish_writing(world, client, true);
            }
        }
        Err(TryError::Blocked) => {
            let direct = pass.key();
            let is_full =
                world.broker.host.peek(direct).items.len() as u64 == u64::from(direct.room);
            assert!(is_full || is_being_written(world, pass), "{direct:?} refuses a put");
        }
        Err(TryError::Closed) => give_up(world, client, pass),
    }
    Some(())
}

/// The second half of a put. Unless it follows the first `at_once`, later puts may have returned.
pub fn finish_writing(world: &mut World, client: ClientId, at_once: bool) {
    let Some((pass, slot)) = world.actor(client).writing.take() else { return };
    world.last_tag += 1;
    let (tag, len) = (world.last_tag, world.dice.of(&[8, 13, 512, pass.width.into()]));
    let item = Item { bytes: payload(tag, len).into(), encoding: 0, since: world.now.0 };
    let outcome = world.broker.host.fill_slot(client, pass, slot, &item);
    world.trace(format_args!("{client:?} puts {tag} in direct ring {}: {outcome:?}", pass.number));
    if world.actors[&client].life == Life::Ghost {
        return assert_eq!(outcome, Err(TryError::Closed), "a direct ring outlasts a member");
    }
    world.actor(client).life = Life::Running;
    if outcome.is_err() {
        return give_up(world, client, pass);
    }
    if world.drive.is_none() {
        let items = world.broker.host.peek(pass.key()).items;
        let position = items.iter().position(|other| *other == item).filter(|_| !at_once);
        world.model.put_in_direct_ring(pass.queue, tag, &item.bytes, position);
    }
    world.check_again();
}

fn take(world: &mut World, client: ClientId) -> Option<()> {
    let pass = pass(world, client)?;
    match world.broker.host.take_from_direct_ring(pass) {
        Ok(bytes) => {
            let tag = tag_of(Default::default(), &bytes);
            world.trace(format_args!("{client:?} takes {tag} with {pass:?}"));
            if world.drive.is_none() {
                world.model.take_from_direct_ring(pass.queue, tag, &bytes);
            }
            world.check_again();
        }
        Err(TryError::Blocked) => {
            let is_empty = world.broker.host.peek(pass.key()).items.is_empty();
            assert!(is_empty || is_being_written(world, pass), "{pass:?} holds a message back");
            if pass.is_front {
                give_up(world, client, pass);
            }
        }
        Err(TryError::Closed) => give_up(world, client, pass),
    }
    Some(())
}

fn is_being_written(world: &World, pass: DirectAccess) -> bool {
    world.actors.values().filter_map(|it| it.writing).any(|(other, _)| other.key() == pass.key())
}
