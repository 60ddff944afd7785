//! Names, which hold their objects until they are deleted; and what is told about objects.

use brokerd_protocol::limits::MAX_PAGE_ROWS;
use brokerd_protocol::reports::{ObjectInfo, Page};
use brokerd_protocol::tasks::header;
use brokerd_protocol::{Error, Event, Handle, error};

use super::{CellState, Owner};
use crate::client::Caller;
use crate::holds::Held;
use crate::queue::check_name;
use crate::reports::page;
use crate::table::{Key, RefId};
use crate::{Broker, Host, Result};

/// What a name counts against the budget.
pub(super) const NAME_COST: u64 = 512;

fn unknown(name: &str) -> Error {
    error!(NotFound, "there is no object {name:?}; `brokerctl object list` shows those there are")
}

impl<H: Host> Broker<H> {
    pub(crate) fn name(&mut self, handle: Handle, name: &str, replace: bool) -> Result<()> {
        check_name("object name", name)?;
        let id = self.find_ref(handle)?;
        match self.state.refs.named.get(&id) {
            Some(other) if other == name => return Ok(()),
            Some(other) => {
                return Err(error!(
                    Conflict,
                    "object {handle} is named {other:?} already; give {name:?} to an alias of it"
                ));
            }
            None if !self.state.refs.names.contains_key(name) => self.afford(NAME_COST)?,
            None if replace => self.unname(name)?,
            None => {
                return Err(error!(Conflict, "there is an object {name:?}; delete or replace it"));
            }
        }
        self.state.refs.names.insert(name.into(), id);
        self.state.refs.named.insert(id, name.into());
        self.state.memory.books += NAME_COST;
        self.retain(Held::Ref(id));
        Ok(())
    }

    pub(crate) fn unname(&mut self, name: &str) -> Result<()> {
        check_name("object name", name)?;
        let id = self.state.refs.names.remove(name).ok_or_else(|| unknown(name))?;
        self.state.refs.named.remove(&id);
        self.state.memory.refund(NAME_COST);
        self.let_go_of_ref(id);
        Ok(())
    }

    pub(crate) fn look_up(&mut self, caller: Caller, name: &str) -> Result<()> {
        check_name("object name", name)?;
        let id = *self.state.refs.names.get(name).ok_or_else(|| unknown(name))?;
        self.reply_ref(caller, id);
        Ok(())
    }

    pub(crate) fn reply_ref(&mut self, caller: Caller, id: RefId) {
        self.hold(caller.client, Held::Ref(id));
        self.reply(caller, &Event::Refs { handles: vec![Held::Ref(id).handle()] });
    }

    pub(crate) fn report_object(&mut self, caller: Caller, handle: Handle) -> Result<()> {
        let info = self.object_info(self.find_ref(handle)?);
        self.reply_report(caller, &info)
    }

    pub(crate) fn report_objects(&mut self, caller: Caller, from: u64, named: bool) -> Result<()> {
        let refs = &self.state.refs;
        let (mut ids, next) = if named {
            let mut ids = refs.named.range(RefId::from_bits(from)..).map(|(&id, _)| id);
            (ids.by_ref().take(MAX_PAGE_ROWS).collect(), ids.next().map(Key::bits))
        } else {
            page(&refs.cells, from)
        };
        // Clients keep promises in stock, which are not objects until someone else knows of them.
        ids.retain(|&id| {
            let cell = &refs.cells[id];
            cell.holds > 1 || cell.is_watched() || !matches!(cell.owner(), Some(Owner::Client(_)))
        });
        let rows = ids.into_iter().map(|id| self.object_info(id)).collect();
        self.reply_report(caller, &Page { rows, next })
    }

    fn object_info(&mut self, id: RefId) -> ObjectInfo {
        let (root, mut info) = (self.resolve(id), ObjectInfo::default());
        let refs = &self.state.refs;
        info.handle = Held::Ref(id).handle();
        info.name = refs.named.get(&id).cloned();
        (info.holds, info.clients) = (refs.cells[id].holds, refs.cells[id].clients);
        info.alias = (root != id).then(|| Held::Ref(root).handle());
        if let CellState::Settled { value, failed, is_code } = &refs.cells[root].state {
            info.state = if *failed { "failed" } else { "ready" }.into();
            (info.bytes, info.encoding, info.is_code) = (value.size(), value.encoding, *is_code);
            info.contains = value.refs().len() as u64;
            info.error = value.header(header::MESSAGE).map(Into::into);
        } else if let Some(Owner::Task(task)) = refs.cells[root].owner() {
            info.state = self.task_state(task).into();
        } else {
            info.state = "promised".into();
        }
        info
    }
}
