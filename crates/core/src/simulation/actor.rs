//! A simulated client: all that it believes, from what it has been told and has taken.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use brokerd_protocol::shared::direct::{Seat, Stub};
use brokerd_protocol::tasks::header;
use brokerd_protocol::{Block, Delivery, Event, Handle, Payload, Ticket};

use super::host::{FakeHost, Output, number_in, payload, tag_of};
use crate::Peer;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Life {
    Running,
    /// As by `SIGSTOP`.
    Stopped,
    /// It has published the put with this id, and is about to take its ticket.
    Putting(u64, Ticket),
    /// It has taken a cell of a direct ring, and is about to fill it.
    Writing,
    /// It has scribbled on its words, and will do nothing more but die.
    Rogue,
    /// It has hung up, but still maps the arena.
    Lingering,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Queue,
    Topic,
    Loan,
    /// A loan that it has put, and still looks at.
    Kept,
    Sealed,
    /// The payload of a message.
    Received,
    /// A block of a direct ring, on loan or as a payload. It has a stub.
    Borrowed,
    Viewed,
    /// A handle that came in a message.
    Contained,
    /// A reference that it has yet to keep.
    Promise,
    Ref,
    /// A worker's inbox.
    Worker,
    Cancellations,
}

/// A task that a worker has begun.
pub struct Duty {
    pub worker: Handle,
    pub task: Handle,
    pub returns: u64,
}

/// One hold.
#[derive(Clone)]
pub struct Hold {
    pub kind: Kind,
    pub block: Block,
    /// What the block must go on reading as, if the client maps it.
    pub view: Option<Rc<[u8]>>,
    pub stub: Option<Stub>,
}

/// A message, or the offer of one.
pub struct Parcel {
    pub tag: u64,
    pub ticket: Option<Ticket>,
    pub claim: u64,
    pub report: bool,
    /// Its block, if the client has been told that nobody else looks at it.
    pub exclusive: Option<Handle>,
    pub holds: Vec<Hold>,
    duty: Option<Duty>,
}

#[derive(Default)]
pub struct Lane {
    pub offers: VecDeque<Parcel>,
}

/// What the client makes of an answer.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Nothing,
    Hold(Kind),
    Messages(Handle),
    Producer(Handle),
}

pub struct Actor {
    pub peer: Peer,
    pub number: u64,
    pub life: Life,
    pub last_id: u64,
    pub unanswered: BTreeMap<u64, Purpose>,
    pub holds: Vec<Hold>,
    pub cursors: BTreeMap<Handle, u32>,
    pub claims: Vec<u64>,
    pub producers: Vec<(u64, Handle)>,
    /// They stay when they are closed, as if the news were still in the ring.
    pub lanes: BTreeMap<u64, Lane>,
    pub open_lanes: BTreeSet<u64>,
    /// By queue: the end of the tickets, and the largest payload.
    pub credits: BTreeMap<Handle, (Ticket, u64)>,
    pub spares: BTreeMap<u64, VecDeque<(Block, Ticket)>>,
    pub seats: BTreeMap<Handle, Seat>,
    pub writing: Option<(Seat, Stub)>,
    /// For the claims that it can acknowledge at a direct ring.
    pub claim_stubs: BTreeMap<u64, Stub>,
    /// The workers whose gets had these ids.
    pub inboxes: BTreeMap<u64, Handle>,
    pub duties: Vec<Duty>,
}

impl Hold {
    fn of(kind: Kind, handle: Handle) -> Self {
        Self { kind, block: Block { handle, ..Block::default() }, view: None, stub: None }
    }
}

impl Actor {
    pub fn new(peer: Peer, number: u64) -> Self {
        Self {
            peer,
            number,
            life: Life::Running,
            last_id: 0,
            unanswered: BTreeMap::new(),
            holds: Vec::new(),
            cursors: BTreeMap::new(),
            claims: Vec::new(),
            producers: Vec::new(),
            lanes: BTreeMap::new(),
            open_lanes: BTreeSet::new(),
            credits: BTreeMap::new(),
            spares: BTreeMap::new(),
            seats: BTreeMap::new(),
            claim_stubs: BTreeMap::new(),
            writing: None,
            inboxes: BTreeMap::new(),
            duties: Vec::new(),
        }
    }

    /// The positions of its holds of these kinds.
    pub fn holding(&self, kinds: &[Kind]) -> Vec<usize> {
        (0..self.holds.len()).filter(|&index| kinds.contains(&self.holds[index].kind)).collect()
    }

