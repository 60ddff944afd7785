//! Who has made what. A thing counts against its maker until it is freed, whoever holds it.
//!
//! Clients get accounts only in a namespace with limits, so that no other pays for the counting.
//! What would exceed a quota is refused at once. If it waited, it would hold up those behind it.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

pub use brokerd_handover::{Limits, Quota};
use brokerd_protocol::error;
use brokerd_units::format_size;
use serde::{Deserialize, Serialize};

use crate::Result;

/// Names an account, from 1. It is small, because every message has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Payer(pub NonZeroU32);

impl Payer {
    fn at(index: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index as u32))
    }

    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Balance {
    bytes: u64,
    queues: u64,
}

#[derive(Serialize, Deserialize)]
struct Account {
    uid: u32,
    balance: Balance,
    /// Whether its client is still known.
    is_open: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Accounts {
    pub limits: Limits,
    accounts: Vec<Account>,
    /// Accounts that were closed and empty at the last sweep, and how many to have at the next.
    vacant: Vec<Payer>,
    sweep_at: usize,
    users: BTreeMap<u32, Balance>,
}

impl Accounts {
    pub fn open_if_limited(&mut self, uid: u32) -> Option<Payer> {
        let Limits { per_client, per_user } = self.limits;
        per_client.bytes.or(per_client.queues).or(per_user.bytes).or(per_user.queues)?;
        Some(self.open(uid))
    }

    pub fn open(&mut self, uid: u32) -> Payer {
        if self.vacant.is_empty() && self.accounts.len() >= self.sweep_at {
            self.sweep();
        }
        let account = Account { uid, balance: Balance::default(), is_open: true };
        let payer = self.vacant.pop().unwrap_or(Payer::at(self.accounts.len()));
        match self.accounts.get_mut(payer.index()) {
            Some(vacant) => *vacant = account,
            None => self.accounts.push(account),
        }
        payer
    }

    /// An account is not freed as it empties, since a message that moves is refunded and charged
    /// anew.
    fn sweep(&mut self) {
        for (index, account) in self.accounts.iter().enumerate() {
            if !account.is_open && account.balance == Balance::default() {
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

    /// Each account's user, and whether it is open, in the order of their payers.
    pub fn export(&self) -> Vec<(u32, bool)> {
        self.accounts.iter().map(|account| (account.uid, account.is_open)).collect()
    }

    pub fn import(&mut self, accounts: &[(u32, bool)]) {
        let account = |&(uid, is_open)| Account { uid, is_open, balance: Balance::default() };
        self.accounts = accounts.iter().map(account).collect();
    }

    pub fn user_of(&self, payer: Payer) -> u32 {
        self.accounts[payer.index()].uid
    }

    /// The client's quota and its user's: each with what has been used of it, whose it is, and
    /// the config's name for it.
    fn quotas(&self, payer: Payer) -> [(Quota, Balance, &str, &str); 2] {
        let account = &self.accounts[payer.index()];
        let user = self.users.get(&account.uid).copied().unwrap_or_default();
        [
            (self.limits.per_client, account.balance, "this client", "per_client"),
            (self.limits.per_user, user, "this user", "per_user"),
        ]
    }

    /// How many more bytes may be charged.
    pub fn room(&self, payer: Payer) -> u64 {
        let room = |(quota, used, ..): (Quota, Balance, _, _)| {
            quota.bytes.map_or(u64::MAX, |max| max.saturating_sub(used.bytes))
        };
        self.quotas(payer).map(room).into_iter().fold(u64::MAX, u64::min)
    }

    pub fn check_bytes(&self, payer: Payer, cost: u64) -> Result<()> {
        for (quota, used, who, key) in self.quotas(payer) {
            if let Some(max) = quota.bytes.filter(|max| max.saturating_sub(used.bytes) < cost) {
                let [cost, used, max] = [cost, used.bytes, max].map(format_size);
                return Err(error!(
                    Limit,
                    "{who} has {used} in the arena, and {cost} more would be over its limit of \
                     {max}; let consumers catch up, or raise {key}.max_bytes in the daemon's config"
                ));
            }
        }
        Ok(())
    }

    pub fn check_queue(&self, payer: Payer) -> Result<()> {
        for (quota, used, who, key) in self.quotas(payer) {
            if let Some(max) = quota.queues.filter(|&max| used.queues >= max) {
                return Err(error!(
                    Limit,
                    "{who} is at its limit of {max} queues; delete some, or raise {key}.max_queues \
                     in the daemon's config"
                ));
            }
        }
        Ok(())
    }

    #[inline]
    pub fn charge(&mut self, payer: Option<Payer>, bytes: u64) {
        if let Some(payer) = payer {
            self.add(payer, bytes as i64, 0);
        }
    }

    #[inline]
    pub fn refund(&mut self, payer: Option<Payer>, bytes: u64) {
        if let Some(payer) = payer {
            self.add(payer, -(bytes as i64), 0);
        }
    }

    pub fn add(&mut self, payer: Payer, bytes: i64, queues: i64) {
        let account = &mut self.accounts[payer.index()];
        for balance in [&mut account.balance, self.users.entry(account.uid).or_default()] {
            balance.bytes = (balance.bytes as i64 + bytes) as u64;
            balance.queues = (balance.queues as i64 + queues) as u64;
        }
    }

    #[cfg(any(test, feature = "simulation"))]
    pub fn totals(&self) -> (u64, u64) {
        self.users.values().fold((0, 0), |sum, user| (sum.0 + user.bytes, sum.1 + user.queues))
    }
}
