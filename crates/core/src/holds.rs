//! Who keeps what alive. An object, a queue or a reference lives while anything holds it.

use std::collections::hash_map::Entry;

use brokerd_protocol::{Error, Event, Handle, error};
use serde::{Deserialize, Serialize};

use super::client::Caller;
use super::table::{ClientId, Key, ObjectId, QueueId, RefId};
use super::{Broker, Host, Result, Time};

/// What a handle stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) enum Held {
    Object(ObjectId),
    Queue(QueueId),
    Ref(RefId),
}

/// The low bits of a handle. None is 0, so no handle is.
const KIND_BITS: u32 = 2;
const OBJECT: u64 = 1;
const QUEUE: u64 = 2;
const REF: u64 = 3;

impl Held {
    pub fn from_handle(handle: Handle) -> Option<Self> {
        let bits = handle.0 >> KIND_BITS;
        match handle.0 % (1 << KIND_BITS) {
            OBJECT => Some(Self::Object(ObjectId::from_bits(bits))),
            QUEUE => Some(Self::Queue(QueueId::from_bits(bits))),
            REF => Some(Self::Ref(RefId::from_bits(bits))),
            _ => None,
        }
    }

    pub fn handle(self) -> Handle {
        match self {
            Self::Object(id) => Handle(id.bits() << KIND_BITS | OBJECT),
            Self::Queue(id) => Handle(id.bits() << KIND_BITS | QUEUE),
            Self::Ref(id) => Handle(id.bits() << KIND_BITS | REF),
        }
    }
}

/// One client's holds on one thing.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Holding {
    pub count: u64,
    pub since: Time,
}

pub(super) fn not_held(handle: Handle) -> Error {
    error!(
        Stale,
        "this client does not hold handle {handle}: it was released, or is another client's"
    )
}

impl<H: Host> Broker<H> {
    /// Counts a hold by a message, a name or another queue.
    pub(super) fn retain(&mut self, held: Held) {
        match held {
            Held::Object(id) => self.state.objects[id].holds += 1,
            Held::Queue(id) => self.state.queues[id].holds += 1,
            Held::Ref(id) => self.state.refs.cells[id].holds += 1,
        }
    }

    /// Ends a hold that [`retain`](Self::retain) counted.
    pub(super) fn let_go(&mut self, held: Held) {
        match held {
            Held::Object(id) => {
                let object = &mut self.state.objects[id];
                object.holds -= 1;
                if object.holds == 0 {
                    self.free_object(id);
                }
            }
            Held::Queue(id) => {
                let queue = &mut self.state.queues[id];
                queue.holds -= 1;
                self.state.may_have_cycles |=
                    queue.is_anonymous() && queue.clients == 0 && queue.holds > 0;
                // Destroying it here could recurse through the queues that its messages contain.
                self.stir(id);
            }
            Held::Ref(id) => self.let_go_of_ref(id),
        }
    }

    /// Gives a client one more hold.
    #[inline(always)]
    pub(super) fn hold(&mut self, client: ClientId, held: Held) {
        let since = self.state.now;
        match self.state.clients[client].holds.entry(held) {
            Entry::Occupied(holding) => return holding.into_mut().count += 1,
            Entry::Vacant(vacant) => _ = vacant.insert(Holding { count: 1, since }),
        }
        match held {
            Held::Object(id) => self.add_client(id),
            Held::Queue(id) => self.state.queues[id].clients += 1,
            Held::Ref(id) => self.state.refs.cells[id].clients += 1,
        }
        self.retain(held);
    }

    /// What `handle` stands for, if the client holds it.
    pub(super) fn held_by(&mut self, client: ClientId, handle: Handle) -> Result<Held> {
        let held = Held::from_handle(handle).ok_or_else(|| not_held(handle))?;
        let holds = |broker: &Self| broker.state.clients[client].holds.contains_key(&held);
        if !holds(self) {
            self.settle_client(client);
            if !holds(self) {
                return Err(not_held(handle));
            }
        }
        Ok(held)
    }

    pub(super) fn release_by_handle(&mut self, client: ClientId, handle: Handle) -> Result<()> {
        if !Held::from_handle(handle).is_some_and(|held| self.release(client, held)) {
            let held = self.held_by(client, handle)?;
            self.release(client, held);
        }
        Ok(())
    }

    /// Ends one of a client's holds. False if it is not known to have one.
    #[inline(always)]
    pub(super) fn release(&mut self, client: ClientId, held: Held) -> bool {
        let Entry::Occupied(mut holding) = self.state.clients[client].holds.entry(held) else {
            return false;
        };
        holding.get_mut().count -= 1;
        if holding.get().count == 0 {
            holding.remove();
            self.end_holding(client, held);
        } else if let Held::Object(id) = held {
            self.state.objects[id].forget_writer(client);
        }
        true
    }

    pub(super) fn release_all(&mut self, client: ClientId, chosen: impl Fn(Held) -> bool) {
        let holds = self.state.clients[client].holds.keys().copied();
        for held in holds.filter(|&held| chosen(held)).collect::<Vec<_>>() {
            self.state.clients[client].holds.remove(&held);
            self.end_holding(client, held);
        }
    }

    #[inline(always)]
    fn end_holding(&mut self, client: ClientId, held: Held) {
        match held {
            Held::Object(id) => self.remove_client(id, client),
            Held::Queue(id) => self.state.queues[id].clients -= 1,
            Held::Ref(id) => self.leave_ref(client, id),
        }
        self.let_go(held);
    }

    /// What `handle` stands for, if anyone may hold it.
    pub(super) fn find_public(&self, handle: Handle) -> Result<Held> {
        let is_public = |held: &Held| match *held {
            Held::Object(id) => self.state.objects.get(id).is_some_and(|object| object.public),
            Held::Queue(id) => self.state.queues.get(id).is_some(),
            Held::Ref(id) => self.state.refs.is_live(id),
        };
        Held::from_handle(handle).filter(is_public).ok_or_else(|| {
            error!(
                Stale,
                "handle {handle} is stale or not sealed; keep a hold until its receiver has one"
            )
        })
    }

    pub(super) fn hold_by_handle(&mut self, caller: Caller, handle: Handle) -> Result<()> {
        match self.find_public(handle)? {
            Held::Queue(id) => self.reply_opened(caller, id),
            Held::Ref(id) => self.reply_ref(caller, id),
            held @ Held::Object(id) => {
                self.hold(caller.client, held);
                self.reply(caller, &Event::Blocks { blocks: vec![self.block(id)] });
            }
        }
        Ok(())
    }
}