    pub fn receive(&mut self, output: &Output, host: &mut FakeHost) {
        let id = output.to.id;
        match output.event() {
            _ if matches!(self.life, Life::Rogue | Life::Lingering) => {}
            Event::Message(delivery) => {
                let parcel = self.pack(id, &delivery, &output.payload);
                match parcel.ticket {
                    Some(_) => self.lanes.entry(id).or_default().offers.push_back(parcel),
                    None => self.adopt(parcel),
                }
            }
            Event::Closed {} => drop(self.open_lanes.remove(&id)),
            Event::Warning { .. } => {}
            Event::Credit { queue, end, size } => drop(self.credits.insert(queue, (end, size))),
            Event::Spare { block, ticket } => {
                self.spares.entry(block.len).or_default().push_back((block, ticket));
            }
            Event::Direct(access) => {
                assert!(
                    id == 0 || self.unanswered.remove(&id).is_some(),
                    "nobody awaits {access:?}"
                );
                match self.seats.get_mut(&access.queue) {
                    Some(seat) if seat.access.key() == access.key() => seat.access = access,
                    _ => drop(self.seats.insert(access.queue, Seat::new(access))),
                }
            }
            answer => {
                let purpose = self.unanswered.remove(&id);
                let purpose = purpose.unwrap_or_else(|| panic!("nobody awaits {answer:?}"));
                self.conclude(id, purpose, answer, host);
            }
        }
    }

    fn conclude(&mut self, id: u64, purpose: Purpose, answer: Event<'_>, host: &mut FakeHost) {
        match (purpose, answer) {
            (Purpose::Hold(kind), Event::Opened { handle, cursor, .. }) => {
                self.cursors.entry(handle).or_insert(cursor);
                let kind =
                    if kind == Kind::Sealed || kind == Kind::Loan { Kind::Queue } else { kind };
                self.holds.push(Hold::of(kind, handle));
            }
            (Purpose::Hold(kind), Event::Blocks { blocks }) => {
                blocks.into_iter().for_each(|block| self.map(kind, block, host));
            }
            (Purpose::Hold(kind), Event::Refs { handles }) => {
                let kind = if kind == Kind::Promise { kind } else { Kind::Ref };
                self.holds.extend(handles.into_iter().map(|handle| Hold::of(kind, handle)));
            }
            (Purpose::Messages(queue), Event::Failed { cursor: Some(cursor), .. }) => {
                self.cursors.insert(queue, cursor);
            }
            (_, Event::Offered {}) => drop(self.open_lanes.insert(id)),
            (Purpose::Producer(queue), Event::Done { value }) => {
                self.producers.push((value, queue));
            }
            _ => {}
        }
    }

    /// Comes to hold a block. It fills a loan at once, which spoils any view that overlaps it.
    pub fn map(&mut self, kind: Kind, block: Block, host: &mut FakeHost) {
        if kind == Kind::Loan && self.peer.mapped {
            host.fill(block.offset, &payload(block.handle.0, block.len));
        }
        let view = self.peer.mapped.then(|| host.bytes(block).into());
        self.holds.push(Hold { kind, block, view, stub: None });
    }

    pub fn pack(&self, id: u64, delivery: &Delivery<'_>, payload: &Rc<[u8]>) -> Parcel {
        let mut holds: Vec<Hold> =
            delivery.refs.iter().map(|&handle| Hold::of(Kind::Contained, handle)).collect();
        let mut exclusive = None;
        if let Payload::Block(block) = delivery.payload {
            holds.push(Hold {
                kind: Kind::Received,
                block,
                view: Some(payload.clone()),
                stub: None,
            });
            exclusive = (!delivery.shared).then_some(block.handle);
        }
        let Delivery { ticket, claim, report, .. } = *delivery;
        let duty = number_in(delivery.headers, header::TASK).map(|task| Duty {
            worker: self.inboxes[&id],
            task: Handle(task),
            returns: number_in(delivery.headers, header::RETURNS).unwrap_or(1),
        });
        let tag = tag_of(delivery.headers, payload);
        Parcel { tag, ticket, claim, report, exclusive, holds, duty }
    }

    /// Makes a message its own.
    pub fn adopt(&mut self, parcel: Parcel) {
        self.holds.extend(parcel.holds);
        self.duties.extend(parcel.duty);
        self.claims.extend(Some(parcel.claim).filter(|&claim| claim != 0));
    }
}
