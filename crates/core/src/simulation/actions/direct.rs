//! Earning a direct ring, and all that clients do there, with the real client's steps.

use std::time::Duration;

use brokerd_protocol::shared::direct::{Gate, Item, Refusal, Seat, Stubs, shelf_for};
use brokerd_protocol::{
    Block, Event, Get, Handle, Headers, Order, Payload, Post, Request, Settings,
};

use super::Family;
use super::consuming::{assert_has_no_other_reader, take as take_offer};
use super::producing::{is_swamped, send as put_by_frame, take_put_ticket};
use crate::ClientId;
use crate::ids::Caller;
use crate::simulation::actor::{Hold, Kind, Life, Purpose};
use crate::simulation::host::{Output, payload};
use crate::simulation::world::World;

pub const ALL: Family = &[
    (1, open),
    (6, rush),
    (20, bustle),
    (12, put),
    (6, loan),
    (6, send),
    (12, take),
    (8, acknowledge),
    (5, let_go),
    (3, task_done),
    (4, count),
    (1, leave),
];

fn open(world: &mut World, client: ClientId) -> Option<()> {
    let mut settings = Box::new(Settings::new());
    settings.max_items = world.dice.of(&[None, Some(1), Some(2), Some(5), Some(40)]);
    let mut name = world.dice.of(&[Some("c"), Some("c"), Some("a.dead"), None]);
    if world.dice.one_in(3) {
        let order = world.dice.of(&[Order::Priority, Order::Priority, Order::Shuffle]);
        *settings = Settings::new().order(order);
        settings.min_after_dequeue = Some(3).filter(|_| order == Order::Shuffle);
        name = Some(if order == Order::Shuffle { "shuffled" } else { "ranked" });
    } else if world.dice.one_in(5) {
        (settings.ttl_us, name) = (Some(world.dice.of(&[30_000, 3_000_000])), None);
    }
    world.ask(
        client,
        Purpose::Hold(Kind::Queue),
        Request::Open { name, settings, existing: false },
    );
    Some(())
}

/// Puts and gets, until the client has a seat at a ring or has given its queue every chance to earn
/// one.
fn rush(world: &mut World, client: ClientId) -> Option<()> {
    let queue = world.held(client, &[Kind::Queue]).filter(|_| world.actors[&client].peer.rings)?;
    let id = world.broker.state.queues.find(queue).ok()?;
    let deadline = world.dice.rarely(5, &[Duration::from_millis(50)]);
    for _ in 0..world.dice.of(&[10, 10, 70]) {
        let real = world.broker.state.queues.table().get(id)?;
        let (ring, actor) = (real.direct.ring.as_ref().map(|it| it.key), &world.actors[&client]);
        if ring.is_some() && actor.seats.get(&queue).map(|seat| seat.access.key()) == ring {
            break;
        }
        (actor.unanswered.len() < 8 && real.check_open().is_ok()).then_some(())?;
        let (cursor, timeout) = (actor.cursors.get(&queue).copied(), Some(Duration::ZERO));
        // Only a backlog earns one for a priority queue or a shuffle.
        let wanted: u64 = if real.rules.order == Order::Fifo { 1 } else { 36 };
        let is_roomy = real.rules.max_items.is_none() || wanted == 1;
        for _ in 0..wanted.saturating_sub(is_roomy.then_some(real.available())?).min(6) {
            let priority = if wanted == 1 { 0 } else { world.dice.below(5) as i64 };
            world.last_tag += 1;
            let bytes = payload(world.last_tag, 16);
            put_by_frame(
                world,
                client,
                queue,
                Post { payload: Payload::Bytes(&bytes), priority, ..Post::default() },
            );
            take_put_ticket(world, client);
        }
        let get =
            Get { queue, cursor, timeout, claim: deadline.is_some(), deadline, ..Get::default() };
        world.ask(client, Purpose::Messages(queue), Request::Get(get));
        world.turn();
        take_offer(world, client);
        if let Some(claim) = deadline.and_then(|_| world.actor(client).claims.pop()) {
            world.tell(client, Request::Ack { claim, as_get: false });
        }
    }
    Some(())
}

