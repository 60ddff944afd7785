//! Resources: a pool has a *supply*, of which its tasks and actors are *granted* what they need.
//!
//! Those that lack something wait by rank, and the first that lacks a resource reserves it, so that
//! a large need is not starved. A *plain* task, which names no needs, takes one processor. The
//! worker of a task that waits has a free slot, and then takes none.

use std::collections::{BTreeMap, BTreeSet};

use brokerd_protocol::error;
use brokerd_protocol::limits::MAX_RESOURCES;
use brokerd_protocol::tasks::{CPU, GPU, Resource, UNIT};
use serde::{Deserialize, Serialize};

use super::{Scheduler, Stage, Worker};
use crate::Result;
use crate::ids::{RefId, TaskId, TaskQueueId};
use crate::names::check_name;
use crate::objects::{Context, Objects};
use crate::queues::Queues;

/// A task that has its grant has a rank from here on, and so gets the next free worker.
const GRANTED_RANKS: i64 = i64::MIN + 1;

/// What a resource or a GPU counts against the budget, beside its name.
const ENTRY_COST: u64 = 128;

/// Amounts by name, in parts of a [`UNIT`].
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Needs(pub BTreeMap<String, u64>);

impl Needs {
    fn new(resources: &[Resource<'_>]) -> Result<Self> {
        let len = resources.len();
        if len > MAX_RESOURCES {
            return Err(error!(Limit, "{len} resources are over the limit of {MAX_RESOURCES}"));
        }
        resources.iter().try_for_each(|it| check_name("resource name", it.name))?;
        Ok(Self(resources.iter().map(|it| (it.name.into(), it.amount.min(1 << 48))).collect()))
    }

    pub fn of(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub fn cost(&self) -> u64 {
        self.0.keys().map(|name| ENTRY_COST + name.len() as u64).sum()
    }
}

pub(super) fn as_units(amount: u64) -> f64 {
    amount as f64 / UNIT as f64
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Holder {
    Task(TaskId),
    Actor(RefId),
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Supply {
    pub totals: Needs,
    /// Other pools may have the same ones.
    pub gpus: Vec<String>,
    /// By their needs and their ranks.
    pub waiting: BTreeMap<Needs, BTreeMap<i64, Holder>>,
    /// With the GPUs of each.
    pub grants: BTreeMap<Holder, Vec<String>>,
    /// How many grants have processors.
    processor_grants: usize,
    /// How many actors draw on it. It outlasts its pool's workers for those.
    pub actors: u64,
}

impl Supply {
    pub fn new(resources: &[Resource<'_>], gpus: &[&str]) -> Result<Self> {
        let devices: Vec<_> = gpus.iter().map(|&name| Resource { name, amount: UNIT }).collect();
        if Needs::new(&devices)?.0.len() < gpus.len() {
            return Err(error!(Invalid, "a GPU is named twice in {gpus:?}"));
        }
        let mut totals = Needs::new(resources)?;
        totals.0.insert(GPU.into(), gpus.len() as u64 * UNIT);
        Ok(Self::of(totals, gpus.iter().map(|&it| it.into()).collect()))
    }

    pub fn of(totals: Needs, gpus: Vec<String>) -> Self {
        Self { totals, gpus, ..Self::default() }
    }

    pub fn cost(&self) -> u64 {
        self.totals.cost() + self.gpus.iter().map(|it| ENTRY_COST + it.len() as u64).sum::<u64>()
    }

    /// Whole GPUs that are free, or for a part of one the fullest that has room.
    fn choose_gpus(&self, in_use: &BTreeMap<String, u64>, amount: u64) -> Option<Vec<String>> {
        let used = |gpu: &String| in_use.get(gpu).copied().unwrap_or(0);
        let mut gpus: Vec<_> =
            self.gpus.iter().filter(|it| used(it) + amount.min(UNIT) <= UNIT).collect();
        gpus.sort_by_key(|it| UNIT - used(it));
        Some(gpus.get(..amount.div_ceil(UNIT) as usize)?.iter().copied().cloned().collect())
    }

    /// Whether a free worker is not enough for a plain task.
    #[inline]
    pub fn is_contended(&self) -> bool {
        !self.waiting.is_empty() || self.processor_grants > 0
    }
}

/// Whose turn it is in a pool.
#[derive(Default)]
struct Turn {
    holder: Option<Holder>,
    is_plain: bool,
}

impl Worker {
    fn is_busy(&self) -> bool {
        self.assigned.len() >= self.slots.max(1)
    }
}

impl Scheduler {
    #[track_caller]
    pub(super) fn supply(&mut self, pool: TaskQueueId) -> &mut Supply {
        self.task_queues[pool].supply.as_mut().expect("it was checked")
    }

    pub(super) fn set_supply(&mut self, objects: &mut Objects, pool: TaskQueueId, supply: Supply) {
        objects.charge(None, supply.cost());
        self.task_queues[pool].supply = Some(Box::new(supply));
    }

    /// Refuses needs that their pool can never meet.
    pub(super) fn check_needs(
        &self,
        pool: Option<&str>,
        resources: &[Resource<'_>],
    ) -> Result<Option<(TaskQueueId, Needs)>> {
        if resources.is_empty() {
            return Ok(None);
        }
        let found = pool.and_then(|name| self.by_name.get(name));
        let Some((&id, supply)) =
            found.and_then(|id| Some((id, self.task_queues[*id].supply.as_ref()?)))
        else {
            return Err(error!(Invalid, "resources can only be had of an open pool that has some"));
        };
        let needs = Needs::new(resources)?;
        for (name, &amount) in &needs.0 {
            let [wanted, total] = [amount, supply.totals.of(name)].map(as_units);
            if wanted > total {
                return Err(error!(
                    Invalid,
                    "a need of {wanted} {name} can never be met, since the pool has {total}; ask \
                     for less, or start a pool that has more"
                ));
            }
            if name == GPU && amount > UNIT && amount % UNIT != 0 {
                return Err(error!(
                    Invalid,
                    "{wanted} GPUs are neither whole ones nor a part of one"
                ));
            }
        }
        Ok(Some((id, needs)))
    }

    pub(super) fn needs_of(&self, holder: Holder) -> Option<(TaskQueueId, &Needs)> {
        match holder {
            Holder::Task(id) => Some((self.tasks[id].queue, self.tasks[id].needs.as_deref()?)),
            Holder::Actor(id) => {
                self.actors[&id].needs.as_ref().map(|(pool, needs)| (*pool, needs))
            }
        }
    }

    /// Its GPUs, if it has been granted its needs.
    pub(super) fn grant_of(&self, holder: Holder) -> Option<&Vec<String>> {
        self.task_queues[self.needs_of(holder)?.0].supply.as_ref()?.grants.get(&holder)
    }

    /// Where it waits, or would: its pool, its needs and its rank.
    fn place_of(&self, holder: Holder) -> Option<(TaskQueueId, Needs, i64)> {
        let rank = match holder {
            Holder::Task(id) => self.tasks[id].rank,
            Holder::Actor(id) => self.actors[&id].rank,
        };
        self.needs_of(holder).map(|(pool, needs)| (pool, needs.clone(), rank))
    }

    pub(super) fn await_resources(&mut self, holder: Holder) {
        let Some((pool, needs, rank)) = self.place_of(holder) else { return };
        self.supply(pool).waiting.entry(needs).or_default().insert(rank, holder);
        self.mark_dirty(pool);
    }

    fn stop_awaiting(&mut self, holder: Holder) {
        let Some((pool, needs, rank)) = self.place_of(holder) else { return };
        let waiting = &mut self.supply(pool).waiting;
        if waiting.get_mut(&needs).is_some_and(|it| it.remove(&rank).is_some() && it.is_empty()) {
            waiting.remove(&needs);
        }
    }

    pub(super) fn add_grant(&mut self, holder: Holder, gpus: Vec<String>) {
        let Some((pool, needs)) = self.needs_of(holder) else { return };
        let (has_processors, share) = (needs.of(CPU) > 0, needs.of(GPU).min(UNIT));
        gpus.iter().for_each(|gpu| *self.gpus_in_use.entry(gpu.clone()).or_default() += share);
        let supply = self.supply(pool);
        supply.grants.insert(holder, gpus);
        supply.processor_grants += usize::from(has_processors);
    }

    /// Ends a grant, or the wait for one.
    pub(super) fn release_resources(&mut self, holder: Holder) {
        let Some((pool, needs)) = self.needs_of(holder) else { return };
        let (has_processors, share) = (needs.of(CPU) > 0, needs.of(GPU).min(UNIT));
        self.mark_dirty(pool);
        let Some(gpus) = self.supply(pool).grants.remove(&holder) else {
            return self.stop_awaiting(holder);
        };
        self.supply(pool).processor_grants -= usize::from(has_processors);
        if !gpus.is_empty() {
            self.gpus_in_use.retain(|gpu, used| {
                *used -= if gpus.contains(gpu) { share } else { 0 };
                *used > 0
            });
            let others = self
                .task_queues
                .iter()
                .filter(|it| it.1.supply.as_ref().is_some_and(|it| it.is_contended()));
            others
                .map(|it| it.0)
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|id| self.mark_dirty(id));
        }
    }

    /// Something has changed in a task queue that may free a processor.
    #[inline]
    pub(super) fn recheck_resources(&mut self, id: TaskQueueId) {
        let queue = &self.task_queues[id];
        let for_task = queue.actor.map(|it| &self.actors[&it]).filter(|it| it.is_for_task);
        let pool = for_task.and_then(|it| it.needs.as_ref()).map_or(id, |it| it.0);
        if self.task_queues[pool].is_contended() {
            self.mark_dirty(pool);
        }
    }

    /// Whether a holder is a task that waits, or else runs in a process of its own and does.
    fn lends_processors(&self, holder: Holder) -> bool {
        match holder {
            Holder::Task(id) => matches!(self.tasks[id].stage, Stage::Assigned(by) if {
                let worker = &self.workers[&by];
                !worker.is_busy() || worker.assigned.back() != Some(&id)
            }),
            Holder::Actor(id) => {
                let (actor, workers) =
                    (&self.actors[&id], &self.task_queues[self.actors[&id].queue].workers);
                actor.is_for_task && workers.iter().any(|it| self.workers[it].slots > 1)
            }
        }
    }

    /// How much of each resource is in use, by the holders that `count`.
    fn granted(&self, supply: &Supply, counts: impl Fn(Holder) -> bool) -> BTreeMap<&str, u64> {
        let mut used = BTreeMap::new();
        for &holder in supply.grants.keys().filter(|&&it| counts(it)) {
            for (name, amount) in self.needs_of(holder).into_iter().flat_map(|it| &it.1.0) {
                let is_lent = name == CPU && self.lends_processors(holder);
                *used.entry(name.as_str()).or_default() += if is_lent { 0 } else { *amount };
            }
        }
        used
    }

    /// How much of each of a pool's resources is in use.
    pub(super) fn used_in(&self, pool: TaskQueueId, supply: &Supply) -> BTreeMap<&str, u64> {
        let workers = self.task_queues[pool].workers.iter().map(|id| &self.workers[id]);
        let running = workers.filter(|it| it.is_busy()).filter_map(|it| it.assigned.back());
        let mut used = self.granted(supply, |_| true);
        *used.entry(CPU).or_default() +=
            running.filter(|&&it| self.tasks[it].needs.is_none()).count() as u64 * UNIT;
        used.insert(GPU, supply.gpus.iter().filter_map(|it| self.gpus_in_use.get(it)).sum());
        used
    }

    /// How much of each GPU the actors of all pools may keep for ever.
    fn gpus_kept(&self) -> BTreeMap<String, u64> {
        let mut kept = BTreeMap::new();
        let grants = self.task_queues.values().flat_map(|it| &it.supply).flat_map(|it| &it.grants);
        for (&holder, gpus) in grants.filter(|it| self.is_lasting(*it.0)) {
            let share = self.needs_of(holder).map_or(0, |it| it.1.of(GPU).min(UNIT));
            gpus.iter().for_each(|gpu| *kept.entry(gpu.clone()).or_default() += share);
        }
        kept
    }

    /// Only an actor that is not for a task may keep its resources for ever.
    fn is_lasting(&self, holder: Holder) -> bool {
        matches!(holder, Holder::Actor(id) if !self.actors[&id].is_for_task)
    }

    fn turn_in(&self, pool: TaskQueueId) -> Turn {
        let (queue, mut turn) = (&self.task_queues[pool], Turn::default());
        let Some(supply) = &queue.supply else { return turn };
        let plain = Needs([(CPU.into(), UNIT.min(supply.totals.of(CPU)))].into());
        let first_plain = queue.queued.iter().find(|(_, id)| self.tasks[**id].needs.is_none());
        let firsts = supply.waiting.iter().filter_map(|(needs, all)| {
            all.first_key_value().map(|(&rank, &holder)| (rank, needs, Some(holder)))
        });
        let mut firsts: Vec<_> =
            firsts.chain(first_plain.map(|(&rank, _)| (rank, &plain, None))).collect();
        firsts.sort_by_key(|it| it.0);

        let (mut used, kept) =
            (self.used_in(pool, supply), self.granted(supply, |it| self.is_lasting(it)));
        let exceeds = |used: &BTreeMap<&str, u64>, name: &str, amount: u64| {
            used.get(name).unwrap_or(&0) + amount > supply.totals.of(name)
        };
        // A task takes its resources only when a worker is about to run it.
        let slots: usize = queue.workers.iter().map(|id| self.workers[id].slots).sum();
        let has_slot =
            supply.grants.keys().filter(|it| matches!(it, Holder::Task(_))).count() < slots;
        let mut reserved = BTreeSet::new();
        for (_, needs, holder) in firsts {
            let wanted = || {
                needs.0.iter().filter(|it| *it.1 > 0).map(|(name, &amount)| (name.as_str(), amount))
            };
            let is_lacking = |&(name, amount): &(&str, u64)| match name {
                _ if reserved.contains(name) => true,
                GPU if supply.choose_gpus(&self.gpus_in_use, amount).is_none() => true,
                _ => exceeds(&used, name, amount),
            };
            let lacking: Vec<_> = wanted().filter(is_lacking).collect();
            let is_kept = |&(name, amount): &(&str, u64)| match name {
                GPU => supply.choose_gpus(&self.gpus_kept(), amount).is_none(),
                _ => exceeds(&kept, name, amount),
            };
            match holder {
                _ if lacking.iter().any(is_kept) => {}
                _ if !lacking.is_empty() => {
                    reserved.extend(lacking.into_iter().map(|it| it.0));
                    // The rest is set aside too, unless a holder may be waiting for those who need
                    // it. Processors come free with whatever their task has held.
                    if !supply.grants.keys().any(|&it| self.lends_processors(it)) {
                        let rest = wanted().filter(|it| it.0 != CPU);
                        rest.for_each(|(name, amount)| *used.entry(name).or_default() += amount);
                    }
                }
                Some(Holder::Task(_)) if !has_slot => {}
                Some(_) => return Turn { holder, ..turn },
                None => {
                    turn.is_plain = true;
                    reserved.insert(CPU);
                }
            }
        }
        turn
    }

    /// A resource that `waiter` lacks, whose grants are in its way, and whether all of those must end
    /// first or at least one. The processors of tasks are not, since a task that waits lends them.
    pub(super) fn in_the_way_of(&self, waiter: Holder) -> Option<(&str, Vec<Holder>, bool)> {
        let (pool, needs): (_, Vec<_>) = match (self.needs_of(waiter), waiter) {
            (Some((pool, needs)), _) if self.grant_of(waiter).is_none() => {
                (pool, needs.0.iter().map(|(name, &amount)| (name.as_str(), amount)).collect())
            }
            (None, Holder::Task(id)) => (self.tasks[id].queue, vec![(CPU, UNIT)]),
            _ => return None,
        };
        let supply = self.task_queues[pool].supply.as_ref()?;
        needs.into_iter().find_map(|(name, amount)| {
            let share = |it: &Holder| match name {
                CPU if !self.is_lasting(*it) => 0,
                _ => self.needs_of(*it).map_or(0, |it| it.1.of(name)),
            };
            let spare = supply.totals.of(name).saturating_sub(amount);
            let mut holders =
                Vec::from_iter(supply.grants.keys().copied().filter(|it| share(it) > 0));
            let mut is_lacking = holders.iter().map(share).sum::<u64>() > spare;
            if name == GPU {
                let mut in_use = BTreeMap::new();
                for (holder, gpus) in &supply.grants {
                    gpus.iter().for_each(|it| {
                        *in_use.entry(it.clone()).or_default() += share(holder).min(UNIT)
                    });
                }
                is_lacking = supply.choose_gpus(&in_use, amount).is_none();
            }
            let must_all_end = holders.iter().any(|it| share(it) > spare);
            holders.retain(|it| !must_all_end || share(it) > spare);
            is_lacking.then_some((name, holders, must_all_end))
        })
    }

    /// Whether the next plain task of a pool may have a processor.
    pub(super) fn has_processor_for_plain(&self, pool: TaskQueueId) -> bool {
        self.turn_in(pool).is_plain
    }

    /// Who is to be granted its needs now.
    pub(super) fn next_holder(&self, pool: TaskQueueId) -> Option<Holder> {
        self.task_queues[pool].is_contended().then(|| self.turn_in(pool).holder)?
    }

    /// Grants all that can be.
    pub(super) fn grant_resources(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        pool: TaskQueueId,
    ) {
        while let Some(holder) = self.next_holder(pool) {
            let supply = self.task_queues[pool].supply.as_deref().zip(self.needs_of(holder));
            let gpus = supply.and_then(|(supply, (_, needs))| {
                supply.choose_gpus(&self.gpus_in_use, needs.of(GPU))
            });
            let gpus = gpus.unwrap_or_default();
            let listed = gpus.join(",");
            self.stop_awaiting(holder);
            self.add_grant(holder, gpus);
            match holder {
                Holder::Actor(id) => self.start_actor(cx, queues, id, &listed),
                Holder::Task(id) => {
                    self.tasks[id].rank = GRANTED_RANKS + cx.env.clock.next_serial() as i64;
                    self.queue_task(cx.env.clock, id);
                }
            }
        }
    }
}
