//! Objects: blocks of the arena with handles.

use brokerd_protocol::limits::MAX_CHUNK_BYTES;
use brokerd_protocol::{Block, Event, Handle, error};
use serde::{Deserialize, Serialize};

use super::stocks::is_huge;
use crate::allocator::Place;
use crate::client::Caller;
use crate::holds::{Held, not_held};
use crate::table::{ClientId, ObjectId};
use crate::{Broker, Extent, Host, Result};

/// What an object's bookkeeping counts against the budget.
pub const OBJECT_COST: u64 = 128;

#[derive(Serialize, Deserialize)]
pub struct Object {
    pub place: Place,
    pub len: u64,
    /// The clients and messages that hold it.
    pub holds: u64,
    /// The clients among them.
    pub clients: u32,
    /// Who borrowed it, for as long as they keep that hold.
    pub writer: Option<ClientId>,
    /// It has been put or sealed, so it may no longer be written.
    pub sent: bool,
    /// It has been sealed, so anyone may hold it by its handle.
    pub public: bool,
}

impl Object {
    pub fn forget_writer(&mut self, client: ClientId) {
        self.writer.take_if(|writer| *writer == client);
    }

    /// Whether anyone but the one message that carries it may look at it.
    pub fn is_shared(&self) -> bool {
        self.public || self.holds > 1
    }
}

impl<H: Host> Broker<H> {
    /// Allocates an object that nobody holds yet, and that has no live bytes until it is resized.
    pub(crate) fn allocate(&mut self, capacity: u64) -> Option<ObjectId> {
        let place = self.state.memory.allocator.allocate(capacity)?;
        self.state.memory.books += OBJECT_COST;
        Some(self.state.objects.insert(Object {
            place,
            len: 0,
            holds: 0,
            clients: 0,
            writer: None,
            sent: false,
            public: false,
        }))
    }

    pub(crate) fn free_object(&mut self, id: ObjectId) {
        if let Some(object) = self.state.objects.remove(id) {
            let memory = &mut self.state.memory;
            memory.allocator.free(object.place);
            memory.live -= object.len;
            if object.sent && is_huge(object.len) {
                memory.freed_huge = Some(object.len);
            }
            memory.refund(OBJECT_COST);
            memory.accounts.refund_object(id);
        }
    }

    pub(crate) fn resize(&mut self, id: ObjectId, len: u64) {
        let (object, memory) = (&mut self.state.objects[id], &mut self.state.memory);
        memory.live = memory.live - object.len + len;
        if object.clients > 0 {
            memory.with_clients = memory.with_clients - object.len + len;
        }
        object.len = len;
        memory.accounts.resize_object(id, len);
        // A block that is only a little too large is worth more whole, for the next of its size.
        // One that a forked child has pinned is still mapped there at its full length.
        if len < object.place.extent.len / 2 && object.holds <= 1 {
            memory.allocator.shrink(&mut object.place, len);
            memory.note_change();
        }
    }

    /// One more client holds the object.
    pub(crate) fn add_client(&mut self, id: ObjectId) {
        let object = &mut self.state.objects[id];
        if object.clients == 0 {
            self.state.memory.with_clients += object.len;
        }
        object.clients += 1;
    }

    pub(crate) fn remove_client(&mut self, id: ObjectId, client: ClientId) {
        let object = &mut self.state.objects[id];
        object.forget_writer(client);
        object.clients -= 1;
        if object.clients == 0 {
            self.state.memory.with_clients -= object.len;
        }
    }

    /// Whether clients would hold more than half of the budget, if one came to hold this object.
    pub(crate) fn would_be_tight(&self, id: ObjectId) -> bool {
        let (object, memory) = (&self.state.objects[id], &self.state.memory);
        let more = if object.clients == 0 { object.len } else { 0 };
        memory.with_clients + more > memory.budget / 2
    }

    /// Makes a new object a client's loan of `len` bytes.
    pub(super) fn lend(&mut self, client: ClientId, id: ObjectId, len: u64) {
        self.resize(id, len);
        self.state.memory.accounts.charge_object(self.payer(client), id, len);
        self.state.objects[id].writer = Some(client);
        self.hold(client, Held::Object(id));
    }

    pub(crate) fn block(&self, id: ObjectId) -> Block {
        let object = &self.state.objects[id];
        Block {
            handle: Held::Object(id).handle(),
            len: object.len,
            offset: object.place.extent.start,
        }
    }

    #[inline]
    pub(crate) fn object_held_by(&mut self, client: ClientId, handle: Handle) -> Result<ObjectId> {
        // A writer is a holder, and is quicker to find.
        if let Some(Held::Object(id)) = Held::from_handle(handle)
            && self.state.objects.get(id).is_some_and(|object| object.writer == Some(client))
        {
            return Ok(id);
        }
        match self.held_by(client, handle)? {
            Held::Object(id) => Ok(id),
            _ => Err(not_held(handle)),
        }
    }

    fn loan_of(&mut self, client: ClientId, handle: Handle) -> Result<ObjectId> {
        let id = self.object_held_by(client, handle)?;
        let object = &self.state.objects[id];
        if object.writer != Some(client) || object.sent {
            return Err(error!(
                Invalid,
                "object {handle} is not on loan to this client; borrow a new one"
            ));
        }
        Ok(id)
    }

    /// The part of an object that a request names.
    pub(crate) fn extent_of(&self, id: ObjectId, offset: u64, len: u64) -> Result<Extent> {
        let block = self.block(id);
        if offset.checked_add(len).is_none_or(|end| end > block.len) {
            let Block { handle, len: whole, .. } = block;
            return Err(error!(
                Invalid,
                "{len} bytes from {offset} do not fit in the {whole} of object {handle}"
            ));
        }
        Ok(Extent { start: block.offset + offset, len })
    }

    pub(crate) fn seal(&mut self, client: ClientId, handle: Handle, len: u64) -> Result<()> {
        let id = self.loan_of(client, handle)?;
        self.extent_of(id, 0, len)?;
        self.resize(id, len);
        let object = &mut self.state.objects[id];
        (object.writer, object.sent, object.public) = (None, true, true);
        Ok(())
    }

    pub(crate) fn write(
        &mut self,
        client: ClientId,
        handle: Handle,
        offset: u64,
        bytes: &[u8],
    ) -> Result<()> {
        let id = self.loan_of(client, handle)?;
        let extent = self.extent_of(id, offset, check_chunk(bytes.len() as u64)?)?;
        self.host.write_arena(extent.start, bytes);
        Ok(())
    }

    pub(crate) fn read(
        &mut self,
        caller: Caller,
        handle: Handle,
        offset: u64,
        len: u64,
    ) -> Result<()> {
        // Such a client outlives a crash, and the replay would read what the block holds by then.
        if self.state.clients[caller.client].peer.rings {
            return Err(error!(Invalid, "`read` is not for rings; use your mapping of the arena"));
        }
        let id = self.object_held_by(caller.client, handle)?;
        let bytes = self.host.read_arena(self.extent_of(id, offset, check_chunk(len)?)?);
        self.reply(caller, &Event::Data { bytes: &bytes });
        Ok(())
    }
}

fn check_chunk(len: u64) -> Result<u64> {
    if len > MAX_CHUNK_BYTES as u64 {
        return Err(error!(
            Limit,
            "{len} bytes are over the limit of {MAX_CHUNK_BYTES} for one frame; use several"
        ));
    }
    Ok(len)
}
