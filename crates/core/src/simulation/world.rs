//! What the daemon's loop does: it carries frames, hang-ups and the time to the broker.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;
use std::{env, fmt, mem};

use brokerd_protocol::wire::PREFIX_BYTES;
use brokerd_protocol::{Handle, Request};

use super::actor::{Actor, Kind, Life, Purpose};
use super::audit;
use super::dice::Dice;
use super::drive::Drive;
use super::ledger::Ledger;
use super::model::{Cause, Letter, Model};
use super::tape::{Move, Tape};
use crate::ids::Caller;
use crate::ids::Held;
use crate::simulation::rig::Rig;
use crate::{ClientId, Peer, Time};

/// A frame that is published during one turn is handled in the next, so it never lies this long.
const LONGEST_LAG: Duration = Duration::from_millis(100);

pub struct World {
    pub broker: Rig,
    pub dice: Dice,
    pub now: Time,
    pub actors: BTreeMap<ClientId, Actor>,
    /// The frames that are published but not yet handled, in the order of their stamps.
    pub frames: VecDeque<(ClientId, Vec<u8>)>,
    pub model: Model,
    pub ledger: Ledger,
    /// With a disk, queues may be durable, and the model and the ledger are not kept.
    pub drive: Option<Drive>,
    /// How long frames tend to lie in the rings.
    pub lag: u64,
    pub last_tag: u64,
    is_flushed: bool,
    is_traced: bool,
}

impl World {
    pub fn new(seed: u64) -> Self {
        Self::with_budgets(seed, &[64 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20])
    }

    /// One whose budget allows for direct rings.
    pub fn roomy(seed: u64) -> Self {
        Self::with_budgets(seed, &[256 << 10, 1 << 20, 1 << 20])
    }

    /// One that is short of memory.
    pub fn cramped(seed: u64) -> Self {
        Self::with_budgets(seed, &[64 << 10, 64 << 10, 256 << 10])
    }

    /// Gives it a spill file of some size.
    pub fn spilling(mut self) -> Self {
        let size = self.broker.state.budget() * self.dice.of(&[1, 8, 8, 64]) / 2;
        self.set_spill_size(size);
        self
    }

    pub fn set_spill_size(&mut self, size: u64) {
        self.broker.host.record(|| Move::SpillSize(size));
        self.broker.state.set_spill_size(&mut self.broker.host, size);
    }

    fn with_budgets(seed: u64, budgets: &[u64]) -> Self {
        let mut dice = Dice::new(seed);
        let budget = dice.of(budgets);
        let now = Time(1_000_000_000);
        Self {
            broker: Rig::new(budget, seed, now),
            now,
            actors: BTreeMap::new(),
            frames: VecDeque::new(),
            model: Model::default(),
            ledger: Ledger::default(),
            drive: None,
            lag: dice.of(&[1, 1, 2, 5]),
            // Above every handle, since a loan's handle is its tag.
            last_tag: 1 << 60,
            is_flushed: true,
            is_traced: env::var_os("BROKERD_SIM_TRACE").is_some(),
            dice,
        }
    }

    pub fn recorded(mut world: Self, seed: u64) -> Self {
        world.broker.host.tape =
            Some(Tape::new(world.broker.state.budget(), seed, world.now).into());
        world
    }

    pub fn trace(&self, line: fmt::Arguments<'_>) {
        if self.is_traced {
            println!("{:.400}", line.to_string());
        }
    }

    pub fn actor(&mut self, client: ClientId) -> &mut Actor {
        self.actors.get_mut(&client).expect("the client is known")
    }

    /// A client of which `is_wanted` holds.
    pub fn someone(&mut self, is_wanted: impl Fn(&Actor) -> bool) -> Option<ClientId> {
        self.dice.pick(self.actors.iter().filter(|(_, actor)| is_wanted(actor)).map(|(&id, _)| id))
    }

