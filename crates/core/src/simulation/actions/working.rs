//! Tasks: those who submit and cancel them, and the workers that run them.

use std::time::Duration;

use brokerd_protocol::tasks::{Fulfilment, Job};
use brokerd_protocol::{Get, Handle, Request};

use super::Family;
use super::consuming::take;
use super::storing::{Draft, MOST_CELLS, can_wait, reference, send, some_references, use_promise};
use crate::ClientId;
use crate::simulation::actor::{Duty, Kind, Purpose};
use crate::simulation::model::CANCELLATIONS;
use crate::simulation::world::World;

pub const ALL: Family = &[
    (10, submit),
    (4, submit_graph),
    (5, work),
    (2, cancel),
    (1, enlist),
    (8, begin),
    (6, complete),
    (3, wait_in_task),
    (1, misuse_inbox),
    (2, abandon),
    (1, set_slots),
    (1, retire),
];

pub const POOL: &str = "p";

fn submit(world: &mut World, client: ClientId) -> Option<()> {
    let wanted = world.dice.of(&[1, 1, 1, 2, 3]);
    let mut results: Vec<_> = (0..wanted).map_while(|_| use_promise(world, client)).collect();
    results.first()?;
    if world.dice.one_in(25) {
        results.extend(reference(world, client));
    }
    let draft = Draft::new(world, client);
    let job = Job {
        // No worker has "h", and "p" is also the pool.
        function: world.dice.rarely(5, &["g", "g", "h", POOL]).unwrap_or("f"),
        results,
        arguments: draft.value(),
        inputs: some_references(world, client, &[0, 0, 0, 1, 1, 3]),
        pool: world.dice.rarely(6, &[POOL]),
        code: world.dice.one_in(10).then(|| reference(world, client)).flatten(),
        max_attempts: world.dice.rarely(2, &[1, 1, 1, 2, 2, 2, 0]),
        ..Job::default()
    };
    send(world, client, Request::Submit { job })
}

/// Sound tasks, some of which wait for others. The first promise becomes an alias of a result,
/// which may close a cycle.
fn submit_graph(world: &mut World, client: ClientId) -> Option<()> {
    (world.broker.state.objects.refs().table.len() < MOST_CELLS).then_some(())?;
    let request = Request::Promise { count: 7, spare: false, timeout: Some(Duration::ZERO) };
    world.ask(client, Purpose::Hold(Kind::Promise), request);
    world.turn();
    let mut made = vec![use_promise(world, client)?];
    while let Some(result) = use_promise(world, client) {
        let draft = Draft::new(world, client);
        let job = Job {
            function: "f",
            results: vec![result],
            arguments: draft.value(),
            inputs: world.dice.rarely(3, &made).into_iter().collect(),
            max_attempts: world.dice.rarely(3, &[1]),
            ..Job::default()
        };
        world.tell(client, Request::Submit { job });
        made.push(result);
    }
    let fulfilment = Fulfilment { alias: Some(world.dice.of(&made)), ..Fulfilment::default() };
    send(world, client, Request::Fulfil { promise: made[0], fulfilment })
}

/// A worker's loop, which is quick enough to be assigned tasks in advance.
fn work(world: &mut World, client: ClientId) -> Option<()> {
    for _ in 0..world.dice.below(10) {
        if complete(world, client).is_none() {
            begin(world, client)?;
        } else if world.dice.one_in(6) {
            set_slots(world, client);
        }
        world.turn();
    }
    Some(())
}

fn cancel(world: &mut World, client: ClientId) -> Option<()> {
    let begun = world.actors.values().flat_map(|actor| &actor.duties).map(|duty| duty.task);
    let begun = world.dice.pick(begun).filter(|_| world.dice.one_in(2));
    let (result, running) = (begun.or_else(|| reference(world, client))?, !world.dice.one_in(3));
    send(world, client, Request::CancelTask { result, running, force: false })
}

/// The client's hold on that queue. If it has none, it asks for one.
pub fn cancellations(world: &mut World, client: ClientId) -> Option<Handle> {
    let held = world.held(client, &[Kind::Cancellations]);
    if held.is_none() {
        let (name, settings) = (Some(CANCELLATIONS), Box::default());
        let request = Request::Open { name, settings, existing: false };
        world.ask(client, Purpose::Hold(Kind::Cancellations), request);
    }
    held
}

