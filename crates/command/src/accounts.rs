//! The ids of the users and groups that a config names.

use std::collections::BTreeSet;

use nix::unistd::{Group, User};

use crate::spelling::nearest;
use crate::value::Value;

/// The system's list of users, or of groups.
pub struct Accounts {
    noun: &'static str,
    find: fn(&str) -> nix::Result<Option<u32>>,
    /// Lists the local accounts, which are enough to suggest a spelling.
    file: &'static str,
}

pub const USERS: Accounts = Accounts {
    noun: "user",
    find: |name| Ok(User::from_name(name)?.map(|user| user.uid.as_raw())),
    file: "/etc/passwd",
};
pub const GROUPS: Accounts = Accounts {
    noun: "group",
    find: |name| Ok(Group::from_name(name)?.map(|group| group.gid.as_raw())),
    file: "/etc/group",
};

impl Accounts {
    /// The ids in a list of names and ids.
    pub fn ids(&self, list: &Value) -> Result<BTreeSet<u32>, String> {
        list.items().iter().map(|item| self.id(item)).collect()
    }

    fn id(&self, item: &Value) -> Result<u32, String> {
        let noun = self.noun;
        let name = item.scalar(&format!("a {noun}'s name or id"))?;
        let found = name.parse().map_or_else(|_| (self.find)(&name), |id| Ok(Some(id)));
        found.map_err(|cause| format!("cannot look up {name:?}: {cause}"))?.ok_or_else(|| {
            let local = std::fs::read_to_string(self.file).unwrap_or_default();
            let names: Vec<&str> =
                local.lines().filter_map(|line| line.split(':').next()).collect();
            format!(
                "there is no {noun} {name:?}, and the nearest is {:?}; create it, or give its id",
                nearest(&name, &names)
            )
        })
    }
}
