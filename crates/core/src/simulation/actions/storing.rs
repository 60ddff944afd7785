//! Promises and the ways of keeping them, names, and waits for values.

use brokerd_protocol::tasks::{Fulfilment, Value};
use brokerd_protocol::{Block, Handle, Payload, Request};

use super::Family;
use crate::ClientId;
use crate::ids::Held;
use crate::simulation::actor::{Kind, Purpose};
use crate::simulation::host::payload;
use crate::simulation::world::World;

pub const ALL: Family = &[
    (8, promise),
    (10, fulfil),
    (3, share),
    (8, let_go),
    (6, fetch),
    (3, wait),
    (3, name),
    (1, look),
];

/// More would only slow the run down.
pub const MOST_CELLS: usize = 48;

/// What a fulfilment borrows.
pub struct Draft {
    bytes: Vec<u8>,
    block: Option<Block>,
    refs: Vec<Handle>,
    alias: Option<Handle>,
    failure: Option<&'static str>,
}

impl Draft {
    pub fn new(world: &mut World, client: ClientId) -> Self {
        world.last_tag += 1;
        let bytes = payload(world.last_tag, world.dice.rarely(6, &[640, 3000]).unwrap_or(24));
        let block = world.dice.one_in(3).then(|| block(world, client)).flatten();
        let mut refs = some_references(world, client, &[0, 0, 1, 2]);
        if world.dice.one_in(6) {
            refs.extend(world.held(client, &[Kind::Queue, Kind::Sealed]));
        }
        let alias = some_references(world, client, &[0, 0, 0, 1]).pop();
        Self { bytes, block, refs, alias, failure: world.dice.rarely(10, &["it broke"]) }
    }

    pub fn value(&self) -> Value<'_> {
        let payload = self.block.map_or(Payload::Bytes(&self.bytes), Payload::Block);
        Value { payload, refs: self.refs.clone(), ..Value::default() }
    }

    pub fn fulfilment(&self) -> Fulfilment<'_> {
        Fulfilment { value: self.value(), alias: self.alias, failure: self.failure }
    }
}

/// A sealed block, or a loan that the client gives up. Either begins with its handle.
fn block(world: &mut World, client: ClientId) -> Option<Block> {
    let actor = &world.actors[&client];
    let blocks = actor.holding(&[Kind::Loan, Kind::Sealed]).into_iter();
    let index = world.dice.pick(blocks.filter(|&index| actor.holds[index].block.len >= 8))?;
    let hold = actor.holds[index].clone();
    if hold.kind == Kind::Loan {
        world.actor(client).holds.remove(index);
        if hold.view.is_none() {
            let Block { handle, len, .. } = hold.block;
            let bytes = &payload(handle.0, len);
            world.tell(client, Request::Write { handle, offset: 0, bytes });
        }
    }
    Some(hold.block)
}

/// One that the client holds; or now and then another's, or one that may be long gone.
pub fn reference(world: &mut World, client: ClientId) -> Option<Handle> {
    let holder = match world.dice.below(20) {
        0 => return world.dice.pick(world.ledger.ever_seen.iter().copied()),
        1..=3 => world.someone(|_| true)?,
        _ => client,
    };
    let handles = world.actors[&holder].holds.iter().map(|hold| hold.block.handle);
    world.dice.pick(handles.filter(|&it| matches!(Held::from_handle(it), Some(Held::Ref(_)))))
}

pub fn some_references(world: &mut World, client: ClientId, counts: &[usize]) -> Vec<Handle> {
    (0..world.dice.of(counts)).filter_map(|_| reference(world, client)).collect()
}

/// One of the client's promises, which it is about to keep. If it has none, it asks for some.
pub fn use_promise(world: &mut World, client: ClientId) -> Option<Handle> {
    let Some(index) = world.dice.pick(world.actors[&client].holding(&[Kind::Promise])) else {
        promise(world, client);
        return None;
    };
    let hold = &mut world.actor(client).holds[index];
    hold.kind = Kind::Ref;
    Some(hold.block.handle)
}

