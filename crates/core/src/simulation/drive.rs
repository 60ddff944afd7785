//! Durable queues: the same clients, and the real log on a disk that lags, fails and loses power.
//!
//! The model does not know that a put may wait for a sync, so it sits these runs out. In its place,
//! what a power cut would leave is compared with what the broker has and has promised.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::time::Duration;

use brokerd_protocol::{Event, Order, Request};

use super::actions::Menu;
use super::actor::Life;
use super::copies::Copies;
use super::host::Output;
use super::model::Cause;
use super::tape::{Move, Tape};
use super::world::World;
use super::{ACTIONS_PER_RUN, for_each_seed, seeds};
use crate::ids::{Caller, Held};
use crate::queues::Queues;
use crate::simulation::rig::Rig;
use crate::{Change, Limits, Peer, Quota, SPILL_ADDRESS, Stored};
use brokerd_log::simulated::{Simulated, messages_of};
use brokerd_log::{Catalog, Log, Pace};

const SEGMENT_BYTES: u64 = 8192;

pub struct Drive {
    folder: Simulated,
    log: Log<Simulated>,
    /// The number of the last change that the log has been given.
    through: u64,
    reports: VecDeque<Stored>,
    /// The payloads of the puts that await an answer, and whether they are a batch.
    puts: BTreeMap<Caller, (Vec<Vec<u8>>, bool)>,
    ever_synced: BTreeSet<Vec<u8>>,
    /// For each other request whose success promises a sync: a change that this must cover.
    promises: BTreeMap<Caller, u64>,
    /// Before this step: the last change, and the claims on durable messages.
    last_change: u64,
    claims: BTreeSet<Caller>,
    copies: Copies,
}

fn open(folder: &Simulated) -> Log<Simulated> {
    Log::new(Catalog::read(folder.clone()).unwrap(), 7, SEGMENT_BYTES)
}

/// Each message in a folder, by its key.
fn payloads(folder: Simulated) -> BTreeMap<u64, Vec<u8>> {
    let messages = messages_of(&mut Catalog::read(folder).unwrap());
    messages.into_iter().map(|(key, (_, payload))| (key, payload)).collect()
}

fn load(folder: &Simulated, broker: &mut Rig) {
    broker.host.logged = payloads(folder.clone());
    let (mut catalog, mut buffer) = (Catalog::read(folder.clone()).unwrap(), Vec::new());
    let mut restorer = broker
        .state
        .restore(&mut broker.host, catalog.index.highest, &catalog.index.queues)
        .unwrap();
    for segment in catalog.numbers() {
        for entry in catalog.entries_in(segment).unwrap() {
            let (metadata, payload) = catalog.message(entry, &mut buffer).unwrap();
            restorer.add(&metadata, payload).expect("what fitted before fits again");
        }
    }
}

/// All that a cold start must bring back, in words.
fn picture(broker: &Rig) -> Vec<String> {
    let (mut lines, objects) = (Vec::new(), &broker.state.objects);
    let queues = &broker.state.queues;
    let named: BTreeMap<_, _> =
        queues.names().values().chain(queues.groups()).map(|&id| (queues.label(id), id)).collect();
    for (name, id) in named {
        let queue = &queues.table()[id];
        if !queue.rules.durable {
            continue;
        }
        let facts = (queue.phase, &queue.rules.encode(), objects.user_of(queue.payer));
        lines.push(format!("{name} {facts:?}"));
        let claims = broker.state.queues.claims();
        let claims = claims.filter(|(.., claim)| claim.queue == id && queue.may_have_backlog());
        let [bundled, delayed] = [&queue.messages.backlog, &queue.messages.delayed]
            .map(|it| broker.look_into(it.bundles()));
        let ready = claims
            .map(|(.., claim)| &claim.message)
            .chain(queue.offered())
            .chain(&bundled)
            .chain(queue.messages.backlog.iter());
        let delayed = queue.messages.delayed.iter().chain(&delayed).map(|it| (true, it.serial, it));
        let mut messages: Vec<_> = ready.map(|it| (false, it.serial, it)).chain(delayed).collect();
        messages.sort_by_key(|&(is_delayed, serial, _)| (is_delayed, serial));
        for (is_delayed, _, message) in messages {
            let Some(key) = message.key() else {
                assert!(!message.refs().is_empty(), "a message of {name} is in memory only");
                continue;
            };
            let (failures, suspect, rank) = (message.failures, message.is_suspect, message.rank);
            let priority = (queue.rules.order != Order::Shuffle).then_some(rank);
            let ttl = message.ttl().map(|ttl| ttl.min(Duration::from_secs(100)));
            let checksum = crc32fast::hash(broker.payload_of(message));
            let owner = objects.user_of(message.payer);
            let facts = (is_delayed, failures, suspect, priority, ttl, message.headers(), owner);
            lines.push(format!("  {key} {checksum} {facts:?}"));
        }
    }
    lines
}

