//! Bundles: runs of queued messages that go to the disk whole, with their bookkeeping.

use std::num::NonZeroU64;

use brokerd_handover::{self as record, Bundled};
use brokerd_protocol::{Encoding, Post};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{Job, OnDisk, Spilled};
use crate::Result;
use crate::clients::Env;
use crate::ids::{BlockId, BundleId, Held};
use crate::objects::{Body, Load, MESSAGE_COST, Message, Objects};
use crate::time::Time;

/// What a bundle's own bookkeeping counts against the budget.
const BUNDLE_COST: u64 = 256;

/// What stays in memory of a bundle: enough to count, order and drop its messages.
#[derive(Serialize, Deserialize)]
pub struct Bundle {
    id: BundleId,
    pub load: Load,
    pub segment: u32,
    /// The ranks and the serials of its first and its last message.
    pub first: (i64, u64),
    pub last: (i64, u64),
    /// When the first was put.
    pub since: Time,
    pub holds: Vec<Held>,
    /// Those of its durable messages.
    pub keys: Vec<u64>,
}

impl Bundle {
    /// The others must be at hand when they are dropped, for their producer or its quota.
    pub fn can_hold(message: &Message) -> bool {
        message.payer.is_none() && message.receipt().is_none()
    }

    pub fn cost(&self) -> u64 {
        BUNDLE_COST + (size_of_val(&*self.holds) + size_of_val(&*self.keys)) as u64
    }
}

/// The encoded messages of a bundle. They count as bookkeeping while they are in memory.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Contents {
    /// Empty while they are only on the disk.
    pub bytes: ByteBuf,
    pub on_disk: OnDisk,
}

fn encode(message: &Message, out: &mut Vec<u8>) {
    let bundled = Bundled {
        bytes: message.inline(),
        block: message.block().map(|id| (id.0, message.size())),
        encoding: message.encoding.0,
        headers: message.headers().encoded(),
        refs: message.refs().iter().map(|held| held.handle().0).collect(),
        priority: message.rank,
        id: message.id ^ message.serial,
        serial: message.serial,
        since: message.since.0,
        failures: message.failures,
        is_suspect: message.is_suspect,
        key: message.key().map_or(0, NonZeroU64::get),
    };
    postcard::to_io(&bundled, out).expect("messages serialize");
}

/// Fills in a `message` that is blank but for its body.
pub(super) fn decode(it: Bundled<'_>, segment: u32, mut message: Message) -> Message {
    match it.block {
        Some((id, len)) => message.body = Body::Block { id: BlockId(id), len },
        None => message.set_inline(it.bytes),
    }
    (message.encoding, message.rank) = (Encoding(it.encoding), it.priority);
    (message.id, message.serial, message.since) = (it.id ^ it.serial, it.serial, Time(it.since));
    (message.segment, message.failures, message.is_suspect) = (segment, it.failures, it.is_suspect);
    if !it.headers.is_empty() || !it.refs.is_empty() || it.key != 0 {
        let extras = message.extras_mut();
        (extras.headers, extras.key) = (it.headers.into(), NonZeroU64::new(it.key));
        extras.refs = it.refs.into_iter().map(Held::import).collect();
    }
    message
}

/// # Panics
/// Unless `bytes` are those of a bundle. What comes from the disk has passed its checksum.
pub(super) fn each_in(mut bytes: &[u8]) -> impl Iterator<Item = Bundled<'_>> {
    std::iter::from_fn(move || {
        let (next, rest) = (!bytes.is_empty())
            .then(|| postcard::take_from_bytes(bytes))?
            .expect("a bundle decodes");
        bytes = rest;
        Some(next)
    })
}

impl Objects {
    /// Whether anything would have to be recalled before it is read.
    #[inline]
    pub fn has_spilled(&self) -> bool {
        self.spill.absent > 0 || self.spill.bundles.len() > 0
    }

    /// Makes a bundle of some messages of one segment, which takes over their holds, and spills it.
    pub fn bundle(&mut self, env: &mut Env, messages: Vec<Message>) -> Bundle {
        let (first, last) = (&messages[0], &messages[messages.len() - 1]);
        let mut bundle = Bundle {
            id: self.spill.bundles.insert(Contents::default()),
            load: Load::default(),
            segment: first.segment,
            first: (first.rank, first.serial),
            last: (last.rank, last.serial),
            since: first.since,
            holds: Vec::new(),
            keys: Vec::new(),
        };
        let mut bytes = Vec::new();
        for message in messages {
            encode(&message, &mut bytes);
            bundle.load += Load::one(message.size());
            message.for_each_hold(|held| bundle.holds.push(held));
            bundle.keys.extend(message.key().map(NonZeroU64::get));
            self.refund_message(&message);
            self.recycler.keep(message);
        }
        self.charge(None, bundle.cost());
        self.set_bytes(bundle.id, ByteBuf::from(bytes));
        self.spill.unwritten.insert(bundle.id);
        self.retry_bundles(env);
        bundle
    }

    fn set_bytes(&mut self, id: BundleId, bytes: ByteBuf) -> ByteBuf {
        self.charge(None, bytes.len() as u64);
        let before = std::mem::replace(&mut self.spill.bundles[id].bytes, bytes);
        self.refund(None, before.len() as u64);
        before
    }

