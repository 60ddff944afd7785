//! A message that has come, and that no caller has taken yet.

use std::mem;
use std::time::Duration;

use brokerd_protocol::shared::direct::{Stub, Taken};
use brokerd_protocol::{Block, Delivery, Encoding, Handle, Payload, Ticket};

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
    /// If it is from a direct ring.
    pub claim_stub: Option<Stub>,
    pub view_stub: Option<Stub>,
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
    pub(super) const BLANK: Self = Self {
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
        claim_stub: None,
        view_stub: None,
    };

    #[inline(always)]
    pub(super) fn taken(Taken { mut delivery, claim, view }: Taken<'_>) -> Self {
        let mut parcel = Self { claim_stub: claim, view_stub: view, ..Self::BLANK };
        parcel.fill(&mut delivery);
        parcel
    }

    pub(super) fn new(delivery: &mut Delivery<'_>) -> Self {
        let mut parcel = Self::BLANK;
        parcel.fill(delivery);
        parcel
    }

    /// Overwrites a blank one in place. Building one and then moving it would stall the processor,
    /// which cannot forward the narrow stores to the wide loads of the move.
    #[inline(always)]
    pub(super) fn fill(&mut self, delivery: &mut Delivery<'_>) {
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
