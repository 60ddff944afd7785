//! This part's records for the next daemon. Counts are not among them: importing recounts all.

use std::num::NonZeroU64;

use brokerd_handover::{self as record, Kind, Record};
use brokerd_protocol::{Encoding, Extent, Request};

use super::{BLOCK_COST, BlockEntry, Body, Holder, Holding, Message, Notice, Objects};
use super::{Owner, PROMISE_COST, Payer, Receipt, RefState};
use crate::clients::Awaits;
use crate::export::Export;
use crate::ids::{BlockId, ClientId, Held, RefId, TaskId};
use crate::table::Table;
use crate::time::Time;

impl Message {
    pub fn export(&self) -> record::Message<'_> {
        record::Message {
            bytes: self.inline(),
            block: self.block().map(|id| (id.0, self.size())),
            encoding: self.encoding.0,
            headers: self.headers().encoded(),
            refs: self.refs().iter().map(|held| held.handle().0).collect(),
            priority: self.rank,
            id: self.id,
            serial: self.serial,
            since: self.since.0,
            ttl: self.ttl(),
            marks_before: self.segment,
            failures: self.failures,
            is_suspect: self.is_suspect,
            account: self.payer.map(|payer| payer.0),
            key: self.key().map_or(0, NonZeroU64::get),
            receipt: self
                .receipt()
                .map(|it| (it.producer.0, it.number, it.follows, it.is_dead_letter)),
        }
    }
}

impl Objects {
    /// A message that holds what it contains, and has not been charged for.
    pub fn import_incoming(&mut self, it: &record::Message<'_>) -> Message {
        let mut message = Message::default();
        let block = it.block.map(|(id, len)| Body::Block { id: BlockId(id), len });
        message.body = block.unwrap_or_else(|| Body::Inline(it.bytes.into()));
        (message.encoding, message.rank, message.id) = (Encoding(it.encoding), it.priority, it.id);
        (message.serial, message.since, message.segment) =
            (it.serial, Time(it.since), it.marks_before);
        (message.failures, message.is_suspect) = (it.failures, it.is_suspect);
        message.payer = it.account.map(Payer);
        let extras = message.extras_mut();
        (extras.headers, extras.ttl, extras.key) =
            (it.headers.into(), it.ttl, NonZeroU64::new(it.key));
        extras.refs = it.refs.iter().copied().map(Held::import).collect();
        extras.receipt = it.receipt.map(|(producer, number, follows, is_dead_letter)| Receipt {
            producer: ClientId(producer),
            number,
            follows,
            is_dead_letter,
        });
        message.drop_empty_extras();
        self.add_holds_of(&message);
        message
    }

    pub fn import_message(&mut self, it: &record::Message<'_>) -> Message {
        let message = self.import_incoming(it);
        self.charge_message(&message);
        message
    }

    /// What can be held. It comes before every record that holds something.
    pub fn export_things(&self, out: &mut Export) {
        let (limits, accounts) = (self.limits(), self.accounts.export());
        let (touched, trimming) =
            (self.allocator.touched(), self.allocator.trimming().clone().into());
        out.record(Record::Memory(record::Memory {
            limits,
            accounts,
            touched,
            trimming,
            spill_size: self.spill_size(),
            spill_end: self.spill_end(),
        }));
        out.record(Record::Numbering(Kind::Blocks, self.blocks.numbering()));
        for (BlockId(id), block) in self.blocks.iter() {
            let &BlockEntry { len, is_sent, is_public, .. } = block;
            let Extent { start, len: capacity } =
                block.allocation.map_or(Extent { start: 0, len: 0 }, |it| it.extent);
            let (account, writer) = (block.payer.map(|it| it.0), block.writer.map(|it| it.0));
            let it = record::Block {
                id,
                start,
                capacity,
                len,
                account,
                writer,
                is_sent,
                is_public,
                copy: block.residency.copy(),
                logged: block.residency.logged,
            };
            out.record(Record::Block(it));
        }
        out.record(Record::Numbering(Kind::References, self.refs.table.numbering()));
        for (id, reference) in self.refs.table.iter() {
            let (name, account) =
                (self.refs.names.get(&id).map(|it| &**it), reference.payer.map(|it| it.0));
            let promised_by = match reference.owner() {
                Some(Owner::Client(client)) => Some(client.0),
                _ => None,
            };
            out.record(Record::Reference(record::Reference {
                id: id.0,
                name,
                account,
                promised_by,
            }));
        }
    }

