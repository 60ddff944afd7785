//! Bundles: runs of queued messages that go to the disk whole, with their bookkeeping.
//!
//! A payload that is on a disk already gives up its block, and gets a new one when it is unbundled.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64};

use brokerd_handover::{self as record, Bundled, BundledPayload};
use brokerd_log::Keys;
use brokerd_protocol::{Encoding, Extent, Post};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{Job, OnDisk, Source, Spilled};
use crate::Result;
use crate::clients::Env;
use crate::ids::{BlockId, BundleId, Held};
use crate::objects::{BLOCK_COST, Body, Load, MESSAGE_COST, Message, Objects, Payer};
use crate::time::Time;

/// What a bundle's own bookkeeping counts against the budget.
const BUNDLE_COST: u64 = 256;

/// What a payer counts, or a word of keys or a payload with its place in the durable log's index.
const INDEX_COST: u64 = 32;

/// A payload up to this size spills for its bundle's sake. Beside a larger one, a block's
/// bookkeeping is little.
const SMALL_BLOCK: u64 = 64 << 10;

/// What stays in memory of a bundle: enough to count, order and drop its messages.
#[derive(Serialize, Deserialize)]
pub struct Bundle {
    id: BundleId,
    pub load: Load,
    pub segment: u32,
    /// The ranks and the serials of its first and its last message.
    pub first: (i64, u64),
    pub last: (i64, u64),
    /// When the oldest was put.
    pub since: Time,
    /// When the last of those with a time to live expires.
    pub expiry: Option<Time>,
    /// What its messages go on counting against quotas.
    charges: BTreeMap<Payer, u64>,
    pub holds: Vec<Held>,
    /// Those of its durable messages.
    pub keys: Keys,
    /// The payloads that have no block: those in the spill file, and how many in the durable log.
    pub(super) extents: Vec<Extent>,
    logged: u64,
}

impl Bundle {
    /// The others must be at hand when they are dropped, since their producer is to be told.
    pub fn can_hold(message: &Message) -> bool {
        message.receipt().is_none()
    }

    pub fn cost(&self) -> u64 {
        let lists = size_of_val(&*self.holds) + size_of_val(&*self.extents);
        let entries = (self.keys.words() + self.charges.len()) as u64 + self.logged;
        BUNDLE_COST + lists as u64 + entries * INDEX_COST
    }

    fn add_extent(&mut self, extent: Extent) {
        match self.extents.last_mut() {
            Some(last) if last.end() == extent.start => last.len += extent.len,
            Some(last) if extent.end() == last.start => {
                *last = Extent { len: last.len + extent.len, ..extent }
            }
            _ => self.extents.push(extent),
        }
    }
}

/// The encoded messages of a bundle. They count as bookkeeping while they are in memory.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Contents {
    /// Empty while they are only on the disk.
    pub bytes: ByteBuf,
    pub on_disk: OnDisk,
}

fn encode(message: &Message, payload: BundledPayload<'_>, out: &mut Vec<u8>) {
    let bundled = Bundled {
        payload,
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
        ttl: message.ttl(),
        account: message.payer.map_or(0, |it| it.0.get()),
    };
    postcard::to_io(&bundled, out).expect("messages serialize");
}

