//! Puts of every kind, loans, epochs and registered producers.

use brokerd_protocol::limits::MAX_LIGHT_BYTES;
use brokerd_protocol::{Block, Handle, Headers, Payload, Post, Request, Ticket};

use super::Family;
use crate::ClientId;
use crate::simulation::actor::{Hold, Kind, Life, Purpose};
use crate::simulation::host::{TAG_HEADER, payload};
use crate::simulation::world::World;

pub const ALL: Family = &[
    (25, put),
    (8, stream),
    (6, put_many),
    (12, loan),
    (12, put_block),
    (2, seal),
    (2, end_epoch),
    (1, register),
    (1, finish),
];

/// What a post borrows.
struct Draft {
    bytes: Vec<u8>,
    headers: Vec<u8>,
    rest: Post<'static>,
}

impl Draft {
    /// `is_plain` keeps a stream fit for a direct ring.
    fn new(world: &mut World, client: ClientId, len: u64, is_plain: bool) -> Self {
        world.last_tag += 1;
        let odds = if is_plain { u64::MAX } else { 10 };
        let refs = world
            .dice
            .one_in(odds)
            .then(|| world.held(client, &[Kind::Queue, Kind::Sealed, Kind::Ref, Kind::Promise]));
        let rest = Post {
            refs: refs.flatten().into_iter().collect(),
            priority: world.dice.of(&[0, 0, 1, -1, i64::MIN, i64::MAX]),
            delay: world.dice.rare_duration(odds).unwrap_or_default(),
            ttl: world.dice.rare_duration(odds).filter(|ttl| !ttl.is_zero()),
            ..Post::default()
        };
        let tag = world.last_tag.to_string();
        let headers = Headers::encode((len < 8).then_some((TAG_HEADER, tag.as_str())));
        Self { bytes: payload(world.last_tag, len), headers, rest }
    }

    fn random(world: &mut World, client: ClientId) -> Self {
        let len = world.dice.rarely(6, &[0, 512, 513, 700, 5000, 20_000]).unwrap_or(40);
        Self::new(world, client, len, false)
    }

    fn post(&self) -> Post<'_> {
        let (payload, headers) =
            (Payload::Bytes(&self.bytes), Headers::from_encoded(&self.headers));
        Post { payload, headers, ..self.rest.clone() }
    }
}

fn inlet(world: &mut World, client: ClientId) -> Option<Handle> {
    world.held(client, &[Kind::Queue, Kind::Topic])
}

/// Whether it has so many puts waiting that more would only slow the run down.
pub fn is_swamped(world: &World, client: ClientId) -> bool {
    world.actors[&client].unanswered.len() > 12 || world.model.len() > 50
}

/// Puts on credit if there is any: the frame goes first, and the ticket is taken after it.
pub fn send(world: &mut World, client: ClientId, queue: Handle, post: Post<'_>) {
    let ticket = world.actors[&client].credits.get(&queue).and_then(|&(end, size)| {
        let count = world.broker.host.count(client, end);
        let is_covered = post.size() <= size && post.weight() <= MAX_LIGHT_BYTES;
        (is_covered && count < end.count()).then(|| Ticket::new(end.index(), count))
    });
    let timeout = world.dice.timeout();
    let or_direct = !world.dice.one_in(50);
    let id = world.ask(
        client,
        Purpose::Nothing,
        Request::Put { queue, post, timeout, ticket, or_direct },
    );
    if let Some(ticket) = ticket {
        world.actor(client).life = Life::Putting(id, ticket);
        if !world.dice.one_in(6) {
            take_put_ticket(world, client);
        }
    }
}

/// The second half of a put on credit. With the ticket it has succeeded, and gets no answer.
pub fn take_put_ticket(world: &mut World, client: ClientId) {
    let Life::Putting(id, ticket) = world.actors[&client].life else { return };
    world.actor(client).life = Life::Running;
    if world.broker.host.take(client, ticket, 1) {
        world.trace(format_args!("{client:?} takes the ticket of #{id}"));
        let awaited = world.actor(client).unanswered.remove(&id);
        assert!(awaited.is_some(), "put {id} of {client:?} has both a ticket and an answer");
    }
}

fn put(world: &mut World, client: ClientId) -> Option<()> {
    let queue = inlet(world, client).filter(|_| !is_swamped(world, client))?;
    let draft = Draft::random(world, client);
    send(world, client, queue, draft.post());
    Some(())
}

fn stream(world: &mut World, client: ClientId) -> Option<()> {
    let queue = inlet(world, client).filter(|_| !is_swamped(world, client))?;
    stream_to(world, client, queue);
    Some(())
}

pub fn stream_to(world: &mut World, client: ClientId, queue: Handle) {
    for _ in 0..world.dice.below(12) {
        take_put_ticket(world, client);
        let draft = Draft::new(world, client, 16, true);
        send(world, client, queue, draft.post());
    }
}

