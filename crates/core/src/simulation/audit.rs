//! What must hold between the broker and its clients after every call into it.

use brokerd_protocol::Request;
use brokerd_protocol::wire::PREFIX_BYTES;

use super::actor::Life;
use super::world::World;
use crate::ids::Held;
use crate::time::Timer;

pub const CHECKS: &[fn(&World)] =
    &[|world| world.broker.audit(), totals, views, credit, direct_rings, timers, answers];

/// Each message that was put is unfinished, or has had one end.
fn totals(world: &World) {
    for (id, queue) in world.broker.state.queues.table().iter() {
        // A subscription also counts what it has missed as dropped, and a topic keeps nothing.
        // Tasks are taken back from an inbox, which is no end.
        let totals = &queue.totals;
        let ended = totals.done + totals.dead_lettered + totals.expired + totals.dropped;
        if queue.topic().is_none()
            && queue.subscriptions().is_none()
            && !world.model.unmodelled.contains(&id)
            && (world.drive.is_none() || queue.name.is_some())
        {
            assert_eq!(totals.put, ended + queue.messages.unfinished(), "{id:?} has {totals:?}");
        }
    }
}

/// What a client holds exists, and no block changes under its view.
fn views(world: &World) {
    let objects = &world.broker.state.objects;
    for (client, actor) in &world.actors {
        for hold in &actor.holds {
            let block = hold.block;
            let extent = match Held::from_handle(block.handle).expect("a handle is well formed") {
                Held::Block(id) => {
                    objects.blocks().get(id).map(|it| it.allocation.map(|it| it.extent))
                }
                held => objects.find_public(held.handle()).ok().map(|_| None),
            };
            let extent = extent.unwrap_or_else(|| panic!("{client:?} has lost {block:?}"));
            assert!(hold.view.is_none() || extent.is_some(), "{block:?} has spilled under a view");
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

/// Credit that has been taken back keeps room only for puts that are really on their way.
fn credit(world: &World) {
    for (id, queue) in world.broker.state.queues.table().iter() {
        for (client, credit) in queue.puts.credit.iter().filter(|(_, credit)| !credit.is_open) {
            let is_put = |(sender, frame): &&(_, Vec<u8>)| {
                let (_, request) = Request::decode(&frame[PREFIX_BYTES..]);
                sender == client && matches!(request, Ok(Request::Put { ticket: Some(_), .. }))
            };
            let on_the_way = world.frames.iter().filter(is_put).count() as u64;
            let is_rogue = world.actors[client].life == Life::Rogue;
            assert!(
                is_rogue || (1..=on_the_way).contains(&credit.left),
                "{id:?} awaits no real put"
            );
        }
    }
}

fn direct_rings(world: &World) {
    let state = &world.broker.state;
    if state.queues.has_rings() {
        assert!(state.tidy_at.is_some(), "a direct ring would never close");
        let mut rings = state.queues.table().values().filter_map(|it| it.direct.ring.as_ref());
        let keeps_memory = rings.any(|ring| ring.cost() > 0);
        assert!(
            !keeps_memory || state.objects.waitlist().is_empty() || state.objects.spill_size() > 0,
            "a direct ring keeps memory that is waited for"
        );
    }
}

/// Every timeout has its timer, and no timer has outlived its purpose.
fn timers(world: &World) {
    let (state, mut timeouts) = (&world.broker.state, 0);
    for (due, timer) in state.clock.timers() {
        match timer {
            Timer::Queue(id) => assert_eq!(state.queues.table()[id].wake_at, Some(due)),
            Timer::Claim(client, claim) => {
                assert!(state.queues.claims().any(|it| (it.0, it.1) == (client, claim)))
            }
            Timer::Request(caller) => {
                assert_eq!(state.clients.deadline(caller), Some(due));
                timeouts += 1;
            }
            _ => {}
        }
    }
    let parked = state.clients.all().values().flat_map(|client| client.parked.values());
    let pending = parked.filter(|it| it.deadline.is_some_and(|due| due > state.clock.now()));
    assert!(pending.count() <= timeouts, "a timeout has no timer");
}

/// A client that awaits an answer has a request that is parked, or still on its way.
fn answers(world: &World) {
    let is_listening = |life| matches!(life, Life::Running | Life::Stopped);
    for (&client, actor) in world.actors.iter().filter(|(_, actor)| is_listening(actor.life)) {
        let parked = &world.broker.state.clients[client].parked;
        let forgotten = actor.unanswered.keys().find(|id| !parked.contains_key(id));
        let is_heard = world.frames.iter().all(|(sender, _)| *sender != client);
        assert!(forgotten.is_none() || !is_heard, "{client:?} gets no answer to {forgotten:?}");
    }
}