    pub fn export_holds(&self, out: &mut Export) {
        for (RefId(id), reference) in self.refs.table.iter() {
            match reference.state {
                RefState::Settled { ref value, failed, is_code } => {
                    out.record(Record::Value(record::Value {
                        id,
                        value: value.export(),
                        failed,
                        is_code,
                    }));
                }
                RefState::Alias(target) => out.record(Record::Alias(id, target.0)),
                RefState::Promised { .. } => {}
            }
        }
        for (ClientId(client), holder) in self.holders.iter() {
            let holds =
                holder.holds.iter().map(|(held, it)| (held.handle().0, it.count, it.since.0));
            let (account, is_pin) = (holder.payer.map(|it| it.0), holder.is_pin);
            out.record(Record::Holds(record::Holds {
                client,
                account,
                is_pin,
                holds: holds.collect(),
            }));
        }
        for wait in self.waitlist() {
            let (caller, sizes) = (wait.demand.caller, wait.sizes.clone());
            let (queue, timeout) =
                (wait.demand.queue.map(|id| Held::Queue(id).handle()), out.timeout(caller));
            let count = (wait.demand.cost / PROMISE_COST) as u32;
            let request = match out.clients.awaits(caller) {
                Some(Awaits::CallMemory) => Request::LoanForCall { size: sizes[0], timeout },
                Some(Awaits::Memory) if sizes.is_empty() => {
                    Request::Promise { count, spare: false, timeout }
                }
                Some(Awaits::Memory) => Request::Loan { sizes, queue, timeout },
                _ => continue,
            };
            out.request(caller, request);
        }
    }

    pub fn import(&mut self, record: &Record<'_>) {
        match *record {
            Record::Memory(ref memory) => {
                self.accounts.limits = memory.limits;
                self.accounts.import(&memory.accounts);
                self.allocator.resume(memory.touched, &memory.trimming);
                self.resume_spill(memory.spill_size, memory.spill_end);
            }
            Record::Numbering(Kind::Blocks, ref keys) => self.blocks = Table::numbered(keys),
            Record::Numbering(Kind::References, ref keys) => {
                self.refs.table = Table::numbered(keys)
            }
            Record::Block(ref it @ record::Block { len, is_sent, is_public, .. }) => {
                let extent = Extent { start: it.start, len: it.capacity };
                let allocation = (it.capacity > 0).then(|| self.allocator.adopt(extent));
                let (payer, writer) = (it.account.map(Payer), it.writer.map(ClientId));
                let (holds, residency) = Default::default();
                let block = BlockEntry {
                    allocation,
                    residency,
                    len,
                    holds,
                    payer,
                    writer,
                    is_sent,
                    is_public,
                };
                self.blocks.restore(BlockId(it.id), block);
                self.adopt_copies(BlockId(it.id), it.copy, it.logged);
                self.charge(payer, BLOCK_COST);
                self.accounts.charge(payer, len);
                self.usage.live += len;
            }
            Record::Reference(ref it) => {
                // Unless a client owes it, a later record gives it a value, a target or its task.
                let owner =
                    it.promised_by.map_or(Owner::Task(TaskId(0)), |by| Owner::Client(ClientId(by)));
                self.insert_reference(Some(RefId(it.id)), owner, it.account.map(Payer));
                it.name.inspect(|name| self.add_name(RefId(it.id), name));
            }
            Record::Value(record::Value { id, ref value, failed, is_code }) => {
                let value = self.import_message(value);
                self.refs.code_bytes += if is_code { value.size() } else { 0 };
                self.replace_state(RefId(id), RefState::Settled { value, failed, is_code });
                self.note_possible_cycle(RefId(id), true);
            }
            Record::Alias(id, target) => {
                self.add_hold(Held::Ref(RefId(target)));
                self.replace_state(RefId(id), RefState::Alias(RefId(target)));
            }
            Record::Holds(ref it) => {
                let (client, payer, is_pin) =
                    (ClientId(it.client), it.account.map(Payer), it.is_pin);
                self.holders.insert(client, Holder { payer, is_pin, ..Holder::default() });
                for &(handle, count, since) in &it.holds {
                    self.add_holding(
                        client,
                        Held::import(handle),
                        Holding { count, since: Time(since) },
                    );
                }
            }
            Record::End => {
                self.blocks.reopen();
                self.refs.table.reopen();
                let refs = self.refs.table.iter().filter(|(_, it)| it.holds.all == 0);
                self.refs.unheld = refs.map(|(id, _)| id).collect();
                let queues = self.queue_holds.iter().filter(|(_, holds)| holds.all == 0);
                self.notices.extend(queues.map(|(&id, _)| Notice::QueueUnheld(id)));
                self.may_have_cycles = true;
            }
            _ => {}
        }
    }
}
