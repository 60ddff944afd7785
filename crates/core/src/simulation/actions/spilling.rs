//! Filling memory, and what the spill file's disk does.

use std::time::Duration;

use brokerd_protocol::{Payload, Post};

use super::Family;
use super::producing::{is_swamped, send, take_put_ticket};
use crate::ClientId;
use crate::simulation::actor::Kind;
use crate::simulation::host::payload;
use crate::simulation::world::World;

pub const ALL: Family = &[(8, pour), (25, transfer), (8, catch_up), (2, fail)];

fn pour(world: &mut World, client: ClientId) -> Option<()> {
    let (queue, budget) = (world.held(client, &[Kind::Queue])?, world.broker.state.budget());
    let (len, count) =
        world.dice.of(&[(16, 14), (400, 10), (700, 8), (budget / 10, 3), (budget / 2, 1)]);
    let [delays, ttls] =
        [(); 2].map(|()| world.dice.of(&[&[0][..], &[0], &[0], &[0], &[300], &[0, 20, 300, 3000]]));
    for _ in 0..count {
        let [delay, ttl] = [delays, ttls].map(|it| Duration::from_millis(world.dice.of(it)));
        let ttl = Some(ttl).filter(|it| !it.is_zero());
        (!is_swamped(world, client)).then_some(())?;
        world.last_tag += 1;
        let (bytes, priority) =
            (payload(world.last_tag, len), world.dice.of(&[0, 0, 0, 0, 0, 1, -1]));
        send(
            world,
            client,
            queue,
            Post { payload: Payload::Bytes(&bytes), priority, delay, ttl, ..Post::default() },
        );
        take_put_ticket(world, client);
        world.turn();
    }
    Some(())
}

fn transfer(world: &mut World, _: ClientId) -> Option<()> {
    world.dice.index(world.broker.host.transfers.len()).map(|it| world.finish_transfer(it, false))
}

fn catch_up(world: &mut World, _: ClientId) -> Option<()> {
    (!world.broker.host.transfers.is_empty()).then(|| world.finish_transfers())
}

fn fail(world: &mut World, _: ClientId) -> Option<()> {
    world.dice.index(world.broker.host.transfers.len()).map(|it| world.finish_transfer(it, true))
}