    /// Spills the bundles that are not on their way yet, as far as the disk has room.
    #[inline]
    pub(super) fn retry_bundles(&mut self, env: &mut Env) {
        while let Some(&id) = self.spill.unwritten.last()
            && let len = self.spill.bundles[id].bytes.len() as u64
            && self.can_spill(env.now(), len)
        {
            self.spill.unwritten.remove(&id);
            let to = self.spill.file.allocate(len);
            self.spill.bundles[id].on_disk.job =
                Some(self.begin(env.host, Job::SpillBundle { id, to }));
        }
    }

    pub(super) fn finish_spilling_bundle(&mut self, id: BundleId, copy: Option<Spilled>) {
        let Some(contents) = self.spill.bundles.get_mut(id) else {
            return copy.into_iter().for_each(|copy| self.spill.file.free(copy.extent));
        };
        contents.on_disk = OnDisk { copy, ..OnDisk::default() };
        match copy {
            Some(_) => _ = self.set_bytes(id, ByteBuf::new()),
            None => _ = self.spill.unwritten.insert(id),
        }
    }

    /// Whether a bundle can be [opened](Self::unbundle). If not, it is sent for, unless that has failed
    /// and nobody has been [told](Self::check_recall).
    pub fn recall_bundle(&mut self, env: &mut Env, &Bundle { id, .. }: &Bundle) -> bool {
        if let OnDisk { copy: Some(from), job: None, failure: None } =
            self.spill.bundles[id].on_disk
        {
            self.spill.bundles[id].on_disk.job =
                Some(self.begin(env.host, Job::RecallBundle { id, from }));
        }
        !self.spill.bundles[id].bytes.is_empty()
    }

    pub fn check_recall(&mut self, bundle: &Bundle) -> Result<()> {
        self.spill.bundles[bundle.id].on_disk.take_failure()
    }

    pub(super) fn finish_recalling_bundle(
        &mut self,
        id: BundleId,
        outcome: Result<ByteBuf, String>,
    ) {
        let Some(Contents { on_disk, .. }) = self.spill.bundles.get_mut(id) else { return };
        on_disk.job = None;
        match outcome {
            Ok(bytes) => {
                on_disk.copy.take().into_iter().for_each(|copy| self.spill.file.free(copy.extent));
                self.set_bytes(id, bytes);
            }
            Err(cause) => on_disk.failure = Some(cause),
        }
    }

    /// About how much more bookkeeping its messages would take than it does.
    pub fn cost_of_opening(&self, bundle: &Bundle) -> u64 {
        let copy = self.spill.bundles[bundle.id].on_disk.copy;
        bundle.load.items * MESSAGE_COST + copy.map_or(0, |it| it.extent.len)
    }

    /// The messages of a bundle that has been recalled, which take over its holds.
    pub fn unbundle(&mut self, bundle: Bundle) -> Vec<Message> {
        let bytes = self.remove_bundle(&bundle);
        let restore = |bundled| {
            let message =
                decode(bundled, bundle.segment, self.recycler.reuse(&Post::default(), Vec::new()));
            self.charge_message(&message);
            message
        };
        each_in(&bytes).map(restore).collect()
    }

    pub fn discard_bundle(&mut self, bundle: Bundle) {
        self.remove_bundle(&bundle);
        bundle.holds.into_iter().for_each(|held| self.drop_hold(held));
    }

    fn remove_bundle(&mut self, bundle: &Bundle) -> ByteBuf {
        let bytes = self.set_bytes(bundle.id, ByteBuf::new());
        let copy = self.spill.bundles.remove(bundle.id).and_then(|it| it.on_disk.copy);
        copy.into_iter().for_each(|copy| self.spill.file.free(copy.extent));
        self.spill.unwritten.remove(&bundle.id);
        self.refund(None, bundle.cost());
        bytes
    }

    pub fn export_bundle<'a>(&'a self, queue: u64, bundle: &Bundle) -> record::Bundle<'a> {
        let &Bundle { id, load: Load { items, bytes }, segment, first, last, since, .. } = bundle;
        let Contents { bytes: contents, on_disk } = &self.spill.bundles[id];
        record::Bundle {
            queue,
            messages: items,
            bytes,
            marks_before: segment,
            first,
            last,
            since: since.0,
            holds: bundle.holds.iter().map(|held| held.handle().0).collect(),
            keys: bundle.keys.clone(),
            contents,
            copy: on_disk.copy,
        }
    }

    pub fn import_bundle(&mut self, it: &record::Bundle<'_>) -> Bundle {
        let on_disk = OnDisk { copy: it.copy, ..OnDisk::default() };
        let bundle = Bundle {
            id: self.spill.bundles.insert(Contents { bytes: ByteBuf::new(), on_disk }),
            load: Load { items: it.messages, bytes: it.bytes },
            segment: it.marks_before,
            first: it.first,
            last: it.last,
            since: Time(it.since),
            holds: it.holds.iter().copied().map(Held::import).collect(),
            keys: it.keys.clone(),
        };
        self.charge(None, bundle.cost());
        self.set_bytes(bundle.id, ByteBuf::from(it.contents));
        bundle.holds.iter().for_each(|&held| self.add_hold(held));
        match it.copy {
            Some(copy) => self.spill.file.adopt(copy.extent),
            None => _ = self.spill.unwritten.insert(bundle.id),
        }
        bundle
    }
}