fn enlist(world: &mut World, client: ClientId) -> Option<()> {
    let cancellations = match world.dice.one_in(3) {
        true => Some(cancellations(world, client)?),
        false => world.held(client, &[Kind::Cancellations]),
    };
    let request = Request::Enlist {
        functions: world.dice.of(&[&["f"][..], &["f"], &["f", "g", "f"], &["g"], &[]]).to_vec(),
        pool: world.dice.rarely(2, &[POOL]),
        slots: world.dice.of(&[1, 1, 1, 1, 2, 3, 0]),
        cancellations,
        actor: None,
    };
    world.ask(client, Purpose::Hold(Kind::Worker), request);
    Some(())
}

/// Takes what is on offer, or else asks for a task.
fn begin(world: &mut World, client: ClientId) -> Option<()> {
    let Some(queue) = world.held(client, &[Kind::Worker]) else { return enlist(world, client) };
    take(world, client).or_else(|| super::direct::take(world, client)).or_else(|| {
        let purpose = Purpose::Messages(queue);
        world.actors[&client].unanswered.values().all(|it| *it != purpose).then_some(())?;
        let get = Get { queue, timeout: world.dice.timeout(), ..Get::default() };
        let id = world.ask(client, purpose, Request::Get(get));
        world.actor(client).inboxes.insert(id, queue);
        Some(())
    })
}

/// Often for running tasks, which may close a cycle.
fn wait_in_task(world: &mut World, client: ClientId) -> Option<()> {
    can_wait(world, client)?;
    let task = Some(world.dice.pick(world.actors[&client].duties.iter().map(|duty| duty.task))?);
    let mut refs = some_references(world, client, &[0, 0, 1, 2]);
    let begun = world.actors.values().flat_map(|actor| &actor.duties).map(|duty| duty.task);
    refs.extend(world.dice.pick(begun));
    let timeout = world.dice.timeout().filter(|_| world.dice.one_in(3));
    let request = match world.dice.below(refs.len() as u64 + 1) as u32 {
        0 => Request::Fetch { refs, timeout, task },
        count => Request::Wait { refs, count, timeout, task },
    };
    world.ask(client, Purpose::Nothing, request);
    Some(())
}

fn misuse_inbox(world: &mut World, client: ClientId) -> Option<()> {
    let queue = world.held(client, &[Kind::Worker])?;
    let request = match world.dice.below(3) {
        0 => Request::Purge { queue },
        1 => Request::Delete { queue },
        _ => Request::Shutdown { queue, immediate: true },
    };
    world.ask(client, Purpose::Nothing, request);
    Some(())
}

fn end_duty(world: &mut World, client: ClientId) -> Option<Duty> {
    let index = world.dice.index(world.actors[&client].duties.len())?;
    Some(world.actor(client).duties.remove(index))
}

fn complete(world: &mut World, client: ClientId) -> Option<()> {
    let Duty { worker, task, returns } = end_duty(world, client)?;
    let returns = world.dice.rarely(20, &[0, 2]).unwrap_or(returns);
    let drafts: Vec<_> = (0..returns).map(|_| Draft::new(world, client)).collect();
    let results = drafts.iter().map(Draft::fulfilment).collect();
    let run_time = world.dice.rare_duration(5).or(Some(Duration::ZERO));
    send(world, client, Request::Complete { worker, task, results, run_time })
}

fn abandon(world: &mut World, client: ClientId) -> Option<()> {
    let Duty { worker, task, .. } = end_duty(world, client)?;
    send(world, client, Request::Abandon { worker, task })
}

fn set_slots(world: &mut World, client: ClientId) -> Option<()> {
    let worker = world.held(client, &[Kind::Worker])?;
    let slots = world.dice.of(&[0, 1, 1, 2, 4, u32::MAX]);
    send(world, client, Request::Slots { worker, slots })
}

/// Its duties stay, as if other threads had not heard.
fn retire(world: &mut World, client: ClientId) -> Option<()> {
    let index = world.dice.pick(world.actors[&client].holding(&[Kind::Worker]))?;
    let worker = world.actor(client).holds.remove(index).block.handle;
    send(world, client, Request::Retire { worker });
    send(world, client, Request::Release { handle: worker })
}
