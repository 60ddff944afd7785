//! Calls, in a world of their own: [callers] and [handlers] that lag, cancel and
//! die, and a [ledger] of what each call was promised.

mod callers;
mod handlers;
mod ledger;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;
use std::{env, mem};

use brokerd_protocol::wire::PREFIX_BYTES;
use brokerd_protocol::{Block, Event, Handle, Payload, Request};

use self::callers::Made;
use self::handlers::{Accept, Job};
use self::ledger::Ledger;
use super::dice::Dice;
use super::host::{Output, payload};
use super::tape::{Move, Tape};
use super::{for_each_seed, seeds};
use crate::simulation::rig::Rig;
use crate::{ClientId, Peer, Time};

const ACTIONS_PER_RUN: usize = 800;
const SERVICES: [&str; 2] = ["a", "b"];

/// Something that a client does, or that happens beside it. `None` if it cannot now.
type Action = fn(&mut World, ClientId) -> Option<()>;

const ACTIONS: &[(u64, Action)] = &[
    (20, World::hear),
    (3, World::borrow),
    (3, World::pass_time),
    (1, World::die),
    (1, World::hand_over),
    (10, World::call),
    (8, World::read_any),
    (1, World::poll_any),
    (2, World::cancel),
    (2, World::serve),
    (1, World::unserve),
    (1, World::drain),
    (8, World::accept),
    (10, World::take),
    (1, World::withdraw),
    (20, World::work),
];

#[derive(Default)]
struct Party {
    peer: Peer,
    /// What it has been sent and has not looked at.
    inbox: VecDeque<Output>,
    last_id: u64,
    loans: Vec<Block>,
    made: BTreeMap<u64, Made>,
    handlers: Vec<u64>,
    accepts: BTreeMap<u64, Accept>,
    jobs: BTreeMap<u64, Job>,
}

struct World {
    broker: Rig,
    dice: Dice,
    now: Time,
    parties: BTreeMap<ClientId, Party>,
    /// The frames that are published but not yet handled.
    frames: VecDeque<(ClientId, Vec<u8>)>,
    ledger: Ledger,
    is_traced: bool,
}

/// The bytes of a request or a response that is about to be sent.
enum Contents {
    Inline(Vec<u8>),
    Loan(Block),
}

impl Contents {
    fn payload(&self) -> Payload<'_> {
        match self {
            Self::Inline(bytes) => Payload::Bytes(bytes),
            Self::Loan(block) => Payload::Block(*block),
        }
    }
}

fn handle_of(payload: Payload<'_>) -> Option<Handle> {
    if let Payload::Block(block) = payload { Some(block.handle) } else { None }
}

impl World {
    fn party(&mut self, client: ClientId) -> &mut Party {
        self.parties.get_mut(&client).expect("the client is known")
    }

    fn connect(&mut self) -> ClientId {
        let (mapped, rings) =
            self.dice.of(&[(false, false), (true, false), (true, true), (true, true)]);
        let peer = Peer { mapped, rings, ..Peer::default() };
        let (client, _) = self.broker.connect(&peer, self.now);
        self.parties.insert(client, Party { peer, ..Party::default() });
        client
    }

    fn publish(&mut self, client: ClientId, id: u64, request: &Request<'_>) {
        let mut frame = Vec::new();
        request.encode(id, &mut frame);
        self.frames.push_back((client, frame));
    }

    fn tell(&mut self, client: ClientId, request: &Request<'_>) {
        self.publish(client, 0, request);
    }

    fn ask(&mut self, client: ClientId, request: &Request<'_>) -> u64 {
        self.party(client).last_id += 1;
        let id = self.party(client).last_id;
        self.publish(client, id, request);
        id
    }

    fn release(&mut self, client: ClientId, handle: Option<Handle>) {
        handle.into_iter().for_each(|handle| self.tell(client, &Request::Release { handle }));
    }

    /// `len` bytes that begin with `tag`, in a loan if the client has one that is large enough.
    fn contents(&mut self, client: ClientId, tag: u64, len: u64) -> Contents {
        let Some(block) = self.party(client).loans.pop_if(|block| block.len >= len) else {
            return Contents::Inline(payload(tag, len));
        };
        self.broker.host.fill(block.offset, &payload(tag, len));
        Contents::Loan(Block { len, ..block })
    }

    fn size(&mut self) -> u64 {
        self.dice.of(&[8, 8, 8, 600, 3000, 10_000])
    }

    /// Handles all that is published, and flushes.
    fn turn(&mut self) {
        while let Some((client, frame)) = self.frames.pop_front() {
            let (id, request) = Request::decode(&frame[PREFIX_BYTES..]);
            let request = request.expect("the clients' frames decode");
            if self.is_traced {
                println!("{:.300}", format!("{client:?} #{id} {request:?}"));
            }
            self.broker.host.record(|| Move::Send(client, vec![frame.clone()], self.now));
            self.broker.handle(client, id, request, self.now);
            self.check();
        }
        self.broker.flush(self.now);
        self.check();
    }

    /// Follows up a call into the broker.
    fn check(&mut self) {
        for output in mem::take(&mut self.broker.host.outputs) {
            if self.is_traced {
                println!("{:.300}", format!("    -> {:?} {:?}", output.to, output.event()));
            }
            if let Some(party) = self.parties.get_mut(&output.to.client) {
                self.ledger.follow(&output, &self.broker.host);
                party.inbox.push_back(output);
            }
        }
        for extent in mem::take(&mut self.broker.host.trimming) {
            self.broker.host.record(|| Move::Trimmed);
            self.broker.state.trimmed(extent);
        }
        self.broker.audit();
    }

