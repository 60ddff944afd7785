//! What the daemon has sent and no caller has collected yet.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::time::Duration;

use brokerd_protocol::{
    Block, Delivery, DirectAccess, Encoding, Error, Event, Handle, Payload, Request, Ticket,
};

use super::calls::{Calling, Serving};
use super::handshake::refusal;
use crate::Receipt;

/// The frame that ends an answer.
#[derive(Debug)]
pub(crate) enum Reply {
    Done(u64),
    Failed {
        error: Error,
        cursor: Option<u32>,
    },
    Opened(Opened),
    Blocks(Vec<Block>),
    Refs(Vec<Handle>),
    Ready(Vec<u32>),
    Report(Vec<u8>),
    Offered {
        lane: u64,
        ahead: bool,
    },
    /// Nothing has been done, and it is to be tried at the direct ring.
    DirectRing,
}

#[derive(Debug)]
pub(crate) struct Opened {
    pub handle: Handle,
    pub name: Option<String>,
    pub cursor: u32,
    pub subscription: bool,
    pub ignores_priority: bool,
}

/// A [`Delivery`] that has outlived its frame.
pub(crate) struct Parcel {
    pub contents: Contents,
    pub ticket: Option<Ticket>,
    pub claim: u64,
    pub message_id: u64,
    pub encoding: Encoding,
    pub report: bool,
    pub shared: bool,
    pub tight: bool,
    pub durable: bool,
    pub failures: u32,
    pub extras: Option<Box<Extras<Handle>>>,
}

pub(crate) enum Contents {
    Bytes(Box<[u8]>),
    Block(Block),
}

/// What most messages do without.
pub(crate) struct Extras<Ref> {
    pub headers: Box<[u8]>,
    pub refs: Vec<Ref>,
    pub priority: i64,
    pub ttl: Option<Duration>,
}

impl Parcel {
    const BLANK: Self = Self {
        contents: Contents::Block(Block { handle: Handle(0), len: 0, offset: 0 }),
        ticket: None,
        claim: 0,
        message_id: 0,
        encoding: Encoding::RAW,
        report: false,
        shared: false,
        tight: false,
        durable: false,
        failures: 0,
        extras: None,
    };

    #[inline(always)]
    pub(super) fn plain(bytes: Box<[u8]>, encoding: Encoding) -> Self {
        Self { contents: Contents::Bytes(bytes), encoding, ..Self::BLANK }
    }

    pub(super) fn new(delivery: &mut Delivery<'_>) -> Self {
        let mut parcel = Self::BLANK;
        parcel.fill(delivery);
        parcel
    }

    /// Overwrites a blank one where it lies. Moving one that was just written stalls the processor.
    #[inline(always)]
    fn fill(&mut self, delivery: &mut Delivery<'_>) {
        match delivery.payload {
            Payload::Bytes(bytes) => self.contents = Contents::Bytes(bytes.into()),
            Payload::Block(block) => self.contents = Contents::Block(block),
        }
        Delivery {
            ticket: self.ticket,
            claim: self.claim,
            message_id: self.message_id,
            durable: self.durable,
            encoding: self.encoding,
            report: self.report,
            shared: self.shared,
            tight: self.tight,
            failures: self.failures,
            ..
        } = *delivery;
        let (headers, priority, ttl) =
            (delivery.headers.encoded(), delivery.priority, delivery.ttl);
        if !headers.is_empty() || !delivery.refs.is_empty() || priority != 0 || ttl.is_some() {
            let refs = mem::take(&mut delivery.refs);
            self.extras = Some(Box::new(Extras { headers: headers.into(), refs, priority, ttl }));
        }
    }
}

/// Which gets a lane of messages sent ahead is good for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Mode {
    pub claim: bool,
    pub cursor: Option<u32>,
}

#[derive(Clone, Copy)]
pub(super) struct Credit {
    pub end: Ticket,
    pub size: u64,
}

/// Makes the request that ends a producer, a handler or a worker, given its number.
type Undo = fn(u64) -> Request<'static>;

/// What must follow a request whose caller is no longer there to take charge of what it has made.
#[inline]
pub(super) fn undo_for(request: &Request<'_>) -> Option<Undo> {
    const INTERRUPTED: Option<&str> = Some("it was interrupted as it registered");
    match request {
        Request::Register { .. } => {
            Some(|producer| Request::Finish { producer, failure: INTERRUPTED })
        }
        Request::Serve { .. } => Some(|handler| Request::Unserve { handler }),
        Request::Enlist { .. } => Some(|worker| Request::Retire { worker: Handle(worker) }),
        _ => None,
    }
}

#[derive(Default)]
pub(super) struct Mailbox {
    /// Requests that someone waits on, and their replies once they have come.
    pub replies: BTreeMap<u64, Option<Reply>>,
    pub undos: BTreeMap<u64, Undo>,
    /// Messages, by the request that they answer.
    pub lanes: BTreeMap<u64, VecDeque<Parcel>>,
    /// The lane on which each queue sends messages ahead. It has closed if it is not in `lanes`.
    pub ahead: BTreeMap<Handle, (u64, Mode)>,
    pub credits: BTreeMap<Handle, Credit>,
    pub passes: BTreeMap<Handle, DirectAccess>,
    /// By place: the last direct ring that we have left. The daemon counts on our never writing
    /// there again.
    pub left_direct_rings: BTreeMap<u32, u64>,
    /// Blocks loaned ahead, by size.
    pub spares: BTreeMap<u64, VecDeque<(Block, Ticket)>>,
    pub receipts: Vec<Receipt>,
    pub calling: Calling,
    pub serving: Serving,
    /// Requests that give back what came for callers who had stopped waiting.
    pub returns: Vec<Request<'static>>,
    /// Why the daemon is about to hang up.
    pub farewell: Option<Error>,
}