/// Fills in a blank `message`, but for a payload that has no block.
pub(super) fn decode(it: Bundled<'_>, segment: u32, mut message: Message) -> Message {
    match it.payload {
        BundledPayload::Inline(bytes) => message.set_inline(bytes),
        BundledPayload::Block { id, len } => message.body = Body::Block { id: BlockId(id), len },
        BundledPayload::Spilled(_) | BundledPayload::Logged { .. } => {}
    }
    (message.encoding, message.rank) = (Encoding(it.encoding), it.priority);
    (message.id, message.serial, message.since) = (it.id ^ it.serial, it.serial, Time(it.since));
    (message.segment, message.failures, message.is_suspect) = (segment, it.failures, it.is_suspect);
    message.payer = NonZeroU32::new(it.account).map(Payer);
    if !it.headers.is_empty() || !it.refs.is_empty() || it.key != 0 || it.ttl.is_some() {
        let extras = message.extras_mut();
        (extras.headers, extras.ttl) = (it.headers.into(), it.ttl);
        extras.key = NonZeroU64::new(it.key);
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

    /// Spills the small blocks of messages that are to be bundled. False until that is done.
    pub fn prepare_bundle<'a>(
        &mut self,
        env: &mut Env,
        messages: impl Iterator<Item = &'a Message>,
    ) -> bool {
        let mut is_ready = true;
        for id in messages.filter(|it| Bundle::can_hold(it)).filter_map(Message::block) {
            let block = &self.blocks[id];
            if block.residency.job().is_some() {
                return false;
            }
            if block.len <= SMALL_BLOCK && block.holds.all == 1 && block.can_spill() {
                self.spill_block(env, id);
                is_ready &= self.blocks[id].residency.job().is_none();
            }
        }
        is_ready
    }

    /// Gives a bundle a message's payload: without its block, if that is its own and on a disk.
    fn take_payload<'a>(
        &mut self,
        bundle: &mut Bundle,
        message: &'a Message,
    ) -> BundledPayload<'a> {
        let Body::Block { id, len } = message.body else {
            return BundledPayload::Inline(message.inline());
        };
        let block = &self.blocks[id];
        let (copy, logged) = (block.residency.copy(), block.residency.logged);
        let is_own = block.holds.all == 1 && block.len == len && block.payer.is_none();
        if !is_own || block.allocation.is_some() || block.residency.job().is_some() {
            bundle.holds.push(Held::Block(id));
            return BundledPayload::Block { id: id.0, len };
        }
        self.free_block(id);
        match copy.filter(|_| logged.is_none()) {
            Some(copy) => {
                self.spill.file.adopt(copy.extent);
                bundle.add_extent(copy.extent);
                BundledPayload::Spilled(copy)
            }
            None => {
                bundle.logged += 1;
                BundledPayload::Logged { len }
            }
        }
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
            since: messages.iter().map(|it| it.since).fold(first.since, Time::min),
            expiry: messages.iter().filter_map(Message::expiry).max(),
            charges: BTreeMap::new(),
            holds: Vec::new(),
            keys: Keys::default(),
            extents: Vec::new(),
            logged: 0,
        };
        let mut bytes = Vec::new();
        for message in messages {
            encode(&message, self.take_payload(&mut bundle, &message), &mut bytes);
            bundle.load += Load::one(message.size());
            bundle.holds.extend(message.refs());
            message.key().inspect(|key| _ = bundle.keys.insert(key.get()));
            message.payer.inspect(|&it| *bundle.charges.entry(it).or_default() += message.cost());
            self.refund_message(&message);
            self.recycler.keep(message);
        }
        self.add_bundle(&bundle, ByteBuf::from(bytes));
        self.spill.unwritten.insert(bundle.id);
        self.retry_bundles(env);
        bundle
    }

    fn add_bundle(&mut self, bundle: &Bundle, bytes: ByteBuf) {
        self.charge(None, bundle.cost());
        bundle.charges.iter().for_each(|(&payer, &cost)| self.accounts.charge(Some(payer), cost));
        self.set_bytes(bundle.id, bytes);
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
        let blocks = if bundle.extents.is_empty() { 0 } else { BLOCK_COST };
        bundle.load.items * (MESSAGE_COST + blocks) + copy.map_or(0, |it| it.extent.len)
    }

    /// The messages of a bundle that has been recalled, which take over its holds.
    pub fn unbundle(&mut self, bundle: Bundle) -> Vec<Message> {
        let bytes = self.remove_bundle(&bundle);
        let restore = |bundled: Bundled<'_>| {
            let mut message = self.recycler.reuse(&Post::default(), Vec::new());
            match bundled.payload {
                BundledPayload::Spilled(copy) => {
                    message.body = self.add_absent(Source::File(copy), None)
                }
                BundledPayload::Logged { len } => {
                    message.body = self.add_absent(Source::Log { key: bundled.key, len }, None);
                }
                BundledPayload::Inline(_) | BundledPayload::Block { .. } => {}
            }
            let message = decode(bundled, bundle.segment, message);
            self.charge_message(&message);
            message
        };
        each_in(&bytes).map(restore).collect()
    }

    pub fn discard_bundle(&mut self, bundle: Bundle) {
        self.remove_bundle(&bundle);
        bundle.extents.iter().for_each(|&extent| self.spill.file.free(extent));
        for held in bundle.holds {
            if let Held::Block(id) = held {
                self.note_unlogged(id, |key| bundle.keys.contains(key));
            }
            self.drop_hold(held);
        }
    }

    fn remove_bundle(&mut self, bundle: &Bundle) -> ByteBuf {
        let bytes = self.set_bytes(bundle.id, ByteBuf::new());
        let copy = self.spill.bundles.remove(bundle.id).and_then(|it| it.on_disk.copy);
        copy.into_iter().for_each(|copy| self.spill.file.free(copy.extent));
        self.spill.unwritten.remove(&bundle.id);
        self.refund(None, bundle.cost());
        bundle.charges.iter().for_each(|(&payer, &cost)| self.accounts.refund(Some(payer), cost));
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
            is_delayed: false,
            expiry: bundle.expiry.map(|it| it.0),
            charges: bundle.charges.iter().map(|(payer, &cost)| (payer.0, cost)).collect(),
            holds: bundle.holds.iter().map(|held| held.handle().0).collect(),
            keys: bundle.keys.clone(),
            extents: bundle.extents.clone(),
            logged: bundle.logged,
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
            expiry: it.expiry.map(Time),
            charges: it.charges.iter().map(|&(account, cost)| (Payer(account), cost)).collect(),
            holds: it.holds.iter().copied().map(Held::import).collect(),
            keys: it.keys.clone(),
            extents: it.extents.clone(),
            logged: it.logged,
        };
        self.add_bundle(&bundle, ByteBuf::from(it.contents));
        bundle.extents.iter().for_each(|&extent| self.spill.file.adopt(extent));
        bundle.holds.iter().for_each(|&held| self.add_hold(held));
        match it.copy {
            Some(copy) => self.spill.file.adopt(copy.extent),
            None => _ = self.spill.unwritten.insert(bundle.id),
        }
        bundle
    }
}
