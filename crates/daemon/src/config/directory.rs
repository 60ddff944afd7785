//! The ids of the users and groups that a config names.

use std::collections::BTreeSet;

use nix::unistd::{Group, User};

use super::document::{Entry, Result, nearest};

/// The system's list of users, or of groups.
pub(super) struct Directory {
    noun: &'static str,
    find: fn(&str) -> nix::Result<Option<u32>>,
    /// The local part of it, which is enough to suggest a spelling.
    file: &'static str,
}

pub(super) const USERS: Directory = Directory {
    noun: "user",
    find: |name| Ok(User::from_name(name)?.map(|user| user.uid.as_raw())),
    file: "/etc/passwd",
};
pub(super) const GROUPS: Directory = Directory {
    noun: "group",
    find: |name| Ok(Group::from_name(name)?.map(|group| group.gid.as_raw())),
    file: "/etc/group",
};

impl Directory {
    fn id(&self, item: &Entry<'_>) -> Result<u32> {
        let noun = self.noun;
        let name = item.scalar(&format!("a {noun}'s name or id"))?;
        let found = name.parse().map_or_else(|_| (self.find)(&name), |id| Ok(Some(id)));
        let found =
            found.map_err(|cause| item.fault(format!("cannot look up {name:?}: {cause}")))?;
        found.ok_or_else(|| {
            let local = std::fs::read_to_string(self.file).unwrap_or_default();
            let names: Vec<&str> =
                local.lines().filter_map(|line| line.split(':').next()).collect();
            item.fault(format!(
                "there is no {noun} {name:?}, and the nearest is {:?}; create it, or give its id",
                nearest(&name, &names)
            ))
        })
    }

    /// The ids in a list. `others` have been given the other kind of access.
    pub fn ids(&self, list: &Entry<'_>, others: &BTreeSet<u32>) -> Result<BTreeSet<u32>> {
        let id = |item: &Entry<'_>| match self.id(item)? {
            id if others.contains(&id) => Err(item.fault(format!(
                "{} {id} is listed both as a member and as a reader; keep one of the two",
                self.noun
            ))),
            id => Ok(id),
        };
        list.items().iter().map(id).collect()
    }
}
