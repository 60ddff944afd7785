//! A topic's history is a group that nobody can join, and that drops its oldest.

use std::time::Duration;

use brokerd_protocol::limits::MAX_HISTORY;
use brokerd_protocol::{Settings, WhenFull, error};

use super::copies::replica;
use super::{Queue, Queues, Role, Rules};
use crate::Result;
use crate::ids::{ClientId, QueueId};
use crate::objects::{Context, Load, Message};

/// The name of that group, which no other can have.
const HISTORY: &str = "";

impl Queue {
    pub fn is_history(&self) -> bool {
        matches!(&self.role, Role::Subscription { group: Some(group), .. } if group == HISTORY)
    }
}

pub(super) fn check_history(len: u64) -> Result<()> {
    let error = || error!(Limit, "a history of {len} messages is over the limit of {MAX_HISTORY}");
    (len <= MAX_HISTORY as u64).then_some(()).ok_or_else(error)
}

impl Queues {
    pub(super) fn history_of(&self, topic: QueueId) -> Option<QueueId> {
        self.groups.get(&(topic, HISTORY.into())).copied()
    }

    /// Has a topic keep its last `len` messages.
    pub(super) fn keep_history(
        &mut self,
        cx: &mut Context,
        client: ClientId,
        topic: QueueId,
        len: u64,
    ) -> Result<()> {
        check_history(len)?;
        if let Some(id) = self.history_of(topic) {
            let (queue, has) = (&self.table[topic], self.table[id].rules.max_items.unwrap_or(0));
            let advice = "open it without one, or change that with \
                          `brokerctl queue update 'TOPIC (history)' --max-items N`";
            let error = || error!(Conflict, "{queue} has a history of {has}, not {len}; {advice}");
            return (has == len).then_some(()).ok_or_else(error);
        }
        self.take_back_credit_on(cx, topic);
        let rules =
            Rules::new(&Settings::new().max_items(len).when_full(WhenFull::DropOldest), false);
        let role = Role::Subscription { topic, group: Some(HISTORY.into()) };
        self.create_for(cx, client, None, role, rules).map(drop)
    }

    /// What a topic's history would cost a new subscription.
    pub(super) fn cost_of_history(&self, topic: QueueId) -> u64 {
        self.history_of(topic).into_iter().flat_map(|id| self.messages(id)).map(Message::cost).sum()
    }

    /// Gives a new subscription the newest of its topic's history, as far as its bounds allow.
    pub(super) fn replay_history(&mut self, cx: &mut Context, topic: QueueId, to: QueueId) {
        let Some(id) = self.history_of(topic) else { return };
        self.take_back_offers(cx, id);
        let (messages, queue, now) = (&self.table[id].messages, &self.table[to], cx.env.now());
        let mut all: Vec<_> = messages.backlog.iter().chain(messages.delayed.iter()).collect();
        all.retain(|it| queue.can_ever_hold(it.size()) && queue.check_storable(it).is_ok());
        let mut load = Load::default();
        let fits = |it: &&&Message| {
            let has_room = queue.room(load, it.size()) > 0;
            load += Load::one(it.size());
            has_room
        };
        let most = self.table[id].rules.max_items.unwrap_or(0) as usize;
        let len = all.iter().rev().take(most).take_while(fits).count();
        let replay = |original: &&Message| {
            let (mut message, since) = (replica(cx, original), original.since);
            // Its time to live goes on.
            message
                .extras
                .iter_mut()
                .for_each(|it| it.ttl = it.ttl.map(|ttl| ttl.saturating_sub(now - since)));
            (message, since - now)
        };
        let replicas: Vec<(Message, Duration)> =
            all[all.len() - len..].iter().map(replay).collect();
        replicas.into_iter().for_each(|(message, delay)| self.enqueue(cx, to, message, delay));
    }
}
