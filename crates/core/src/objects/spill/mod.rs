//! Spilling: what nobody is looking at moves to a file when memory is tight, and is *recalled*
//! before it is needed.
//!
//! This part decides what lies where. The host moves the bytes, in numbered [`Transfer`]s, and
//! reports on each later. Two kinds of thing spill: [blocks], and [bundles] of queued messages.

#[cfg(any(test, feature = "simulation"))]
mod audit;
mod blocks;
mod bundles;
mod file;
mod victims;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

pub use brokerd_handover::Spilled;
use brokerd_protocol::{Error, Extent, error};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub use self::blocks::{Reader, Residency};
pub use self::bundles::Bundle;
use self::bundles::Contents;
pub use self::file::SPARSENESS;
use self::file::SpillFile;
use self::victims::Victims;
use super::{Allocation, Objects};
use crate::Host;
use crate::clients::Env;
use crate::ids::{BlockId, BundleId};
use crate::table::Table;
use crate::time::Time;

/// An address from here on is not in the arena, but so far into the spill file.
pub const SPILL_ADDRESS: u64 = 1 << 62;

/// After a write has failed, none is tried for this long.
const PAUSE: Duration = Duration::from_secs(1);

/// Where a block's bytes come back from.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Source {
    File(Spilled),
    /// The payload of a durable message.
    Log {
        key: u64,
        len: u64,
    },
}

/// Bytes for the host to move. `to` is where they begin.
#[derive(Clone, Debug)]
pub enum Transfer {
    SpillBlock { from: Extent, to: u64 },
    SpillBytes { bytes: Vec<u8>, to: u64 },
    RecallBlock { from: Source, to: u64 },
    RecallBytes { from: Spilled },
}

/// How a transfer has ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Transferred {
    pub number: u64,
    /// The checksum of what was moved, and the bytes that were asked for. Or else why not.
    pub outcome: Result<(u32, ByteBuf), String>,
}

/// A transfer under way. It owns its destination, since what it is for may go meanwhile.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Job {
    SpillBlock { id: BlockId, from: Extent, to: Extent },
    SpillBundle { id: BundleId, to: Extent },
    RecallBlock { id: BlockId, from: Source, to: Allocation },
    RecallBundle { id: BundleId, from: Spilled },
}

impl Job {
    /// About how much memory it will free.
    fn relief(self) -> u64 {
        match self {
            Self::SpillBlock { to, .. } | Self::SpillBundle { to, .. } => to.len,
            Self::RecallBlock { .. } | Self::RecallBundle { .. } => 0,
        }
    }
}

/// What a block or a bundle has on the disk, or on its way.
#[derive(Clone, Default, Serialize, Deserialize)]
struct OnDisk {
    copy: Option<Spilled>,
    job: Option<u64>,
    /// Why its recall has failed, until someone has been told.
    failure: Option<String>,
}

impl OnDisk {
    fn take_failure(&mut self) -> crate::Result<()> {
        self.failure.take().map_or(Ok(()), |cause| Err(unreadable(&cause)))
    }
}

fn unreadable(cause: &str) -> Error {
    error!(
        Storage,
        "what was spilled cannot be read back: {cause}; it is kept, so try again once the disk \
         works, or purge or drop it"
    )
}

#[derive(Default, Serialize, Deserialize)]
pub struct Spill {
    file: SpillFile,
    jobs: BTreeMap<u64, Job>,
    last_job: u64,
    /// The memory that the jobs will free.
    leaving: u64,
    /// Set by a write that fails, and cleared by one that does not.
    paused_until: Option<Time>,
    victims: Victims,
    bundles: Table<BundleId, Contents>,
    /// The bundles whose spill has failed.
    unwritten: BTreeSet<BundleId>,
    /// The payload bytes of the blocks that are only on the disk.
    absent: u64,
    /// The largest of them since there were none.
    longest_absent: u64,
    /// The most memory that a recall lacks, and from when to when one has lacked any.
    shortfall: u64,
    shortage: Option<(Time, Time)>,
    /// Whether those who wait for a recall should look again.
    pub(super) has_news: bool,
}

impl Objects {
    /// Sets the most bytes that may be spilled. With 0, nothing more is.
    pub fn set_spill_size(&mut self, env: &Env, size: u64) {
        self.spill.file.size = size;
        let ids: Vec<BlockId> = self.blocks.iter().map(|(id, _)| id).collect();
        ids.into_iter().for_each(|id| self.note_idle(env.now(), id));
        self.recheck_waitlist();
    }

    pub fn spill_size(&self) -> u64 {
        self.spill.file.size
    }

    /// How long the spill file is, at most.
    pub(super) fn spill_end(&self) -> u64 {
        self.spill.file.end()
    }

    /// Goes on with an earlier daemon's file. Later records say which parts of it are in use.
    pub(super) fn resume_spill(&mut self, size: u64, end: u64) {
        self.spill.file.size = size;
        self.spill.file.extend_to(end);
    }

    /// How much of the spill file is in use.
    pub fn spilled_bytes(&self) -> u64 {
        self.spill.file.used()
    }

    /// The payload bytes of the blocks that are not in memory.
    pub fn absent_bytes(&self) -> u64 {
        self.spill.absent
    }

    /// Whether memory is on its way to being freed.
    #[inline]
    pub fn is_spilling(&self) -> bool {
        self.spill.leaving > 0
    }

