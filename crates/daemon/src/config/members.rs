//! Whom a namespace admits.

use std::collections::BTreeSet;

use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

use brokerd_core::Access;

/// Who a process was when it connected, as the kernel reports it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Credentials {
    /// 0 if the process is in a namespace that we cannot see into.
    pub pid: u32,
    pub uid: u32,
    /// The primary and the supplementary ones.
    pub groups: Vec<u32>,
}

impl Credentials {
    pub fn is_operator(&self) -> bool {
        is_operator(self.uid)
    }
}

/// Root and the daemon's own user, who could reach into the daemon whatever it told them.
fn is_operator(uid: u32) -> bool {
    uid == 0 || uid == geteuid().as_raw()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Members {
    pub users: BTreeSet<u32>,
    pub groups: BTreeSet<u32>,
    pub readers: BTreeSet<u32>,
    pub reader_groups: BTreeSet<u32>,
    pub monitors: BTreeSet<u32>,
    pub monitor_groups: BTreeSet<u32>,
}

impl Members {
    /// A list that names the user beats one that names a group of the user's.
    pub(crate) fn access_of(&self, who: &Credentials) -> Option<Access> {
        let is_in = |groups: &BTreeSet<u32>| who.groups.iter().any(|gid| groups.contains(gid));
        if self.monitors.contains(&who.uid) {
            Some(Access::Monitor)
        } else if self.readers.contains(&who.uid) {
            Some(Access::Reader)
        } else if self.users.contains(&who.uid) || who.is_operator() || is_in(&self.groups) {
            Some(Access::Member)
        } else if is_in(&self.reader_groups) {
            Some(Access::Reader)
        } else {
            is_in(&self.monitor_groups).then_some(Access::Monitor)
        }
    }
}

/// Who the socket's file mode must let in: the narrowest choice that covers all who are admitted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Audience {
    Owner,
    Group(u32),
    Everyone,
}

impl Audience {
    pub(super) fn of<'m>(namespaces: impl Iterator<Item = &'m Members>) -> Self {
        let (mut has_users, mut groups) = (false, BTreeSet::new());
        for members in namespaces {
            has_users |= members
                .users
                .union(&members.readers)
                .chain(&members.monitors)
                .any(|&uid| !is_operator(uid));
            groups.extend(
                members.groups.union(&members.reader_groups).chain(&members.monitor_groups),
            );
        }
        match (has_users, groups.pop_first()) {
            (false, None) => Self::Owner,
            (false, Some(gid)) if groups.is_empty() => Self::Group(gid),
            _ => Self::Everyone,
        }
    }
}