    /// The handle of one of a client's holds of these kinds.
    pub fn held(&mut self, client: ClientId, kinds: &[Kind]) -> Option<Handle> {
        let actor = &self.actors[&client];
        self.dice.pick(actor.holding(kinds)).map(|index| actor.holds[index].block.handle)
    }

    pub fn connect(&mut self, peer: Peer) -> ClientId {
        let (client, number) = self.broker.connect(&peer, self.now);
        self.trace(format_args!("{client:?} connects as {peer:?}"));
        self.actors.insert(client, Actor::new(peer, number));
        client
    }

    /// Publishes a request that wants no answer.
    pub fn tell(&mut self, client: ClientId, request: Request<'_>) {
        self.publish(client, 0, &request);
    }

    /// Publishes a request that must be answered exactly once, and returns its id.
    pub fn ask(&mut self, client: ClientId, purpose: Purpose, request: Request<'_>) -> u64 {
        let actor = self.actor(client);
        actor.last_id += 1;
        let id = actor.last_id;
        actor.unanswered.insert(id, purpose);
        self.publish(client, id, &request);
        id
    }

    fn publish(&mut self, client: ClientId, id: u64, request: &Request<'_>) {
        let mut frame = Vec::new();
        request.encode(id, &mut frame);
        self.frames.push_back((client, frame));
    }

    /// Handles all that is published, and flushes.
    pub fn turn(&mut self) {
        self.handle_frames(self.frames.len());
        self.flush();
        self.check_progress();
    }

    pub fn handle_frames(&mut self, len: usize) {
        for _ in 0..len {
            let Some((client, frame)) = self.frames.front().cloned() else { return };
            let (id, request) = Request::decode(&frame[PREFIX_BYTES..]);
            let mut request = request.expect("the clients' frames decode");
            // The model's requeue is one step, and one that waits for the disk is several.
            let queues = self.broker.state.queues.table();
            if matches!(request, Request::Requeue { .. })
                && queues.values().any(|it| it.messages.bundles().next().is_some())
            {
                request = Request::Status {};
            }
            let is_streamed = id == 0 || matches!(request, Request::Put { ticket: Some(_), .. });
            if !is_streamed {
                // The broker would do so itself, but the model wants one cause at a time.
                self.flush();
            }
            self.frames.pop_front();
            let letters = Letter::all_in(&request, &self.broker.host);
            if self.is_traced {
                let tags: Vec<u64> = letters.iter().map(|letter| letter.tag).collect();
                self.trace(format_args!("{client:?} #{id} {tags:?} {}", brief(&request)));
            }
            self.broker.host.record(|| Move::Send(client, vec![frame.clone()], self.now));
            self.broker.handle(client, id, request.clone(), self.now);
            self.check(Cause::Request(Caller { client, id }, &request, letters), !is_streamed);
        }
    }

    pub fn flush(&mut self) {
        if !self.is_flushed {
            self.trace(format_args!("flush at {:?}", self.now));
            self.broker.flush(self.now);
            self.check(Cause::Other, true);
        }
    }

    pub fn pass(&mut self, time: Duration) {
        if time >= LONGEST_LAG {
            self.handle_frames(self.frames.len());
        }
        self.flush();
        (self.now, self.is_flushed) = (self.now + time, false);
        self.flush();
    }

    pub fn finish_trim(&mut self, index: usize) {
        let host = &mut self.broker.host;
        // A real host finishes them in order.
        let extent = host.trimming.remove(if host.tape.is_some() { 0 } else { index });
        host.record(|| Move::Trimmed);
        self.broker.state.trimmed(extent);
        self.check(Cause::Other, false);
    }

    pub fn finish_transfer(&mut self, index: usize, fails: bool) {
        self.trace(format_args!("{:?} ends; fails: {fails}", self.broker.host.transfers[index].0));
        let report = self.broker.host.carry_out(index, fails);
        self.broker.host.record(|| Move::Transferred(report.clone()));
        self.broker.state.transferred(&mut self.broker.host, report);
        self.check(Cause::Other, false);
    }

