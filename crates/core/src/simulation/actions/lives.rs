//! Processes come, stop, fork and die, and time passes.

use std::time::Duration;

use brokerd_protocol::Request;

use super::direct::finish_writing;
use super::{Family, take_put_ticket};
use crate::simulation::actor::{Life, Purpose};
use crate::simulation::world::World;
use crate::{ClientId, Peer};

pub const ALL: Family = &[
    (2, die),
    (2, stop),
    (1, fork),
    (8, reach_deadline),
    (6, jump),
    (4, half_turn),
    (4, trim),
    (2, hand_over),
];

pub fn connect(world: &mut World) {
    let (mapped, rings) =
        world.dice.of(&[(false, false), (true, false), (true, true), (true, true), (true, true)]);
    let pid = world.dice.below(1 << 20) as u32;
    world.connect(Peer { pid, mapped, rings, ..Peer::default() });
}

fn hand_over(world: &mut World, _: ClientId) -> Option<()> {
    world.hand_over();
    Some(())
}

/// Lets a client that is not running take its next step.
pub fn carry_on(world: &mut World) -> Option<()> {
    let client = world.someone(|actor| actor.life != Life::Running)?;
    match world.actors[&client].life {
        // Stopped there, it may find its credit taken back as unused.
        Life::Putting(..) if world.dice.one_in(3) => {
            (0..2).for_each(|_| world.pass(Duration::from_secs(3)));
        }
        Life::Putting(..) => take_put_ticket(world, client),
        _ if !world.dice.one_in(5) => {}
        Life::Writing => finish_writing(world, client),
        Life::Running | Life::Stopped => world.actor(client).life = Life::Running,
        Life::Rogue => world.hang_up(client),
        Life::Lingering => {
            finish_writing(world, client);
            world.unmap(client);
        }
    }
    Some(())
}

fn die(world: &mut World, _: ClientId) -> Option<()> {
    world.someone(|actor| actor.life != Life::Lingering).map(|victim| world.hang_up(victim))
}

fn stop(world: &mut World, client: ClientId) -> Option<()> {
    world.actor(client).life = Life::Stopped;
    Some(())
}

/// The child has its parent's views, which a second connection pins.
fn fork(world: &mut World, parent: ClientId) -> Option<()> {
    let actor = Some(&world.actors[&parent]).filter(|actor| actor.peer.mapped)?;
    let (holds, number) = (actor.holds.clone(), actor.number);
    let pin = world.connect(Peer { rings: false, ..actor.peer.clone() });
    world.ask(pin, Purpose::Nothing, Request::Pin { client: number });
    world.turn();
    world.actor(pin).holds = holds;
    world.hang_up(pin);
    Some(())
}

fn reach_deadline(world: &mut World, _: ClientId) -> Option<()> {
    let wait = world.broker.state.next_deadline()? - world.now;
    world.pass(wait.min(Duration::from_secs(5)));
    Some(())
}

fn jump(world: &mut World, _: ClientId) -> Option<()> {
    let millis = world.dice.of(&[1, 1, 5, 10, 30, 100, 700, 6000]);
    world.pass(Duration::from_millis(millis));
    Some(())
}

/// The loop handles some frames, and has not flushed yet.
fn half_turn(world: &mut World, _: ClientId) -> Option<()> {
    world.dice.index(world.frames.len()).map(|last| world.handle_frames(last + 1))
}

fn trim(world: &mut World, _: ClientId) -> Option<()> {
    world.dice.index(world.broker.host.trimming.len()).map(|index| world.finish_trim(index))
}