/// One of the client's seats, which may have been at a ring of long ago.
fn seat(world: &mut World, client: ClientId) -> Option<Seat> {
    world.dice.pick(world.actors[&client].seats.values().cloned())
}

/// Keeps what a step has taught a seat, and tells the broker what the real client would.
fn follow_up(world: &mut World, client: ClientId, mut seat: Seat, refusal: Option<Refusal>) {
    let (access, place) = (seat.access, seat.access.place);
    if seat.take_report() {
        world.tell(client, Request::Moved { place });
    }
    let seats = &mut world.actor(client).seats;
    let current = seats.get_mut(&access.queue).filter(|it| it.access.key() == access.key());
    current.into_iter().for_each(|it| *it = seat.clone());
    match refusal {
        Some(Refusal::Gate(Gate::Closed)) => give_up(world, client, &seat),
        Some(Refusal::NoCell { shelf, .. }) => {
            world.tell(client, Request::Crowded { place, shelf: Some(shelf as u32) });
        }
        Some(Refusal::Full) if world.drive.is_none() => {
            world.model.refuse_at_ring(access.queue, access.room)
        }
        _ => {}
    }
    world.check_again();
}

fn count(world: &mut World, client: ClientId) -> Option<()> {
    let seat = seat(world, client).filter(|it| world.model.find(it.access.queue).is_some())?;
    let ring = world.broker.host.ring(seat.access.key());
    world.model.count_at_ring(seat.access.queue, ring.count(&seat), ring.has_message(&seat));
    Some(())
}

fn leave(world: &mut World, client: ClientId) -> Option<()> {
    let seat = seat(world, client)?;
    match world.dice.below(4) {
        0 => give_up(world, client, &seat),
        _ => world.tell(client, Request::Crowded { place: seat.access.place, shelf: None }),
    }
    Some(())
}

fn give_up(world: &mut World, client: ClientId, seat: &Seat) {
    world.actor(client).seats.retain(|_, other| other.access.key() != seat.access.key());
    world.tell(client, Request::CloseDirect { number: seat.access.number });
}

fn bustle(world: &mut World, client: ClientId) -> Option<()> {
    seat(world, client)?;
    for _ in 0..10 {
        let step = world.dice.of(&[put, put, take, take, loan, send, acknowledge, let_go]);
        (world.actors[&client].life == Life::Running).then(|| step(world, client))?;
        if world.dice.one_in(4) {
            world.turn();
        }
    }
    Some(())
}

fn put(world: &mut World, client: ClientId) -> Option<()> {
    let mut seat = seat(world, client).filter(|_| !is_swamped(world, client))?;
    match world.broker.host.at_ring(&mut seat, |ring, seat| ring.begin_put(seat)) {
        Ok(stub) => {
            let actor = world.actor(client);
            (actor.life, actor.writing) = (Life::Writing, Some((seat, stub)));
            if !world.dice.one_in(6) {
                finish_writing(world, client);
            }
        }
        Err(refusal) => follow_up(world, client, seat, Some(refusal)),
    }
    Some(())
}

