//! A message that has come, and that no caller has taken yet.

use std::mem;
use std::time::Duration;

use brokerd_protocol::shared::direct::Stubs;
use brokerd_protocol::{Block, Delivery, Encoding, Handle, Payload, Ticket};

/// A [`Delivery`] that has outlived its frame.
pub(crate) struct Parcel {
    pub contents: Contents,
    pub ticket: Option<Ticket>,
    pub claim: u64,
    pub message_id: u64,
    pub since: u64,
    pub encoding: Encoding,
    pub report: bool,
    pub shared: bool,
    pub tight: bool,
    pub durable: bool,
    pub failures: u32,
    pub extras: Option<Box<Extras<Handle>>>,
    /// If it is from a direct ring.
    pub stubs: Stubs,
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
    /// In a peek: who has claimed it, and since when.
    pub claim: Option<(u64, u64)>,
}

#[inline(always)]
pub(crate) fn has_extras(delivery: &Delivery<'_>) -> bool {
    let Delivery { headers, refs, priority, ttl, claimant, .. } = delivery;
    !headers.encoded().is_empty()
        || !refs.is_empty()
        || *priority != 0
        || ttl.is_some()
        || *claimant != 0
}

impl Parcel {
    pub(super) const BLANK: Self = Self {
        contents: Contents::Block(Block { handle: Handle(0), len: 0, offset: 0 }),
        ticket: None,
        claim: 0,
        message_id: 0,
        since: 0,
        encoding: Encoding::RAW,
        report: false,
        shared: false,
        tight: false,
        durable: false,
        failures: 0,
        extras: None,
        stubs: Stubs { claim: None, view: None },
    };

    /// Moves it out, and leaves a blank one.
    pub fn take(&mut self) -> Self {
        mem::replace(self, Self::BLANK)
    }

    pub(super) fn new(delivery: &mut Delivery<'_>) -> Self {
        let mut parcel = Self::BLANK;
        parcel.fill(delivery);
        parcel
    }

    /// Lends one to `adopt`. Moving a new one would stall the processor, which cannot forward the
    /// narrow stores to the wide loads of the move.
    #[inline(always)]
    pub fn lend<T>(
        delivery: &mut Delivery<'_>,
        stubs: Stubs,
        adopt: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let mut parcel = Self { stubs, ..Self::BLANK };
        parcel.fill(delivery);
        adopt(&mut parcel)
    }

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
            since: self.since,
            durable: self.durable,
            encoding: self.encoding,
            report: self.report,
            shared: self.shared,
            tight: self.tight,
            failures: self.failures,
            ..
        } = *delivery;
        if has_extras(delivery) {
            let (headers, priority, ttl) =
                (delivery.headers.encoded(), delivery.priority, delivery.ttl);
            let refs = mem::take(&mut delivery.refs);
            let claim = (delivery.claimant != 0).then_some((delivery.claimant, delivery.claimed));
            self.extras =
                Some(Box::new(Extras { headers: headers.into(), refs, priority, ttl, claim }));
        }
    }
}