impl Drive {
    pub fn follow(&mut self, broker: &Rig, cause: Cause<'_>, outputs: &[Output]) {
        self.copies.follow(broker, &cause, outputs);
        self.follow_promises(broker, &cause, outputs);
        self.follow_puts(broker, cause, outputs);
    }

    /// What has changed a durable queue, or has waited for it, succeeds only once that is synced.
    fn follow_promises(&mut self, broker: &Rig, cause: &Cause<'_>, outputs: &[Output]) {
        use Request::*;
        let state = &broker.state;
        if let &Cause::Request(caller, request, _) = cause {
            let change = match *request {
                Retry { claim, .. } | Reject { claim, .. } => self
                    .claims
                    .contains(&Caller { id: claim, ..caller })
                    .then_some(self.last_change + 1),
                Join { queue, .. }
                | Purge { queue }
                | Reopen { queue }
                | Requeue { queue, .. }
                | Shutdown { queue, .. } => {
                    broker.state.queues.is_durable(queue).then_some(self.last_change)
                }
                Update { queue, ref settings } if settings.durable == Some(true) => broker
                    .state
                    .queues
                    .find(queue)
                    .ok()
                    .map(|id| state.queues.table()[id].on_disk.since_change),
                _ => None,
            };
            self.promises.extend(change.map(|change| (caller, change)));
        }
        for output in outputs {
            if let (Some(change), Event::Done { .. }) =
                (self.promises.remove(&output.to), output.event())
            {
                assert!(
                    state.queues.is_synced_through(change),
                    "{:?} succeeds unsynced",
                    output.to
                );
            }
        }
        let claims = state.queues.claims().filter(|(.., claim)| claim.message.key().is_some());
        self.claims = claims.map(|(client, id, _)| Caller { client, id }).collect();
        self.last_change = state.queues.last_change();
    }

    /// A put that succeeds must have been synced.
    fn follow_puts(&mut self, broker: &Rig, cause: Cause<'_>, outputs: &[Output]) {
        if let Cause::Request(caller, request, letters) = cause
            && let Request::Put { queue, ticket: None, .. } | Request::PutMany { queue, .. } =
                *request
            && broker
                .state
                .queues
                .find(queue)
                .is_ok_and(|id| broker.state.queues.table()[id].rules.durable)
        {
            let payloads = letters.iter().map(|letter| letter.payload.to_vec()).collect();
            self.puts.insert(caller, (payloads, matches!(request, Request::PutMany { .. })));
        }
        for output in outputs {
            if let (Some((payloads, is_batch)), Event::Done { value }) =
                (self.puts.remove(&output.to), output.event())
            {
                let confirmed = &payloads[..if is_batch { value as usize } else { 1 }];
                let is_synced = confirmed.iter().all(|payload| self.ever_synced.contains(payload));
                assert!(is_synced, "{:?} is confirmed before its sync", output.to);
            }
        }
    }
}