    fn hear(&mut self, client: ClientId) -> Option<()> {
        let inbox = mem::take(&mut self.party(client).inbox);
        let has_news = !inbox.is_empty();
        for output in inbox {
            match output.event() {
                Event::Blocks { blocks } => self.party(client).loans.extend(blocks),
                _ if self.party(client).made.contains_key(&output.to.id) => {
                    self.hear_as_caller(&output)
                }
                _ => self.hear_as_handler(&output),
            }
        }
        has_news.then_some(())
    }

    fn borrow(&mut self, client: ClientId) -> Option<()> {
        let (size, timeout) = (self.size(), Some(self.dice.duration()));
        self.ask(client, &Request::LoanForCall { size, timeout });
        Some(())
    }

    fn pass_time(&mut self, _: ClientId) -> Option<()> {
        self.turn();
        self.now = self.now + Duration::from_millis(self.dice.of(&[1, 1, 5, 10, 30, 100, 700]));
        self.turn();
        Some(())
    }

    fn hand_over(&mut self, _: ClientId) -> Option<()> {
        self.broker.take_back_all(self.now);
        self.check();
        self.broker.hand_over(self.now);
        self.check();
        Some(())
    }

    fn die(&mut self, client: ClientId) -> Option<()> {
        self.dice.one_in(3).then(|| self.hang_up(client))
    }

    fn hang_up(&mut self, client: ClientId) {
        self.turn();
        if self.is_traced {
            println!("{client:?} hangs up");
        }
        self.parties.remove(&client);
        self.ledger.bury(client);
        if self.broker.hang_up(client) {
            self.broker.unmap(client);
        }
        self.check();
    }

    /// With handlers that keep working, a caller gets to the end of whichever call it waits for,
    /// however many others it leaves unread. Then everything is freed.
    fn wind_down(&mut self) {
        let standby = self.connect();
        SERVICES.iter().for_each(|service| self.register(standby, service, false));
        let made = |(&client, party): (&ClientId, &Party)| {
            party.made.keys().map(|&id| (client, id)).collect::<Vec<_>>()
        };
        let mut open: Vec<_> = self.parties.iter().flat_map(made).collect();
        open.iter().for_each(|&(client, id)| self.stop_waiting(client, id, false));
        while let Some(index) = self.dice.index(open.len()) {
            let (client, id) = open.swap_remove(index);
            // A step of a sequence cannot pass an earlier one that is paused.
            let is_step = self.party(client).made[&id].is_step;
            for round in 0.. {
                assert!(round < 1000, "{client:?} waits for ever for its call #{id}");
                if !self.party(client).made.contains_key(&id) {
                    break;
                }
                if is_step && round == 100 {
                    self.forget(client, id);
                }
                while self.read(client, id).is_some() {}
                for handler in self.parties.keys().copied().collect::<Vec<_>>() {
                    self.hear(handler);
                    self.keep_working(handler);
                }
                self.turn();
            }
        }
        for client in self.parties.keys().copied().collect::<Vec<_>>() {
            self.hang_up(client);
        }
        self.turn();
        let memory = &self.broker.state.objects;
        assert_eq!((memory.used(), memory.usage().live), (0, 0));
    }
}

fn run(seed: u64, restore_every: usize) -> World {
    play(seed, ACTIONS_PER_RUN, restore_every, false)
}

pub fn record_calls(seed: u64, actions: usize) -> Tape {
    Tape::of(play(seed, actions, usize::MAX, true).broker)
}

fn play(seed: u64, actions: usize, restore_every: usize, is_recorded: bool) -> World {
    let (mut dice, now) = (Dice::new(seed), Time(1_000_000_000));
    let budget = dice.of(&[64 << 10, 256 << 10, 256 << 10, 1 << 20]);
    let (clients, lag) = (dice.of(&[1, 2, 3, 4]), dice.of(&[1, 1, 2, 5]));
    let mut menu = Vec::new();
    for &(weight, action) in ACTIONS {
        menu.extend((0..weight * dice.of(&[0, 1, 1, 1, 1, 1, 4])).map(|_| action));
    }
    let mut broker = Rig::new(budget, seed, now);
    broker.host.tape = is_recorded.then(|| Tape::new(budget, seed, now).into());
    let mut world = World {
        broker,
        dice,
        now,
        parties: BTreeMap::new(),
        frames: VecDeque::new(),
        ledger: Ledger::default(),
        is_traced: env::var_os("BROKERD_SIM_TRACE").is_some(),
    };
    for count in 1..=actions {
        while world.parties.len() < clients {
            world.connect();
        }
        let client = world.dice.pick(world.parties.keys().copied()).expect("there is a client");
        (0..4).find_map(|_| world.dice.of(&menu)(&mut world, client));
        if world.dice.one_in(lag) {
            world.turn();
        }
        if count % restore_every == 0 {
            world.broker.save_and_restore();
        }
    }
    world.wind_down();
    world
}

#[test]
fn calls_keep_their_promises() {
    for_each_seed(seeds(16), |seed| drop(run(seed, usize::MAX)));
}

#[test]
fn restored_calls_give_the_same_outputs() {
    for_each_seed(seeds(2), |seed| {
        assert_eq!(run(seed, usize::MAX).broker.host.digest(), run(seed, 37).broker.host.digest());
    });
}
