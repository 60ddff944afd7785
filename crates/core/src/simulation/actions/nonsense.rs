//! What a broken client does.

use brokerd_protocol::{Block, Get, Handle, Hello, Payload, Post, Request, Settings, Ticket};

use super::Family;
use crate::ClientId;
use crate::simulation::actor::{Kind, Life, Purpose};
use crate::simulation::host::payload;
use crate::simulation::tape::Move;
use crate::simulation::world::World;

pub const ALL: Family = &[(3, misuse_queue), (2, misuse_object), (1, open_extreme), (1, scribble)];

/// A queue that may be gone, of the wrong kind or not the client's, and numbers at the edges.
fn misuse_queue(world: &mut World, client: ClientId) -> Option<()> {
    let queue = world.any_queue()?;
    let (number, timeout) = (world.dice.extreme(), world.dice.timeout());
    world.last_tag += 1;
    let bytes = payload(world.last_tag, 8);
    let post = Post { payload: Payload::Bytes(&bytes), ..Post::default() };
    let request = match world.dice.below(13) {
        0 => Request::Get(Get { queue, timeout, count: Some(number as u32), ..Get::default() }),
        1 => Request::Get(Get { queue, timeout, cursor: Some(number as u32), ..Get::default() }),
        2 => Request::Put {
            queue,
            post,
            timeout,
            ticket: Some(Ticket::new(4095, number)),
            or_direct: false,
        },
        3 => {
            let post = Post { refs: vec![Handle(number << 2)], ..post };
            Request::Put { queue, post, timeout, ticket: None, or_direct: false }
        }
        4 => Request::Loan { sizes: vec![number; 2], queue: Some(queue), timeout },
        5 => Request::Peek { queue, count: number as u32, which: Default::default() },
        6 => Request::EndEpoch { queue, producer: Some(number), timeout },
        7 => Request::Join { queue, timeout, tasks: true },
        8 => Request::Subscribe { topic: queue, group: Some(""), settings: Box::default() },
        9 => Request::ListQueues { from: number },
        10 => Request::Took { lane: number },
        11 => Request::CloseDirect { number },
        _ => Request::Hello(Hello::default()),
    };
    world.ask(client, Purpose::Hold(Kind::Loan), request);
    Some(())
}

/// Requests that must fail, on an object that may be another client's.
fn misuse_object(world: &mut World, client: ClientId) -> Option<()> {
    let owner = world.someone(|_| true)?;
    let handle = world.held(owner, &[Kind::Loan, Kind::Sealed, Kind::Received])?;
    let huge = world.dice.extreme().max(1 << 32);
    let request = match world.dice.below(7) {
        0 => Request::Seal { handle, len: huge },
        1 => Request::Write { handle, offset: huge, bytes: b"over" },
        2 => Request::Read { handle, offset: huge, len: 2 },
        3 => Request::Release { handle: Handle(huge << 2) },
        4 => Request::Ack { claim: huge, as_get: false },
        5 => Request::Pin { client: huge },
        _ => {
            let payload = Payload::Block(Block { handle, len: huge, offset: huge });
            let (queue, post) =
                (world.any_queue()?, Post { payload, keep: true, ..Post::default() });
            Request::Put { queue, post, timeout: None, ticket: None, or_direct: false }
        }
    };
    world.ask(client, Purpose::Nothing, request);
    Some(())
}

fn open_extreme(world: &mut World, client: ClientId) -> Option<()> {
    let number = world.dice.extreme();
    let mut settings = Box::new(Settings::new());
    match world.dice.below(5) {
        0 => settings.max_items = Some(number),
        1 => settings.max_bytes = Some(number),
        2 => settings.max_attempts = Some(number as u32),
        3 => settings.ttl_us = Some(number),
        _ => *settings = Settings::new().order("shuffle".parse().ok()?).min_after_dequeue(number),
    }
    let request = Request::Open { name: None, settings, existing: false };
    world.ask(client, Purpose::Hold(Kind::Queue), request);
    Some(())
}

/// Writes anything to its words, which gets it at most what it was offered.
fn scribble(world: &mut World, client: ClientId) -> Option<()> {
    world.actors[&client].peer.rings.then_some(())?;
    // Otherwise it could disown takes that the model has counted, and the broker not yet.
    world.ask(client, Purpose::Nothing, Request::Status {});
    world.turn();
    world.trace(format_args!("{client:?} scribbles"));
    world.actor(client).life = Life::Rogue;
    for (&(_, index), word) in world.broker.host.words.range((client, 0)..=(client, usize::MAX)) {
        let near = word.count() + world.dice.below(4);
        word.skip_to(if world.dice.one_in(2) { near } else { world.dice.extreme() >> 1 });
        world.broker.host.record(|| Move::Scribble(client, index, word.count()));
    }
    world.model.take_forfeits(client, &world.broker.host);
    Some(())
}