fn put_many(world: &mut World, client: ClientId) -> Option<()> {
    let queue = inlet(world, client).filter(|_| !is_swamped(world, client))?;
    let drafts: Vec<_> = (0..world.dice.below(8)).map(|_| Draft::random(world, client)).collect();
    let (posts, timeout) = (drafts.iter().map(Draft::post).collect(), world.dice.timeout());
    world.ask(
        client,
        Purpose::Nothing,
        Request::PutMany { queue, posts, timeout, batch: None, more: false, ticket: None },
    );
    Some(())
}

/// Takes a spare block if there is one, and otherwise asks.
fn loan(world: &mut World, client: ClientId) -> Option<()> {
    let budget = world.broker.state.budget();
    let large = [0, 100, 4096, 9000, budget.min(1 << 18) / 5, budget.min(1 << 18) / 8 * 7];
    let len = world.dice.rarely(2, &large).unwrap_or(1000);
    let (actor, host) = (world.actors.get_mut(&client)?, &mut world.broker.host);
    let stocks = actor.spares.range_mut(len..=len + len / 4 + 64);
    let spare = (stocks.flat_map(|(_, stock)| std::iter::from_fn(|| stock.pop_front())))
        .find(|&(_, ticket)| host.take(client, ticket, 1));
    if let Some((block, _)) = spare {
        actor.map(Kind::Loan, Block { len, ..block }, host);
        world.trace(format_args!("{client:?} takes the spare {block:?}"));
    } else if !is_swamped(world, client) {
        let sizes = vec![len; world.dice.rarely(6, &[2, 3]).unwrap_or(1)];
        let queue = inlet(world, client).filter(|_| !world.dice.one_in(4));
        let request = Request::Loan { sizes, queue, timeout: world.dice.timeout() };
        world.ask(client, Purpose::Hold(Kind::Loan), request);
    }
    Some(())
}

/// Removes a loan from the client's holds, written and perhaps cut short.
fn finish_loan(world: &mut World, client: ClientId) -> Option<Hold> {
    let index = world.dice.pick(world.actors[&client].holding(&[Kind::Loan]))?;
    let mut hold = world.actor(client).holds.remove(index);
    let handle = hold.block.handle;
    hold.block.len /= world.dice.rarely(4, &[3, u64::MAX]).unwrap_or(1);
    let bytes = payload(handle.0, hold.block.len);
    match &mut hold.view {
        Some(view) => *view = bytes.into(),
        None => world.tell(client, Request::Write { handle, offset: 0, bytes: &bytes }),
    }
    Some(hold)
}

/// Puts a loan, or passes on a block that the client holds.
fn put_block(world: &mut World, client: ClientId) -> Option<()> {
    let queue = inlet(world, client).filter(|_| !is_swamped(world, client))?;
    let is_loan = !world.dice.one_in(5);
    let keep = !is_loan || world.dice.one_in(8);
    let block = if is_loan {
        let hold = finish_loan(world, client)?;
        world.actor(client).holds.extend(keep.then(|| Hold { kind: Kind::Kept, ..hold.clone() }));
        hold.block
    } else {
        let actor = &world.actors[&client];
        actor.holds[world.dice.pick(actor.holding(&[Kind::Sealed, Kind::Received]))?].block
    };
    // Only a loan is known to begin with a tag that no other message has.
    let draft = Draft::new(world, client, if is_loan { block.len.min(8) } else { 0 }, false);
    send(world, client, queue, Post { payload: Payload::Block(block), keep, ..draft.post() });
    Some(())
}

fn seal(world: &mut World, client: ClientId) -> Option<()> {
    let hold = finish_loan(world, client)?;
    let Block { handle, len, .. } = hold.block;
    world.actor(client).holds.push(Hold { kind: Kind::Sealed, ..hold });
    world.ask(client, Purpose::Nothing, Request::Seal { handle, len });
    Some(())
}

fn end_epoch(world: &mut World, client: ClientId) -> Option<()> {
    let (producer, queue) = match world.dice.pick(world.actors[&client].producers.clone()) {
        Some((producer, queue)) => (Some(producer), queue),
        None => (None, world.held(client, &[Kind::Queue])?),
    };
    let timeout = world.dice.timeout();
    world.ask(client, Purpose::Nothing, Request::EndEpoch { queue, producer, timeout });
    Some(())
}

fn register(world: &mut World, client: ClientId) -> Option<()> {
    let queue = world.held(client, &[Kind::Queue])?;
    for _ in 0..=world.dice.below(3) {
        world.ask(client, Purpose::Producer(queue), Request::Register { queue });
    }
    Some(())
}

fn finish(world: &mut World, client: ClientId) -> Option<()> {
    let index = world.dice.index(world.actors[&client].producers.len())?;
    let (producer, _) = world.actor(client).producers.remove(index);
    let failure = world.dice.rarely(2, &["it broke"]);
    world.ask(client, Purpose::Nothing, Request::Finish { producer, failure });
    Some(())
}