/// The second half of a put.
pub fn finish_writing(world: &mut World, client: ClientId) {
    let Some((mut seat, stub)) = world.actor(client).writing.take() else { return };
    world.last_tag += 1;
    let (tag, since) = (world.last_tag, world.now.0);
    let bytes = payload(tag, world.dice.of(&[8, 13, 512]));
    let (copy, headers) = (bytes.clone(), Headers::encode(world.dice.rarely(4, &[("a", "b")])));
    let outcome = world.broker.host.at_ring(&mut seat, move |ring, seat| {
        let (payload, headers) = (Payload::Bytes(&copy), Headers::from_encoded(&headers));
        ring.finish_put(seat, stub, &Item { payload, headers, since, ..Item::default() })
    });
    world.trace(format_args!("{client:?} puts {tag} at {:?}: {outcome:?}", seat.access));
    if world.actors[&client].life == Life::Lingering {
        return assert_eq!(outcome, Err(Refusal::Gate(Gate::Closed)), "a ring outlasts a member");
    }
    world.actor(client).life = Life::Running;
    if outcome.is_ok() && world.drive.is_none() {
        world.model.put_at_ring(seat.access.queue, tag, &bytes);
    }
    follow_up(world, client, seat, outcome.err());
}

fn loan(world: &mut World, client: ClientId) -> Option<()> {
    let mut seat = seat(world, client)
        .filter(|_| world.actors[&client].holding(&[Kind::Borrowed]).len() < 4)?;
    let len = world.dice.of(&[600, 600, 1024, 3000]);
    let shelf = shelf_for(len as usize)?;
    let outcome =
        world.broker.host.at_ring(&mut seat, move |ring, seat| ring.loan(seat, shelf, len));
    if let Ok((block, stub)) = outcome {
        world.trace(format_args!("{client:?} borrows {block:?} at {:?}", seat.access));
        let bytes = payload(block.handle.0, len);
        world.broker.host.fill(block.offset, &bytes);
        world.actor(client).holds.push(Hold {
            kind: Kind::Borrowed,
            block,
            view: Some(bytes.into()),
            stub: Some(stub),
        });
    }
    follow_up(world, client, seat, outcome.err());
    Some(())
}

/// Sends a ring's loan there, or else leaves it to be sent by a frame.
fn send(world: &mut World, client: ClientId) -> Option<()> {
    let index = world
        .dice
        .pick(world.actors[&client].holding(&[Kind::Borrowed]))
        .filter(|_| !is_swamped(world, client))?;
    let Hold { block, stub, .. } = world.actors[&client].holds[index];
    let stub = stub?;
    let seat =
        world.actors[&client].seats.values().find(|it| it.access.key() == stub.key()).cloned();
    let Some(mut seat) = seat.filter(|_| !world.dice.one_in(8)) else {
        world.broker.host.with_stub(stub, |ring, stub| ring.surrender(stub));
        world.actor(client).holds[index].kind = Kind::Loan;
        return Some(());
    };
    world.last_tag += 1;
    let (tag, since, len) = (world.last_tag, world.now.0, block.len / world.dice.of(&[1, 1, 3]));
    let bytes = payload(tag, len);
    world.broker.host.fill(block.offset, &bytes);
    let outcome = world.broker.host.at_ring(&mut seat, move |ring, seat| {
        ring.send(
            seat,
            stub,
            &Item { payload: Payload::Block(Block { len, ..block }), since, ..Item::default() },
        )
    });
    world.trace(format_args!("{client:?} sends {tag} in {block:?}: {outcome:?}"));
    if outcome.is_ok() {
        world.actor(client).holds.remove(index);
        if world.drive.is_none() {
            world.model.put_at_ring(seat.access.queue, tag, &bytes);
        }
    } else {
        world.broker.host.fill(block.offset, &payload(block.handle.0, block.len));
    }
    follow_up(world, client, seat, outcome.err());
    Some(())
}

