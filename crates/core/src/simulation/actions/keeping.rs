//! Actors and resources: those who create, keep, serve and call them.

use brokerd_protocol::tasks::{ActorSpec, CPU, Fulfilment, GPU, Job, Resource, UNIT};
use brokerd_protocol::{Handle, Request};

use super::Family;
use super::storing::{Draft, reference, send, some_references, use_promise};
use super::working::{POOL, cancellations};
use crate::ClientId;
use crate::simulation::actor::{Kind, Purpose};
use crate::simulation::world::World;

pub const ALL: Family = &[
    (2, provide),
    (3, create),
    (8, serve),
    (16, call),
    (5, submit_with_needs),
    (2, report_exit),
    (1, kill),
    (1, look_up),
    (1, cancel_by_force),
];

const NAMES: [&str; 2] = ["a", "b"];

fn provide(world: &mut World, client: ClientId) -> Option<()> {
    let request = Request::Enlist {
        functions: Vec::new(),
        pool: Some(POOL),
        slots: 1,
        cancellations: Some(cancellations(world, client)?),
        actor: None,
    };
    world.ask(client, Purpose::Hold(Kind::Worker), request);
    let resources =
        [(CPU, 2), ("db", 1)].map(|(name, units)| Resource { name, amount: units * UNIT });
    let gpus = world.dice.of(&[&["0", "1"][..], &["0"], &[]]).to_vec();
    send(world, client, Request::Provide { pool: POOL, resources: resources.into(), gpus })
}

fn needs(world: &mut World, names: &[&'static str]) -> Vec<Resource<'static>> {
    let need = |&name| {
        let amount = world.dice.of(&[0, UNIT / 2, UNIT / 2, UNIT, UNIT, 2 * UNIT]);
        world.dice.one_in(2).then_some(Resource { name, amount })
    };
    names.iter().filter_map(need).collect()
}

fn store(world: &mut World, client: ClientId) -> Option<Handle> {
    let (promise, draft) = (use_promise(world, client)?, Draft::new(world, client));
    let fulfilment = Fulfilment { value: draft.value(), ..Fulfilment::default() };
    world.tell(client, Request::Fulfil { promise, fulfilment });
    Some(promise)
}

/// Its orders go to the queue of cancellations, since the simulated keepers obey no better than dice.
fn create(world: &mut World, client: ClientId) -> Option<()> {
    let orders = Some(cancellations(world, client)?).filter(|_| !world.dice.one_in(5));
    let about = store(world, client)?;
    let code = world.dice.one_in(2).then(|| store(world, client)).flatten();
    let spec = ActorSpec {
        reference: about,
        class: "C",
        name: world.dice.rarely(3, &NAMES),
        get_if_exists: world.dice.one_in(2),
        detached: world.dice.one_in(5),
        orders,
        max_restarts: orders.map_or(0, |_| world.dice.of(&[0, 1, u32::MAX])),
        code,
        arguments: reference(world, client),
        pool: Some(POOL),
        needs: if world.dice.one_in(3) { needs(world, &[CPU, GPU, "db"]) } else { Vec::new() },
        for_task: world.dice.one_in(6),
        inputs: some_references(world, client, &[0, 0, 0, 1, 2]),
    };
    world.ask(client, Purpose::Hold(Kind::Ref), Request::CreateActor { spec });
    Some(())
}

/// Mostly one that is still there.
fn some_actor(world: &mut World, client: ClientId) -> Option<Handle> {
    match world.dice.one_in(30) {
        true => reference(world, client),
        false => world.dice.pick(world.broker.state.scheduler.actor_handles()),
    }
}

fn serve(world: &mut World, client: ClientId) -> Option<()> {
    let request = Request::Enlist {
        actor: Some(some_actor(world, client)?),
        functions: Vec::new(),
        pool: None,
        slots: world.dice.of(&[1, 1, 1, 3]),
        cancellations: world.held(client, &[Kind::Cancellations]),
    };
    world.ask(client, Purpose::Hold(Kind::Worker), request);
    Some(())
}

fn submit(world: &mut World, client: ClientId, job: Job<'_>) -> Option<()> {
    let (result, draft) = (use_promise(world, client)?, Draft::new(world, client));
    let job = Job {
        function: "m",
        results: vec![result],
        arguments: draft.value(),
        inputs: some_references(world, client, &[0, 0, 0, 1]),
        max_attempts: world.dice.rarely(3, &[1, 2, 3]),
        stream: world.held(client, &[Kind::Cancellations]).filter(|_| world.dice.one_in(40)),
        ..job
    };
    send(world, client, Request::Submit { job })
}

fn call(world: &mut World, client: ClientId) -> Option<()> {
    let actor = Some(some_actor(world, client)?);
    submit(world, client, Job { actor, ..Job::default() })
}

fn submit_with_needs(world: &mut World, client: ClientId) -> Option<()> {
    let needs = needs(world, &[CPU, "db"]);
    submit(world, client, Job { pool: Some(POOL), needs, ..Job::default() })
}

fn report_exit(world: &mut World, client: ClientId) -> Option<()> {
    let actor = some_actor(world, client)?;
    send(world, client, Request::ActorExited { actor, how: "has crashed" })
}

fn kill(world: &mut World, client: ClientId) -> Option<()> {
    let (actor, restart) = (some_actor(world, client)?, !world.dice.one_in(3));
    send(world, client, Request::KillActor { actor, restart })
}

fn look_up(world: &mut World, client: ClientId) -> Option<()> {
    let name = world.dice.of(&NAMES);
    world.ask(client, Purpose::Hold(Kind::Ref), Request::LookUpActor { name });
    Some(())
}

fn cancel_by_force(world: &mut World, client: ClientId) -> Option<()> {
    let begun = world.actors.values().flat_map(|actor| &actor.duties).map(|duty| duty.task);
    let result = world.dice.pick(begun)?;
    send(world, client, Request::CancelTask { result, running: true, force: true })
}