    pub fn has_transfers(&self) -> bool {
        !self.spill.jobs.is_empty()
    }

    /// Whether anyone waits for memory that the disk is not about to provide.
    #[inline]
    pub fn is_short(&self) -> bool {
        (!self.waitlist().is_empty() || self.spill.shortfall > 0) && !self.is_spilling()
    }

    /// Whether `len` more bytes could be spilled now.
    pub fn can_spill(&self, now: Time, len: u64) -> bool {
        let Spill { file, paused_until, shortfall, .. } = &self.spill;
        file.has_room(len, *shortfall > 0) && paused_until.is_none_or(|end| end <= now)
    }

    /// Why the disk does not make room, and what to do.
    pub fn why_no_spill(&self) -> &'static str {
        match &self.spill {
            Spill { file, .. } if file.size == 0 => "spilling is off (see spill_size)",
            Spill { paused_until: Some(_), .. } => "the disk of spill_dir is full or failing",
            Spill { file, .. } if file.size.saturating_sub(file.used()) > self.budget => {
                "what is in memory cannot spill, as views, small values and bookkeeping never do"
            }
            _ => "spill_size is used up, or nothing more can spill",
        }
    }

    /// Whether those who wait for a recall should ask again. That renews their claim to memory.
    pub fn take_recall_news(&mut self) -> bool {
        let has_news = mem::take(&mut self.spill.has_news);
        if has_news {
            self.spill.shortfall = 0;
        }
        has_news
    }

    pub(super) fn recall_lacks_memory(&self) -> bool {
        self.spill.shortfall > 0
    }

    #[inline]
    pub(super) fn recheck_recalls(&mut self) {
        self.spill.has_news |= self.spill.shortfall > 0;
    }

    fn begin(&mut self, host: &mut dyn Host, job: Job) -> u64 {
        let number = self.spill.last_job + 1;
        (self.spill.last_job, self.spill.leaving) = (number, self.spill.leaving + job.relief());
        self.spill.jobs.insert(number, job);
        host.transfer(number, self.transfer_for(job));
        number
    }

    fn transfer_for(&self, job: Job) -> Transfer {
        match job {
            Job::SpillBlock { from, to, .. } => Transfer::SpillBlock { from, to: to.start },
            Job::SpillBundle { id, to } => {
                let bytes = self.spill.bundles.get(id).map(|it| it.bytes.to_vec());
                Transfer::SpillBytes { bytes: bytes.unwrap_or_default(), to: to.start }
            }
            Job::RecallBlock { from, to, .. } => {
                Transfer::RecallBlock { from, to: to.extent.start }
            }
            Job::RecallBundle { from, .. } => Transfer::RecallBytes { from },
        }
    }

    /// Asks again for all that the last daemon's host may have left undone.
    pub fn resend_transfers(&self, host: &mut dyn Host) {
        self.spill.file.free_extents().for_each(|extent| host.free_spilled(extent));
        self.spill
            .jobs
            .iter()
            .for_each(|(&number, &job)| host.transfer(number, self.transfer_for(job)));
    }

    pub fn transferred(&mut self, env: &mut Env, Transferred { number, outcome }: Transferred) {
        let Some(job) = self.spill.jobs.remove(&number) else { return };
        self.spill.leaving -= job.relief();
        match job {
            Job::SpillBlock { id, to, .. } => {
                let copy = self.copy_of(env, to, outcome);
                self.finish_spilling_block(env, id, number, copy);
            }
            Job::SpillBundle { id, to } => {
                let copy = self.copy_of(env, to, outcome);
                self.finish_spilling_bundle(id, copy);
            }
            Job::RecallBlock { id, to, .. } => {
                self.finish_recalling_block(env, id, to, outcome.err())
            }
            Job::RecallBundle { id, .. } => {
                self.finish_recalling_bundle(id, outcome.map(|it| it.1))
            }
        }
        self.spill.has_news = true;
        self.recheck_waitlist();
    }

    /// What a write to `extent` has left there.
    fn copy_of(
        &mut self,
        env: &mut Env,
        extent: Extent,
        outcome: Result<(u32, ByteBuf), String>,
    ) -> Option<Spilled> {
        let pause = outcome.is_err().then(|| env.now() + PAUSE);
        let was_failing = mem::replace(&mut self.spill.paused_until, pause).is_some();
        let cause = match outcome {
            Ok((checksum, _)) => return Some(Spilled { extent, checksum }),
            Err(cause) => cause,
        };
        self.spill.file.free(extent);
        if !was_failing {
            env.host.warn(&format!("cannot spill, so puts wait when memory is full: {cause}"));
        }
        None
    }

    /// Does what has been put off. Says whether that has freed memory.
    #[inline]
    pub(super) fn advance_spill(&mut self, env: &mut Env) -> bool {
        let Spill { file, shortfall, victims, .. } = &self.spill;
        if file.size == 0 && file.is_settled() && *shortfall == 0 && !victims.has_written() {
            return false;
        }
        self.spill.file.give_back(env.host);
        self.retry_bundles(env);
        let used = self.used();
        let demands = self.waitlist().iter().map(|wait| wait.demand.cost);
        self.make_room(env, demands.fold(self.spill.shortfall, u64::max));
        self.used() < used
    }
}
