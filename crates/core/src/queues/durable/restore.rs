//! A cold start: the queues and messages that the disk has kept come back.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;

use brokerd_log::{Change, Definition, Keys, Metadata, Payload};
use brokerd_protocol::wire::read_map;
use brokerd_protocol::{Headers, Post, Settings, error};

use super::queues::GROUP_SEPARATOR;
use crate::Result;
use crate::ids::QueueId;
use crate::names::check_name;
use crate::objects::{Body, Context, Message, Payer, Source};
use crate::queues::{Queues, Role, Rules};
use crate::time::Time;

/// Takes the messages of the queues that have come back.
pub struct Restorer<'a> {
    cx: Context<'a>,
    queues: &'a mut Queues,
    by_number: BTreeMap<u64, QueueId>,
    /// For each user: the account of all that its earlier connections have left on the disk.
    payers: BTreeMap<u32, Payer>,
    serials: Keys,
    names: BTreeSet<String>,
}

impl Queues {
    /// Gives them their disk, which has these queues and no key or number above `highest`.
    pub fn restore<'a>(
        &'a mut self,
        cx: Context<'a>,
        highest: u64,
        definitions: &BTreeMap<u64, Definition>,
    ) -> Result<Restorer<'a>> {
        if cx.env.clock.serial() > 0 && !definitions.is_empty() {
            return Err(error!(Conflict, "its queues can only join a namespace that is starting"));
        }
        self.disk.is_present = true;
        cx.env.clock.skip_serials(highest);
        let (by_number, payers, serials, names) = Default::default();
        let mut restorer = Restorer { cx, queues: self, by_number, payers, serials, names };
        definitions.values().rev().try_for_each(|definition| restorer.define(definition))?;
        Ok(restorer)
    }
}

impl Restorer<'_> {
    /// Brings a queue back. Of two with one name, the newer must come first.
    fn define(&mut self, definition: &Definition) -> Result<()> {
        let &Definition { number, ref name, phase, ref settings, owner } = definition;
        if name.is_empty() || !self.names.insert(name.clone()) {
            // It is a draft. Or it was deleted, and the power failed before the disk had heard.
            self.queues.disk.store(&mut self.cx, Change::Forget(number));
            return Ok(());
        }
        let (topic, name) = name
            .split_once(GROUP_SEPARATOR)
            .map_or((None, &**name), |(topic, group)| (Some(topic), group));
        let rules = Rules { durable: false, ..Rules::named(name, &read_map(&mut &settings[..])?)? };
        let payer = owner.map(|uid| self.payer_for(uid));
        let Self { cx, queues, .. } = self;
        let id = match topic {
            Some(topic) => {
                check_name("topic name", topic)?;
                let topic = queues.topics.get(topic).copied().unwrap_or_else(|| {
                    queues.create(
                        cx,
                        Some(topic),
                        Role::new_topic(),
                        Rules::new(&Settings::new(), false),
                        payer,
                    )
                });
                queues.count_durable_group(topic, 1);
                queues.create(
                    cx,
                    None,
                    Role::Subscription { topic, group: Some(name.into()) },
                    rules,
                    payer,
                )
            }
            None => queues.create(cx, Some(name), Role::Queue, rules, payer),
        };
        let queue = &mut self.queues.table[id];
        (queue.on_disk.number, queue.phase, queue.rules.durable) = (number, phase, true);
        self.by_number.insert(number, id);
        Ok(())
    }

    fn payer_for(&mut self, uid: u32) -> Payer {
        *self.payers.entry(uid).or_insert_with(|| self.cx.objects.open_account(uid))
    }

    /// Brings a message back, unless the budget is spent. A large payload stays in the log.
    pub fn add(&mut self, stored: &Metadata, payload: Payload<'_>) -> Result<()> {
        let payer = stored.owner.map(|uid| self.payer_for(uid));
        let Self { cx, queues, by_number, serials, .. } = self;
        let Some(&id) =
            by_number.get(&stored.queue).filter(|&&it| queues.table[it].may_have_backlog())
        else {
            // It was claimed when its queue dropped its backlog.
            queues.disk.store(cx, Change::Finish(stored.key));
            return Ok(());
        };
        // A checksum does not show that headers are well formed, or that serials differ.
        let headers = Headers::encode(Headers::from_encoded(&stored.headers).iter());
        let serial =
            if serials.insert(stored.serial) { stored.serial } else { cx.env.clock.next_serial() };
        let full = || error!(ArenaFull, "the budget is spent");
        let body = match payload {
            Payload::Small(bytes) => Body::Inline(bytes.into()),
            Payload::Large(len) => {
                let size = brokerd_units::format_size(len);
                let too_large = |_| {
                    error!(
                        TooLarge,
                        "a message of {size} is over the budget; nothing has been changed, so start again with a larger arena size"
                    )
                };
                cx.objects.cost_of_blocks(&[len]).map_err(too_large)?;
                cx.objects.add_absent(Source::Log { key: stored.key, len }, payer)
            }
        };
        let &Metadata { encoding, priority, ttl, .. } = stored;
        let post = Post {
            encoding,
            headers: Headers::from_encoded(&headers),
            priority,
            ttl,
            ..Post::default()
        };
        let mut message = Message::new(&post, body, Vec::new());
        (message.id, message.serial, message.payer) = (serial, serial, payer);
        (message.failures, message.is_suspect) = (stored.failures, stored.is_suspect);
        (message.since, message.extras_mut().key) =
            (Time(stored.since).min(cx.env.now()), NonZeroU64::new(stored.key));
        cx.objects.charge_message(&message);

        let queue = &mut queues.table[id];
        queue.totals.put += 1;
        if stored.is_delayed {
            queue.messages.push_delayed(message, Time(stored.since))
        } else {
            queue.messages.push(message)
        }
        queues.mark_dirty(id);
        queues.spill_backlog(cx, id);
        cx.objects.make_room_now(&mut cx.env);
        // Bookkeeping may run a little over the budget, and what fitted before must fit again.
        let budget = cx.objects.budget();
        if cx.objects.used_once() > budget + budget / 16 { Err(full()) } else { Ok(()) }
    }
}
