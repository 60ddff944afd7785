//! Who has made what. A thing counts against its maker until it is freed, whoever holds it.
//!
//! Clients get accounts only in a namespace with limits, so that no other pays for the counting.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use crate::memory::OBJECT_COST;
use crate::table::{ObjectId, QueueId};

/// The most that one client or one user may have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Quota {
    pub bytes: Option<u64>,
    /// For a client: those of its process.
    pub connections: Option<u64>,
    pub queues: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub per_client: Quota,
    pub per_user: Quota,
}

/// Names an account. It is small, because every message has one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Payer(NonZeroU32);

impl Payer {
    fn at(index: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index as u32))
    }

    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Usage {
    pub bytes: u64,
    pub queues: u64,
}

#[derive(Serialize, Deserialize)]
struct Account {
    uid: u32,
    usage: Usage,
    /// How much of its bytes is room that credit has been given for.
    reserved: u64,
    /// Its client is still known.
    is_open: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Accounts {
    pub(super) limits: Limits,
    accounts: Vec<Account>,
    /// Accounts that were closed and empty at the last sweep, and how many to have at the next.
    vacant: Vec<Payer>,
    sweep_at: usize,
    users: BTreeMap<u32, Usage>,
    objects: BTreeMap<ObjectId, (Payer, u64)>,
    queues: BTreeMap<QueueId, Payer>,
}

impl Accounts {
    /// An account for a client of user `uid`, if there is a limit that needs one.
    pub fn open(&mut self, uid: u32) -> Option<Payer> {
        let Limits { per_client, per_user } = self.limits;
        per_client.bytes.or(per_client.queues).or(per_user.bytes).or(per_user.queues)?;
        Some(self.open_anyway(uid))
    }

    /// An account whatever the limits, which a cold start learns only after it has read the disk.
    pub fn open_anyway(&mut self, uid: u32) -> Payer {
        if self.vacant.is_empty() && self.accounts.len() >= self.sweep_at {
            self.sweep();
        }
        let account = Account { uid, usage: Usage::default(), reserved: 0, is_open: true };
        let payer = self.vacant.pop().unwrap_or(Payer::at(self.accounts.len()));
        match self.accounts.get_mut(payer.index()) {
            Some(vacant) => *vacant = account,
            None => self.accounts.push(account),
        }
        payer
    }

    /// An account is not freed as it empties, since a message that moves is refunded and charged anew.
    fn sweep(&mut self) {
        for (index, account) in self.accounts.iter().enumerate() {
            if !account.is_open && account.usage == Usage::default() {
                self.vacant.push(Payer::at(index));
            }
        }
        self.sweep_at = 2 * (self.accounts.len() - self.vacant.len());
    }

    pub fn close(&mut self, payer: Option<Payer>) {
        if let Some(payer) = payer {
            self.accounts[payer.index()].is_open = false;
        }
    }

    pub fn user_of(&self, payer: Payer) -> u32 {
        self.accounts[payer.index()].uid
    }

    /// The user against whom a queue counts.
    pub fn owner_of(&self, id: QueueId) -> Option<u32> {
        self.queues.get(&id).map(|&payer| self.user_of(payer))
    }

    /// The client's quota and its user's, each with what has been used of it.
    pub(super) fn standing(&self, payer: Payer) -> [(Quota, Usage); 2] {
        let account = &self.accounts[payer.index()];
        let user = self.users.get(&account.uid).copied().unwrap_or_default();
        [(self.limits.per_client, account.usage), (self.limits.per_user, user)]
    }

    /// How many more bytes may be charged.
    pub(super) fn room(&self, payer: Payer) -> u64 {
        let room = |(quota, usage): (Quota, Usage)| {
            quota.bytes.map_or(u64::MAX, |max| max.saturating_sub(usage.bytes))
        };
        let [client, user] = self.standing(payer).map(room);
        client.min(user)
    }

    /// How many more may be handed out ahead. The rest is left to the user's other clients.
    #[inline]
    pub fn room_ahead(&self, payer: Option<Payer>) -> u64 {
        payer.map_or(u64::MAX, |payer| self.room(payer) / 4)
    }

    fn change(&mut self, payer: Payer, change: impl Fn(&mut Usage)) {
        let account = &mut self.accounts[payer.index()];
        change(&mut account.usage);
        change(self.users.entry(account.uid).or_default());
    }

    #[inline]
    pub fn charge(&mut self, payer: Option<Payer>, bytes: u64) {
        if let Some(payer) = payer {
            self.change(payer, |usage| usage.bytes += bytes);
        }
    }

    #[inline]
    pub fn refund(&mut self, payer: Option<Payer>, bytes: u64) {
        if let Some(payer) = payer {
            self.change(payer, |usage| usage.bytes -= bytes);
        }
    }

    /// Charges for credit, since a put that comes with it cannot be refused.
    pub fn reserve(&mut self, payer: Option<Payer>, bytes: u64) {
        if let Some(account) = payer.map(|payer| &mut self.accounts[payer.index()]) {
            account.reserved += bytes;
            self.charge(payer, bytes);
        }
    }

    #[inline]
    pub fn unreserve(&mut self, payer: Option<Payer>, bytes: u64) {
        if let Some(account) = payer.map(|payer| &mut self.accounts[payer.index()]) {
            // The credit may be older than the account.
            let bytes = bytes.min(account.reserved);
            account.reserved -= bytes;
            self.refund(payer, bytes);
        }
    }

    /// Charges for an object of `len` bytes, in place of whatever it has cost anyone so far.
    #[inline]
    pub fn charge_object(&mut self, payer: Option<Payer>, id: ObjectId, len: u64) {
        if let Some(known) = payer {
            self.refund_object(id);
            self.objects.insert(id, (known, len + OBJECT_COST));
            self.charge(payer, len + OBJECT_COST);
        }
    }

    #[inline]
    pub fn resize_object(&mut self, id: ObjectId, len: u64) {
        self.charge_object(self.objects.get(&id).map(|&(payer, _)| payer), id, len);
    }

    #[inline]
    pub fn refund_object(&mut self, id: ObjectId) {
        if let Some((payer, bytes)) = self.objects.remove(&id) {
            self.refund(Some(payer), bytes);
        }
    }

    pub fn charge_queue(&mut self, payer: Payer, id: QueueId) {
        self.queues.insert(id, payer);
        self.change(payer, |usage| usage.queues += 1);
    }

    pub fn refund_queue(&mut self, id: QueueId) {
        if let Some(payer) = self.queues.remove(&id) {
            self.change(payer, |usage| usage.queues -= 1);
        }
    }
}