/// Sends a request with or without asking for an answer.
pub fn send(world: &mut World, client: ClientId, request: Request<'_>) -> Option<()> {
    if world.dice.one_in(2) {
        world.tell(client, request);
    } else {
        world.ask(client, Purpose::Nothing, request);
    }
    Some(())
}

pub fn can_wait(world: &World, client: ClientId) -> Option<()> {
    (world.actors[&client].unanswered.len() < 12).then_some(())
}

fn promise(world: &mut World, client: ClientId) -> Option<()> {
    can_wait(world, client)
        .filter(|()| world.broker.state.objects.refs().table.len() < MOST_CELLS)?;
    let count = world.dice.rarely(20, &[0, u32::MAX]).unwrap_or(world.dice.of(&[1, 2, 4]));
    let request =
        Request::Promise { count, spare: world.dice.one_in(5), timeout: world.dice.timeout() };
    world.ask(client, Purpose::Hold(Kind::Promise), request);
    Some(())
}

fn fulfil(world: &mut World, client: ClientId) -> Option<()> {
    let is_wrong = world.dice.one_in(12);
    let promise = if is_wrong { reference(world, client) } else { use_promise(world, client) }?;
    let draft = Draft::new(world, client);
    send(world, client, Request::Fulfil { promise, fulfilment: draft.fulfilment() })
}

fn share(world: &mut World, client: ClientId) -> Option<()> {
    let other = world.someone(|_| true)?;
    let handle = reference(world, other)?;
    world.ask(client, Purpose::Hold(Kind::Ref), Request::Hold { handle });
    Some(())
}

fn let_go(world: &mut World, client: ClientId) -> Option<()> {
    let kind = world.dice.rarely(8, &[Kind::Promise]).unwrap_or(Kind::Ref);
    let index = world.dice.pick(world.actors[&client].holding(&[kind]))?;
    let handle = world.actor(client).holds.remove(index).block.handle;
    send(world, client, Request::Release { handle })
}

fn fetch(world: &mut World, client: ClientId) -> Option<()> {
    can_wait(world, client)?;
    let (refs, timeout) = (some_references(world, client, &[1, 1, 2, 4]), world.dice.timeout());
    world.ask(client, Purpose::Nothing, Request::Fetch { refs, timeout, task: None });
    Some(())
}

fn wait(world: &mut World, client: ClientId) -> Option<()> {
    can_wait(world, client)?;
    let (refs, timeout) = (some_references(world, client, &[1, 3, 5]), world.dice.timeout());
    let count = world.dice.below(refs.len() as u64 + 2) as u32;
    world.ask(client, Purpose::Nothing, Request::Wait { refs, count, timeout, task: None });
    Some(())
}

fn name(world: &mut World, client: ClientId) -> Option<()> {
    let name = world.dice.of(&["x", "x", "y", "z", ""]);
    let request = match world.dice.below(4) {
        0 => Request::Unname { name },
        1 => Request::LookUp { name },
        _ => {
            Request::Name { handle: reference(world, client)?, name, replace: world.dice.one_in(2) }
        }
    };
    world.ask(client, Purpose::Hold(Kind::Ref), request);
    Some(())
}

fn look(world: &mut World, client: ClientId) -> Option<()> {
    let from = if world.dice.one_in(4) { world.dice.extreme() } else { 0 };
    let request = match world.dice.below(5) {
        0 => Request::DescribeObject { handle: reference(world, client)? },
        1 => Request::ListObjects { from, named: world.dice.one_in(2) },
        2 => Request::ListTasks { from },
        3 => Request::CountWorkers { function: "f" },
        _ => Request::DescribeScheduler {},
    };
    world.ask(client, Purpose::Nothing, request);
    Some(())
}
