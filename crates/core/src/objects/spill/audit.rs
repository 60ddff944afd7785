//! For the simulation: recomputes what spilling keeps count of.

use std::collections::BTreeMap;

use brokerd_handover::{Bundled, BundledPayload};

use super::bundles::{decode, each_in};
use super::{Bundle, Job, Spilled};
use crate::objects::{Allocation, Message, Objects, Tally};

impl Objects {
    /// Whether anyone may be waiting for the disk, or for room to recall into.
    pub fn awaits_disk(&self) -> bool {
        self.has_transfers() || self.recall_lacks_memory()
    }

    /// Copies of the messages in a bundle, given the spill file and the durable log's payloads.
    pub fn look_into(
        &self,
        bundle: &Bundle,
        file: &[u8],
        log: &BTreeMap<u64, Vec<u8>>,
    ) -> Vec<Message> {
        let record = self.export_bundle(0, bundle);
        let on_disk = |Spilled { extent, .. }| &file[extent.start as usize..extent.end() as usize];
        let copy = |bundled: Bundled<'_>| {
            let mut message = Message::default();
            match bundled.payload {
                BundledPayload::Spilled(copy) => message.set_inline(on_disk(copy)),
                BundledPayload::Logged { .. } => message.set_inline(&log[&bundled.key]),
                BundledPayload::Inline(_) | BundledPayload::Block { .. } => {}
            }
            decode(bundled, bundle.segment, message)
        };
        each_in(record.copy.map_or(record.contents, on_disk)).map(copy).collect()
    }

    pub(in crate::objects) fn places_of_recalls(&self) -> impl Iterator<Item = Allocation> {
        self.spill.jobs.values().filter_map(|job| match *job {
            Job::RecallBlock { to, .. } => Some(to),
            _ => None,
        })
    }

    pub(in crate::objects) fn bytes_of_bundles(&self) -> u64 {
        self.spill.bundles.values().map(|it| it.bytes.len() as u64).sum()
    }

    pub(in crate::objects) fn audit_spill(&self, tally: &Tally<'_>) {
        let spill = &self.spill;
        assert_eq!(spill.bundles.len(), tally.bundles.len());
        assert_eq!(spill.leaving, spill.jobs.values().map(|job| job.relief()).sum::<u64>());
        let absent = self.blocks.values().filter(|block| block.allocation.is_none());
        assert_eq!(spill.absent, absent.map(|block| block.len).sum::<u64>());
        for (id, block) in self.blocks.iter() {
            assert!(
                block.allocation.is_some()
                    || (block.holds.clients == 0 && block.residency.copy().is_some())
                    || (block.holds.clients == 0 && block.residency.logged.is_some())
            );
            assert_eq!(
                block.residency.pins() as usize,
                tally.pins.iter().filter(|&&it| it == id).count(),
                "{id:?}"
            );
        }

        let copies = self.blocks.values().filter_map(|block| block.residency.copy());
        let copies = copies.chain(spill.bundles.values().filter_map(|it| it.on_disk.copy));
        let writes = spill.jobs.values().filter_map(|job| match *job {
            Job::SpillBlock { to, .. } | Job::SpillBundle { to, .. } => Some(to),
            _ => None,
        });
        let bundled = tally.bundles.iter().flat_map(|it| &it.extents).copied();
        let mut extents: Vec<_> = copies
            .map(|it| it.extent)
            .chain(bundled)
            .chain(writes)
            .chain(spill.file.free_extents())
            .collect();
        extents.sort_by_key(|extent| extent.start);
        let end = extents.iter().try_fold(0, |end, it| (it.start == end).then(|| it.end()));
        assert_eq!(end, Some(spill.file.end()), "the spill file has a gap or an overlap");
    }
}