impl World {
    fn boot(seed: u64, folder: Simulated) -> Self {
        let world =
            if seed.is_multiple_of(2) { Self::new(seed) } else { Self::cramped(seed).spilling() };
        let mut world = Self::mount(world, folder);
        // A limit that is never reached, so that everything has an owner.
        let per_user =
            Quota { bytes: seed.is_multiple_of(3).then_some(1 << 40), ..Quota::default() };
        world
            .broker
            .state
            .set_limits(&mut world.broker.host, Limits { per_user, ..Limits::default() });
        world
    }

    fn mount(mut world: Self, folder: Simulated) -> Self {
        world.broker.host.record(|| Move::Mount);
        load(&folder, &mut world.broker);
        let (reports, puts, ever_synced, promises, last_change, claims) = Default::default();
        let log = open(&folder);
        world.drive = Some(Drive {
            folder,
            log,
            through: 0,
            reports,
            puts,
            ever_synced,
            promises,
            last_change,
            claims,
            copies: Copies::default(),
        });
        world.pass(Duration::ZERO);
        world
    }

    fn drive(&mut self) -> &mut Drive {
        self.drive.as_mut().expect("this world has a disk")
    }

    fn after_power_cut(&mut self) -> Simulated {
        self.drive().folder.clone().after_power_cut(|end| self.dice.below(end))
    }

    /// The disk's thread takes the first `len` changes.
    fn commit(&mut self, len: usize) {
        let (drive, host) = (self.drive.as_mut().unwrap(), &mut self.broker.host);
        let (numbers, changes): (Vec<u64>, Vec<Change>) = host.changes.drain(..len).unzip();
        let read = |start, bytes: &mut [u8]| {
            let (file, start) = match u64::checked_sub(start, SPILL_ADDRESS) {
                Some(start) => (&host.spill_file, start),
                None => (&host.arena, start),
            };
            bytes.copy_from_slice(&file[start as usize..][..bytes.len()]);
            Ok(())
        };
        let failure = drive.log.commit(changes, &read).err();
        let (failure, strays) = failure.map(|it| (it.cause.to_string(), it.strays)).unzip();
        drive.through = numbers.last().copied().unwrap_or(drive.through);
        host.logged = payloads(drive.folder.after_power_cut(|_| 0));
        drive.ever_synced.extend(host.logged.values().cloned());
        drive.reports.push_back(Stored {
            through: drive.through,
            failure,
            strays: strays.unwrap_or_default(),
        });
        drive.log.seal();
        let _ = drive.log.reclaim(self.dice.of(&[Pace::Busy, Pace::Idle]));
    }

    fn report(&mut self) {
        let Some(stored) = self.drive().reports.pop_front() else { return };
        self.trace(format_args!("the disk says {stored:?}"));
        self.broker.host.record(|| Move::Stored(stored.clone()));
        self.broker.state.stored(&mut self.broker.host, stored);
        self.check(Cause::Other, false);
    }

    /// The process dies at some step of a commit, and the next one has the broker's state.
    fn recover_warm(&mut self) {
        self.trace(format_args!("the daemon is replaced"));
        self.drive().folder.machine().fuse = Some(self.dice.below(6));
        self.commit(self.broker.host.changes.len());
        let drive = self.drive();
        drive.folder.machine().fuse = None;
        (drive.log, drive.through) = (open(&drive.folder), 0);
        drive.reports.clear();
        self.broker.save_and_restore();
        self.broker.state.resend_unsynced(&mut self.broker.host);
    }

    fn sync_everything(&mut self) {
        let mut machine = self.drive().folder.machine();
        (machine.capacity, machine.failing_syncs) = (None, 0);
        drop(machine);
        while !self.broker.state.queues.is_synced_through(u64::MAX)
            || !self.drive().reports.is_empty()
        {
            self.commit(self.broker.host.changes.len());
            while !self.drive().reports.is_empty() {
                self.report();
            }
            self.flush();
        }
    }

