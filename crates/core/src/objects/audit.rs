//! For the simulation: recomputes from scratch all that this part keeps count of.

use std::collections::{BTreeMap, BTreeSet};

use brokerd_protocol::Extent;

use super::names::NAME_COST;
use super::refs::REF_COST;
use super::{
    BLOCK_COST, BlockEntry, Bundle, Message, Notice, Objects, Owner, QUEUE_COST, RefState, Refs,
};
use crate::ids::{BlockId, ClientId, Held};
use crate::table::Table;

/// What the parts above have here, as they have recounted it.
#[derive(Default)]
pub struct Tally<'a> {
    /// Those that are charged for.
    pub messages: Vec<&'a Message>,
    /// One entry for each hold, beside those of the messages.
    pub holds: Vec<Held>,
    /// What is charged for their own records, and what is set aside for puts.
    pub bookkeeping: u64,
    pub set_aside: u64,
    /// The size of the blocks that direct rings have in stock.
    pub stocked: u64,
    /// One entry for each pin.
    pub pins: Vec<BlockId>,
    pub bundles: Vec<&'a Bundle>,
}

impl Objects {
    pub fn blocks(&self) -> &Table<BlockId, BlockEntry> {
        &self.blocks
    }

    pub fn refs(&self) -> &Refs {
        &self.refs
    }

    pub fn notices(&self) -> impl Iterator<Item = Notice> {
        self.notices.iter().copied()
    }

    /// The free bytes that are still in memory.
    pub fn warm(&self) -> u64 {
        self.allocator.warm()
    }

    /// `trimming` is what the host has not reported back.
    pub fn audit<'a>(&'a self, mut tally: Tally<'a>, trimming: &[Extent]) {
        tally.messages.extend(self.refs.table.values().filter_map(|reference| reference.value()));
        self.audit_holds(&tally);
        self.audit_usage(&tally);
        self.audit_spill(&tally);
        assert!(
            self.blocks
                .values()
                .all(|block| block.allocation.is_none_or(|it| block.len <= it.extent.len))
        );
        let places =
            self.blocks.values().filter_map(|it| it.allocation).chain(self.places_of_recalls());
        self.allocator.audit(self.budget, places, trimming);
        assert!(self.allocator.used() + self.allocator.warm() <= self.budget);
        for (client, holder) in self.holders.iter() {
            assert_eq!(self.with_spares.contains(&client), !holder.spares.is_empty(), "{client:?}");
        }
        assert!(self.refs.may_be_in_cycles.iter().all(|&id| self.refs.table.get(id).is_some()));
        assert_eq!(self.refs.by_name.len(), self.refs.names.len());
        assert!(self.refs.by_name.iter().all(|(name, id)| self.refs.names[id] == *name));
    }

    fn holders_of(&self, held: Held) -> impl Iterator<Item = ClientId> {
        self.holders.iter().filter(move |(_, it)| it.holds.contains_key(&held)).map(|it| it.0)
    }

    fn audit_holds(&self, tally: &Tally<'_>) {
        let mut counts = BTreeMap::<Held, u64>::new();
        let mut count = |held| *counts.entry(held).or_default() += 1;
        tally.messages.iter().for_each(|message| message.for_each_hold(&mut count));
        let targets = self.refs.table.values().filter_map(|reference| reference.target());
        targets.chain(self.refs.names.keys().copied()).map(Held::Ref).for_each(&mut count);
        let of_clients = self.holders.iter().flat_map(|(_, holder)| holder.holds.keys());
        of_clients.chain(&tally.holds).copied().for_each(count);

        let spares: BTreeSet<BlockId> = self.spare_blocks().map(|(id, _)| id).collect();
        let blocks = self.blocks.iter().map(|(id, it)| (Held::Block(id), it.holds));
        let queues = self.queue_holds.iter().map(|(&id, &holds)| (Held::Queue(id), holds));
        let refs = self.refs.table.iter().map(|(id, it)| (Held::Ref(id), it.holds));
        for (held, holds) in blocks.chain(queues).chain(refs) {
            assert_eq!(holds.all, counts.remove(&held).unwrap_or(0), "{held:?}");
            assert_eq!(holds.clients, self.holders_of(held).count() as u64, "{held:?}");
            let may_be_unheld = match held {
                Held::Block(id) => spares.contains(&id),
                Held::Queue(id) => {
                    holds.all == 0
                        && self
                            .notices()
                            .any(|it| matches!(it, Notice::QueueUnheld(it) if it == id))
                }
                Held::Ref(id) => self.refs.unheld.contains(&id),
            };
            assert_eq!(holds.all == 0, may_be_unheld, "{held:?}");
        }
        assert!(counts.is_empty(), "{counts:?} are held, but gone");
        for (id, reference) in self.refs.table.iter().filter(|(_, it)| it.holds.all > 0) {
            if let Some(Owner::Client(maker)) = reference.owner() {
                assert!(self.is_held_by(maker, Held::Ref(id)), "nobody owes {id:?}");
            }
        }
    }

    fn audit_usage(&self, tally: &Tally<'_>) {
        let (usage, messages) = (self.usage, || tally.messages.iter().copied());
        assert_eq!(
            usage.ahead,
            tally.set_aside + tally.stocked + self.spare_blocks().map(|it| it.1).sum::<u64>()
        );
        assert!(usage.ahead <= self.budget / 16, "{} bytes are handed out ahead", usage.ahead);

        let refs = self.refs.table.values().map(|it| REF_COST + it.owner().map_or(0, Owner::room));
        let owners = self.refs.table.values().filter_map(|it| it.owner());
        assert_eq!(usage.for_results, owners.map(Owner::room_for_result).sum::<u64>());
        let own = self.queue_holds.len() as u64 * QUEUE_COST
            + self.blocks.len() as u64 * BLOCK_COST
            + self.refs.names.len() as u64 * NAME_COST
            + self.bytes_of_bundles()
            + refs.chain(messages().map(Message::cost)).sum::<u64>();
        assert_eq!(usage.bookkeeping, own + tally.bookkeeping + tally.set_aside);

        let inline = messages().map(|message| message.inline_len() as u64);
        assert_eq!(usage.live, inline.chain(self.blocks.values().map(|it| it.len)).sum::<u64>());
        let with_clients = self.blocks.values().filter(|block| block.holds.clients > 0);
        assert_eq!(usage.with_clients, with_clients.map(|block| block.len).sum::<u64>());
        let only = self.blocks.values().filter(|block| block.holds.is_only_clients());
        assert_eq!(usage.only_with_clients, only.map(|block| block.len).sum::<u64>());
        let code = self
            .refs
            .table
            .values()
            .filter(|it| matches!(it.state, RefState::Settled { is_code: true, .. }));
        assert_eq!(
            self.refs.code_bytes,
            code.filter_map(|it| it.value()).map(Message::size).sum::<u64>()
        );
        if usage.bookkeeping == 0 {
            assert_eq!(self.accounts.totals(), (0, 0), "an account is charged for what is gone");
        }
    }
}