impl Mailbox {
    #[inline]
    pub fn receive_message(&mut self, id: u64, delivery: &mut Delivery<'_>) {
        match self.lanes.get_mut(&id) {
            Some(lane) => {
                let last = lane.len();
                lane.push_back(Parcel::BLANK);
                lane[last].fill(delivery);
            }
            None => self.return_parcel(Parcel::new(delivery)),
        }
    }

    #[inline]
    pub fn receive_spare(&mut self, block: Block, ticket: Ticket) {
        self.spares.entry(block.len).or_default().push_back((block, ticket));
    }

    pub fn receive(&mut self, id: u64, event: Event<'_>) {
        let reply = match event {
            Event::Message(mut delivery) => return self.receive_message(id, &mut delivery),
            Event::Closed {} => return drop(self.lanes.remove(&id)),
            Event::Credit { queue, end, size } => {
                self.credits.insert(queue, Credit { end, size });
                return;
            }
            Event::Spare { block, ticket } => return self.receive_spare(block, ticket),
            Event::Receipt { receipt, fate } => {
                return self.receipts.push(Receipt { number: receipt, fate });
            }
            Event::Called(_)
            | Event::Room { .. }
            | Event::Cancelled { .. }
            | Event::Expired { .. } => return self.receive_for_handler(id, event),
            Event::Response(delivery) => return self.calling.receive(id, delivery),
            Event::Raised { message, detail } => return self.calling.raise(id, message, detail),
            Event::Failed { .. } if id == 0 => return self.farewell = Some(refusal(&event)),
            Event::Failed { cursor, count, .. } => {
                Reply::Failed { error: refusal(&event).with_count(count as usize), cursor }
            }
            Event::Done { value } => Reply::Done(value),
            Event::Opened { handle, name, cursor, subscription, ignores_priority } => {
                let name = name.map(Into::into);
                Reply::Opened(Opened { handle, name, cursor, subscription, ignores_priority })
            }
            Event::Blocks { blocks } => Reply::Blocks(blocks),
            Event::Refs { handles } => Reply::Refs(handles),
            Event::Ready { positions } => Reply::Ready(positions),
            Event::Report { map } => Reply::Report(map.0.to_vec()),
            Event::Offered { lane, ahead } => Reply::Offered { lane, ahead },
            Event::Direct(pass) => {
                if self.left_direct_rings.get(&pass.place).is_none_or(|&left| left < pass.number) {
                    self.passes.insert(pass.queue, pass);
                }
                Reply::DirectRing
            }
            Event::Welcome { .. } | Event::Data { .. } => {
                Reply::Failed { error: refusal(&event), cursor: None }
            }
        };
        match self.replies.get_mut(&id) {
            Some(slot) => *slot = Some(reply),
            None if self.calling.has(id) => self.calling.end(id, reply),
            None => self.return_reply(id, reply),
        }
    }

    /// Stops waiting on request `id`, and gives back whatever it has brought.
    pub fn abandon(&mut self, id: u64) {
        let lane = self.lanes.remove(&id);
        let mut in_daemon = lane.as_ref().is_some_and(|lane| !lane.is_empty());
        match self.replies.remove(&id) {
            Some(None | Some(Reply::Offered { .. })) => in_daemon = true,
            Some(Some(reply)) => self.return_reply(id, reply),
            None => {}
        }
        if in_daemon {
            self.returns.push(Request::Cancel { request: id });
        }
        lane.into_iter().flatten().for_each(|parcel| self.return_parcel(parcel));
    }

    /// Gives back the messages that `queue` has sent ahead.
    pub fn close_lane_ahead(&mut self, queue: Handle) {
        if let Some((lane, _)) = self.ahead.remove(&queue)
            && self.lanes.remove(&lane).is_some()
        {
            self.returns.push(Request::Cancel { request: lane });
        }
    }

    fn return_reply(&mut self, id: u64, reply: Reply) {
        if let Some(undo) = self.undos.remove(&id)
            && let Reply::Done(number) | Reply::Opened(Opened { handle: Handle(number), .. }) =
                reply
        {
            self.returns.push(undo(number));
        }
        match reply {
            Reply::Opened(opened) => self.release([opened.handle]),
            Reply::Refs(handles) => self.release(handles),
            Reply::Blocks(blocks) => self.release(blocks.iter().map(|block| block.handle)),
            _ => {}
        }
    }

    fn return_parcel(&mut self, parcel: Parcel) {
        if parcel.ticket.is_some() {
            // It was only an offer.
            return;
        }
        if let Contents::Block(block) = parcel.contents {
            self.release([block.handle]);
        }
        self.release(parcel.extras.into_iter().flat_map(|extras| extras.refs));
        if parcel.claim != 0 {
            self.returns.push(Request::ReleaseClaim { claim: parcel.claim });
        }
    }

    fn release(&mut self, handles: impl IntoIterator<Item = Handle>) {
        self.returns.extend(handles.into_iter().map(|handle| Request::Release { handle }));
    }
}