pub fn take(world: &mut World, client: ClientId) -> Option<()> {
    let mut seat = seat(world, client)?;
    let (queue, deadline) = (seat.access.queue, seat.access.deadline);
    let is_modelled = world.model.find(queue).is_some();
    let is_inbox = world
        .broker
        .state
        .scheduler
        .inboxes()
        .any(|id| world.broker.state.queues.find(queue) == Ok(id));
    let (is_claim, now) = (!is_inbox && !world.dice.one_in(3), world.now.0);
    let outcome = world.broker.host.at_ring(&mut seat, move |ring, seat| {
        ring.take(
            seat,
            is_claim,
            &mut Vec::new(),
            || now,
            |delivery, stubs| {
                let mut frame = Vec::new();
                Event::Message(delivery.clone()).encode(0, &mut frame);
                (frame, stubs)
            },
        )
    });
    match outcome {
        Ok((frame, stubs)) => {
            let output = world.broker.host.output(Caller { client, id: 0 }, frame);
            receive(world, queue, &output, deadline, stubs);
            follow_up(world, client, seat, None);
            Some(())
        }
        Err(gate) => {
            if gate == Gate::Open && is_modelled {
                world.model.find_nothing_at_ring(queue);
            }
            follow_up(world, client, seat, (gate == Gate::Closed).then_some(Refusal::Gate(gate)));
            None
        }
    }
}

fn receive(
    world: &mut World,
    queue: Handle,
    output: &Output,
    deadline: Option<Duration>,
    Stubs { claim, view }: Stubs,
) {
    let (client, Event::Message(delivery)) = (output.to.client, output.event()) else {
        unreachable!()
    };
    let actor = world.actor(client);
    actor.inboxes.insert(0, queue);
    let mut parcel = actor.pack(0, &delivery, &output.payload);
    actor.claim_stubs.extend(claim.map(|stub| (delivery.claim, stub)));
    if let (Some(hold), Some(_)) = (parcel.holds.last_mut(), view) {
        (hold.kind, hold.stub) = (Kind::Viewed, view);
    }
    world.trace(format_args!(
        "{client:?} takes {} from {queue} as claim {}",
        parcel.tag, delivery.claim
    ));
    if world.drive.is_none() {
        world.ledger.observe(output, world.now);
        world.model.take_at_ring(queue, output, &delivery, deadline);
    }
    if let Some(handle) = parcel.exclusive.filter(|_| parcel.claim == 0) {
        assert_has_no_other_reader(world, handle);
    }
    world.actor(client).adopt(parcel);
}

fn acknowledge(world: &mut World, client: ClientId) -> Option<()> {
    let actor = world.actors.get_mut(&client)?;
    let index = world.dice.pick(
        (0..actor.claims.len()).filter(|&it| actor.claim_stubs.contains_key(&actor.claims[it])),
    )?;
    let claim = actor.claims.remove(index);
    let stub = actor.claim_stubs.remove(&claim)?;
    world.trace(format_args!("{client:?} acknowledges {claim}"));
    if !world.broker.host.with_stub(stub, |ring, stub| ring.settle(stub)) {
        world.tell(client, Request::Ack { claim, as_get: false });
    } else if world.drive.is_none() {
        world.model.acknowledge_at_ring(Caller { client, id: claim });
    }
    world.check_again();
    Some(())
}

/// Ends a view or a loan of a ring's block.
fn let_go(world: &mut World, client: ClientId) -> Option<()> {
    let kind = world.dice.rarely(6, &[Kind::Borrowed]).unwrap_or(Kind::Viewed);
    let index = world.dice.pick(world.actors[&client].holding(&[kind]))?;
    let Hold { block, stub, .. } = world.actor(client).holds.remove(index);
    world.trace(format_args!("{client:?} lets go of {block:?}"));
    if !world.broker.host.with_stub(stub?, |ring, stub| ring.settle(stub)) {
        world.tell(client, Request::Release { handle: block.handle });
    }
    world.check_again();
    Some(())
}

fn task_done(world: &mut World, client: ClientId) -> Option<()> {
    let mut seat = seat(world, client)?;
    world.broker.host.at_ring(&mut seat, |ring, seat| ring.task_done(seat)).then_some(())?;
    world.trace(format_args!("{client:?} has done a task of {}", seat.access.queue));
    if world.drive.is_none() {
        world.model.finish_task_at_ring(seat.access.queue);
    }
    follow_up(world, client, seat, None);
    Some(())
}
