//! The claims of an exporter: those that JetStream has yet to confirm, then those yet to be sent.

use std::collections::VecDeque;

use anyhow::Result;
use brokerd_client::Lease;

use crate::objects::Upload;
use crate::streams::Load;

pub struct Flight {
    pub lease: Lease,
    pub payload_bytes: u64,
    /// What it takes of the stream, once it has been sent.
    stored_bytes: Option<u64>,
    /// The upload of its payload, if that goes into an object.
    upload: Option<Upload>,
}

/// Claims by their numbers, which count up.
#[derive(Default)]
pub struct Window {
    first: u64,
    flights: VecDeque<Option<Flight>>,
    pub claimed: Load,
    pub unconfirmed: Load,
}

impl Window {
    pub fn add(&mut self, lease: Lease, payload_bytes: u64) -> u64 {
        self.claimed.messages += 1;
        self.claimed.bytes += payload_bytes;
        let flight = Flight { lease, payload_bytes, stored_bytes: None, upload: None };
        self.flights.push_back(Some(flight));
        self.first + self.flights.len() as u64 - 1
    }

    fn slot(&mut self, number: u64) -> Option<&mut Option<Flight>> {
        self.flights.get_mut(number.checked_sub(self.first)? as usize)
    }

    pub fn note_sent(&mut self, number: u64, stored_bytes: u64, upload: Option<Upload>) {
        if let Some(Some(flight)) = self.slot(number) {
            (flight.stored_bytes, flight.upload) = (Some(stored_bytes), upload);
            self.unconfirmed.messages += 1;
            self.unconfirmed.bytes += stored_bytes;
        }
    }

    /// Fails if the message came so late that its object may have been collected.
    pub fn finish_upload(&mut self, number: u64) -> Result<()> {
        let upload = self.slot(number).and_then(|slot| slot.as_mut()?.upload.as_mut());
        upload.map_or(Ok(()), Upload::advance)
    }

    pub fn note_answered(&mut self, number: u64) {
        if let Some(bytes) = self.slot(number).and_then(|slot| slot.as_mut()?.stored_bytes.take()) {
            self.unconfirmed.messages -= 1;
            self.unconfirmed.bytes -= bytes;
        }
    }

    pub fn remove(&mut self, number: u64) -> Option<Flight> {
        self.note_answered(number);
        let flight = self.slot(number)?.take()?;
        self.claimed.messages -= 1;
        self.claimed.bytes -= flight.payload_bytes;
        while let Some(None) = self.flights.front() {
            self.flights.pop_front();
            self.first += 1;
        }
        Some(flight)
    }

    pub fn oldest_unconfirmed(&self) -> Option<u64> {
        (self.unconfirmed.messages > 0).then_some(self.first)
    }

    pub fn into_leases(self) -> impl Iterator<Item = Lease> {
        self.flights.into_iter().flatten().map(|flight| flight.lease)
    }
}