    /// Lets the disk work, until it has nothing to do.
    pub fn finish_transfers(&mut self) {
        for _ in 0..10_000 {
            self.flush();
            if self.broker.host.transfers.is_empty() {
                return;
            }
            self.finish_transfer(0, false);
        }
        panic!("bytes go to the disk and back for ever");
    }

    /// Ends a connection, whose last frames are handled first.
    pub fn hang_up(&mut self, client: ClientId) {
        let last = self.frames.iter().rposition(|(sender, _)| *sender == client);
        self.handle_frames(last.map_or(0, |last| last + 1));
        self.trace(format_args!("{client:?} hangs up"));
        let actor = self.actor(client);
        actor.life = Life::Lingering;
        actor.holds.retain(|hold| hold.view.is_some());
        let has_views = !actor.holds.is_empty() || actor.writing.is_some();
        if !self.broker.hang_up(client) {
            assert!(!has_views, "{client:?} is forgotten, though it has views");
            self.actors.remove(&client);
        }
        self.check(Cause::HangUp(client), false);
    }

    pub fn unmap(&mut self, client: ClientId) {
        self.trace(format_args!("{client:?} unmaps"));
        self.actors.remove(&client);
        self.broker.unmap(client);
        self.check(Cause::Other, false);
    }

    /// A restart, with whatever frames are on their way.
    pub fn hand_over(&mut self) {
        self.flush();
        self.trace(format_args!("a handover begins"));
        self.broker.take_back_all(self.now);
        self.check(Cause::Other, false);
        self.broker.hand_over(self.now);
        self.check(Cause::Other, true);
    }

    /// A handle that some queue has or had, whoever holds it.
    pub fn any_queue(&mut self) -> Option<Handle> {
        self.dice.pick(self.model.ever_seen.iter().map(|&id| Held::Queue(id).handle()))
    }

    /// Follows up a call into the broker.
    pub fn check(&mut self, cause: Cause<'_>, is_flushed: bool) {
        self.is_flushed = is_flushed;
        let outputs = mem::take(&mut self.broker.host.outputs);
        for output in outputs.iter().filter(|_| self.is_traced) {
            let Caller { client, id } = output.to;
            self.trace(format_args!("    -> {client:?} #{id} {}", brief(&output.event())));
        }
        if let Some(drive) = &mut self.drive {
            drive.follow(&self.broker, cause, &outputs);
        } else {
            self.ledger.follow(&self.broker, &cause, &outputs, is_flushed);
            self.model.follow(&self.broker, cause, &outputs, is_flushed);
        }
        for output in &outputs {
            if let Some(actor) = self.actors.get_mut(&output.to.client) {
                actor.receive(output, &mut self.broker.host);
            }
        }
        audit::CHECKS.iter().for_each(|check| check(self));
        self.check_progress();
    }

    /// Follows up what a client has done without the broker.
    pub fn check_again(&mut self) {
        self.check(Cause::Other, self.is_flushed);
    }

    /// Also due when a client has taken a ticket and sent nothing, as it may if nobody waits.
    fn check_progress(&self) {
        let has_rogue = self.actors.values().any(|actor| actor.life == Life::Rogue);
        if self.is_flushed
            && self.frames.is_empty()
            && !has_rogue
            && self.drive.is_none()
            && !self.broker.state.objects.awaits_disk()
        {
            self.model.assert_nobody_waits_in_vain(&self.broker);
        }
    }
}

/// A frame's fields, with each payload cut down to the bytes of its tag.
fn brief(frame: &impl fmt::Debug) -> String {
    let text = format!("{frame:?}");
    let mut parts = text.split("Bytes([");
    let head = parts.next().unwrap_or_default().to_owned();
    parts.fold(head, |text, part| {
        let (bytes, rest) = part.split_once("])").unwrap_or_default();
        let bytes: Vec<&str> = bytes.split_terminator(", ").collect();
        format!("{text}{} bytes [{}]{rest}", bytes.len(), bytes[..bytes.len().min(8)].join(" "))
    })
}
