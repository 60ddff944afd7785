//! Names, which hold their references until they are deleted; and listings of references.

use brokerd_protocol::limits::MAX_PAGE_ROWS;
use brokerd_protocol::reports::ObjectInfo;
use brokerd_protocol::tasks::header;
use brokerd_protocol::{Handle, error};

use super::{Message, Objects, Owner, RefState};
use crate::Result;
use crate::ids::{Held, RefId};
use crate::names::check_name;

/// What a name counts against the budget.
pub(super) const NAME_COST: u64 = 512;

impl Objects {
    pub fn name(&mut self, handle: Handle, name: &str, replace: bool) -> Result<()> {
        check_name("object name", name)?;
        let id = self.find_ref(handle)?;
        match self.refs.names.get(&id) {
            Some(other) if other == name => return Ok(()),
            Some(other) => {
                let advice = format!("give {name:?} to an alias of it");
                return Err(error!(
                    Conflict,
                    "object {handle} is named {other:?} already; {advice}"
                ));
            }
            None if !self.refs.by_name.contains_key(name) => self.check_fits(NAME_COST)?,
            None if replace => self.unname(name)?,
            None => {
                return Err(error!(Conflict, "there is an object {name:?}; delete or replace it"));
            }
        }
        self.add_name(id, name);
        Ok(())
    }

    pub(super) fn add_name(&mut self, id: RefId, name: &str) {
        self.refs.by_name.insert(name.into(), id);
        self.refs.names.insert(id, name.into());
        self.charge(None, NAME_COST);
        self.add_hold(Held::Ref(id));
    }

    pub fn unname(&mut self, name: &str) -> Result<()> {
        let id = self.look_up(name)?;
        self.refs.by_name.remove(name);
        self.refs.names.remove(&id);
        self.refund(None, NAME_COST);
        self.drop_hold(Held::Ref(id));
        Ok(())
    }

    pub fn look_up(&self, name: &str) -> Result<RefId> {
        check_name("object name", name)?;
        self.refs.by_name.get(name).copied().ok_or_else(|| {
            let advice = "`brokerctl object list` shows those there are";
            error!(NotFound, "there is no object {name:?}; {advice}")
        })
    }

    pub fn count_names(&self) -> usize {
        self.refs.names.len()
    }

    /// The size of all values.
    pub fn stored_bytes(&self) -> u64 {
        self.refs.table.values().filter_map(|reference| reference.value()).map(Message::size).sum()
    }

    /// About the bookkeeping of all references, which never spills.
    pub fn cost_of_refs(&self) -> u64 {
        self.refs.table.len() as u64 * (super::refs::REF_COST + super::MESSAGE_COST)
    }

    /// The size of the values that are the code of functions.
    pub fn code_bytes(&self) -> u64 {
        self.refs.code_bytes
    }

    /// One page of the references, or of the `named` ones, and where the next page starts.
    pub fn page_of_refs(&self, from: u64, named: bool) -> (Vec<RefId>, Option<u64>) {
        let (mut ids, next) = if named {
            let mut ids = self.refs.names.range(RefId(from)..).map(|(&id, _)| id);
            (ids.by_ref().take(MAX_PAGE_ROWS).collect(), ids.next().map(|id| id.0))
        } else {
            self.refs.table.page(from)
        };
        // Clients keep spare promises, which are not objects until someone else knows of them.
        ids.retain(|&id| {
            let reference = self.reference(id);
            let is_known = reference.holds.all > 1 || !reference.watchers().is_empty();
            is_known || !matches!(reference.owner(), Some(Owner::Client(_)))
        });
        (ids, next)
    }

    /// What there is to tell about a reference, and who owes its value if anyone does.
    pub fn describe(&mut self, id: RefId) -> (ObjectInfo, Option<Owner>) {
        let (root, mut info) = (self.resolve(id), ObjectInfo::default());
        (info.handle, info.name) = (Held::Ref(id).handle(), self.refs.names.get(&id).cloned());
        (info.holds, info.clients) =
            (self.reference(id).holds.all, self.reference(id).holds.clients);
        (info.alias, info.state) =
            ((root != id).then(|| Held::Ref(root).handle()), "promised".into());
        if let RefState::Settled { value, failed, is_code } = &self.reference(root).state {
            info.state = if *failed { "failed" } else { "ready" }.into();
            (info.bytes, info.encoding, info.is_code) = (value.size(), value.encoding, *is_code);
            info.contains = value.refs().len() as u64;
            info.error = value.header(header::MESSAGE).map(Into::into);
        }
        (info, self.reference(root).owner())
    }
}
