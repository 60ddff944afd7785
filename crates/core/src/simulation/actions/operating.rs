//! What an operator does: changing queues, copying them, and installing drafts. The model knows none
//! of it, so these are for the runs with a disk.

use brokerd_protocol::{Handle, Peeked, Placement, Request, Settings};

use super::Family;
use super::managing::{OPENED, ask_of_queue, settings};
use crate::ClientId;
use crate::ids::Held;
use crate::simulation::actor::{Kind, Purpose};
use crate::simulation::world::World;

pub const ALL: Family = &[
    (3, update),
    (2, reopen),
    (2, peek),
    (3, copy),
    (12, read_copy),
    (1, draft),
    (3, install),
    (1, keep_history),
    (2, join_durable_group),
];

fn update(world: &mut World, client: ClientId) -> Option<()> {
    ask_of_queue(world, client, |dice, queue| {
        let mut changes = Settings::new();
        changes.max_items = dice.rarely(3, &[0, 0, 1, 30]);
        changes.max_bytes = dice.rarely(5, &[0, 0, 3000]);
        changes.max_attempts = dice.rarely(4, &[0, 1, 3]);
        changes.ttl_us = dice.rarely(8, &[0, 500_000]);
        changes.paused = dice.rarely(2, &[false, false, true]);
        Request::Update { queue, settings: changes.into() }
    })
}

fn reopen(world: &mut World, client: ClientId) -> Option<()> {
    ask_of_queue(world, client, |_, queue| Request::Reopen { queue })
}

fn peek(world: &mut World, client: ClientId) -> Option<()> {
    ask_of_queue(world, client, |dice, queue| Request::Peek {
        queue,
        count: 3,
        which: dice.of(&[Peeked::Claimed, Peeked::Delayed]),
    })
}

fn copies_of(world: &World, client: ClientId) -> Vec<Handle> {
    let holds = world.actors[&client].holds.iter().filter(|hold| hold.kind == Kind::Ref);
    holds
        .map(|hold| hold.block.handle)
        .filter(|&it| matches!(Held::from_handle(it), Some(Held::Queue(_))))
        .collect()
}

fn copy(world: &mut World, client: ClientId) -> Option<()> {
    (copies_of(world, client).len() < 2).then_some(())?;
    let queues = vec![world.held(client, &[Kind::Queue])?];
    world.ask(client, Purpose::Hold(Kind::Ref), Request::Copy { queues });
    Some(())
}

fn read_copy(world: &mut World, client: ClientId) -> Option<()> {
    let (copy, count) = (world.dice.pick(copies_of(world, client))?, world.dice.of(&[1, 10, 1000]));
    world.ask(client, Purpose::Nothing, Request::ReadCopy { copy, count });
    Some(())
}

fn draft(world: &mut World, client: ClientId) -> Option<()> {
    let settings = settings(&mut world.dice).durable(!world.dice.one_in(4)).into();
    world.ask(client, OPENED, Request::Draft { settings });
    Some(())
}

fn install(world: &mut World, client: ClientId) -> Option<()> {
    let placement = Placement {
        draft: world.held(client, &[Kind::Queue])?,
        name: world.dice.of(&["a", "b", "g"]),
        topic: world.held(client, &[Kind::Topic]).filter(|_| world.dice.one_in(3)),
        settings: Box::default(),
        shut_down: world.dice.one_in(8),
    };
    let replace = world.dice.one_in(2);
    world.ask(client, Purpose::Nothing, Request::Install { drafts: vec![placement], replace });
    Some(())
}

fn keep_history(world: &mut World, client: ClientId) -> Option<()> {
    let history = world.dice.of(&[3, 3, 8, u64::MAX]);
    world.ask(client, Purpose::Hold(Kind::Topic), Request::Topic { name: "t", history });
    Some(())
}

fn join_durable_group(world: &mut World, client: ClientId) -> Option<()> {
    let (topic, group) = (world.held(client, &[Kind::Topic])?, Some(world.dice.of(&["d", "e"])));
    let settings = Settings::new().max_attempts(2).durable(true).into();
    world.ask(client, OPENED, Request::Subscribe { topic, group, settings });
    Some(())
}