    /// Whatever the disk has confirmed and no consumer has finished outlasts a power cut.
    fn check_power_cut(&mut self) {
        let found = payloads(self.after_power_cut());
        let state = &self.broker.state;
        let claims = state.queues.claims();
        let queued = state.queues.table().iter().flat_map(|(_, queue)| queue.unclaimed());
        let ids = state.queues.table().iter().map(|(id, _)| id);
        let bundled: Vec<_> = ids.flat_map(|id| self.broker.bundled_in(id)).collect();
        for message in queued.chain(&bundled).chain(claims.map(|(.., claim)| &claim.message)) {
            if let Some(key) = message.key().filter(|&key| !state.queues.awaits_arrival(key.get()))
            {
                let is_there =
                    found.get(&key.get()).is_some_and(|it| it == self.broker.payload_of(message));
                assert!(is_there, "message {key} is lost");
            }
        }
    }

    /// Once all is synced, a cold start gives exactly what there is.
    fn check_cold_start(&mut self) {
        self.sync_everything();
        let (budget, folder) = (self.broker.state.budget(), self.after_power_cut());
        let mut twin = Rig::new(budget, 0, self.now);
        twin.state.set_spill_size(&mut twin.host, self.broker.state.objects.spill_size());
        load(&folder, &mut twin);
        assert_eq!(picture(&twin), picture(&self.broker));
    }

    fn let_the_disk_act(&mut self) {
        let waiting = self.broker.host.changes.len();
        match self.dice.below(100) {
            0..25 if waiting > 0 => {
                let len = 1 + self.dice.below(2 * waiting as u64) as usize;
                self.commit(len.min(waiting));
            }
            0..70 => self.report(),
            70..74 => self.check_power_cut(),
            74..76 => self.check_cold_start(),
            76..78 => self.recover_warm(),
            78..80 => self.drive().folder.machine().failing_syncs = 1 + self.dice.below(3),
            80 => {
                let room = self.dice.below(3000) as usize;
                let mut machine = self.drive().folder.machine();
                machine.capacity = Some(machine.used() + room);
            }
            _ => {}
        }
    }

    fn live(&mut self) {
        let menu = Menu::with_spilling(&mut self.dice).and_operating(&mut self.dice);
        for _ in 0..ACTIONS_PER_RUN / 2 {
            menu.act(self);
            self.let_the_disk_act();
        }
    }

    /// With every queue deleted, neither memory nor the disk keeps anything.
    fn empty_out(&mut self) {
        for client in self.actors.keys().copied().collect::<Vec<_>>() {
            if self.actors[&client].life != Life::Lingering {
                self.hang_up(client);
            }
            if self.actors.contains_key(&client) {
                self.unmap(client);
            }
        }
        self.check_cold_start();
        let first = |it: &Queues| it.names().values().chain(it.groups()).next().copied();
        while let Some(id) = first(&self.broker.state.queues) {
            let (admin, queue) = (self.connect(Peer::default()), Held::Queue(id).handle());
            self.tell(admin, Request::Delete { queue });
            self.hang_up(admin);
        }
        self.pass(Duration::from_secs(10));
        self.sync_everything();
        self.finish_transfers();
        assert_eq!(self.broker.state.objects.spilled_bytes(), 0);
        let catalog = Catalog::read(self.after_power_cut()).unwrap();
        assert_eq!((catalog.index.queues.len(), catalog.index.count()), (0, 0));
    }
}

/// A run with durable queues, on a disk that lags.
pub fn record_durable(seed: u64, actions: usize) -> Tape {
    let mut world = World::mount(World::recorded(World::new(seed), seed), Simulated::default());
    let menu = Menu::new(&mut world.dice).and_operating(&mut world.dice);
    for _ in 0..actions {
        menu.act(&mut world);
        match world.dice.below(4) {
            0 => world.commit(world.broker.host.changes.len()),
            1 => world.report(),
            _ => {}
        }
    }
    Tape::of(world.broker)
}

#[test]
fn durable_queues_outlast_power_cuts() {
    for_each_seed(seeds(30), |seed| {
        let mut world = World::boot(seed, Simulated::default());
        world.live();
        let folder = world.after_power_cut();
        let dice = mem::replace(&mut world, World::boot(seed, folder)).dice;
        world.dice = dice;
        world.live();
        world.empty_out();
    });
}
