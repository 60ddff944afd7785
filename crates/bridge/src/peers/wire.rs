//! A stream of bytes in each direction, in NATS messages.
//!
//! Core NATS keeps one publisher's order, but delivers at most once, and cuts off a subscriber that
//! falls behind. So each packet says where in the stream it belongs, which shows a gap, and how much
//! its sender has received, which bounds what is on its way:
//!
//! ```text
//! version: u8, opens: u8, offset: u64, received: u64, bytes
//! ```
//!
//! A heartbeat is a packet without bytes. An empty message closes the session.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_nats::{Message, StatusCode, Subject};
use bytes::{Buf, BufMut, Bytes};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::UnboundedReceiver;

use super::frames::{Incoming, Outgoing};
use crate::nats::Link;
use crate::ticks;

const VERSION: u8 = 1;
const HEADER_BYTES: usize = 18;
const MAX_PACKET_BYTES: usize = 256 << 10;

/// The most that is sent and not yet confirmed. A server keeps 64 MiB for each client by default.
const WINDOW_BYTES: u64 = 4 << 20;

/// A peer is lost after so many heartbeats without a packet. They are counted and not timed, so
/// that a pause of this process is not blamed on the peer.
const SILENT_BEATS: u32 = 5;

pub fn heartbeat(link: &Link) -> Duration {
    link.timeout / SILENT_BEATS
}

pub fn is_opening(packet: &Message) -> bool {
    packet.payload.starts_with(&[VERSION, 1])
}

pub struct Wire<'a> {
    link: &'a Link,
    here: Subject,
    there: Subject,
    sent: u64,
    /// How much of that the peer has.
    confirmed: u64,
    received: u64,
    /// How much of that the peer has been told of.
    reported: u64,
}

impl<'a> Wire<'a> {
    pub fn new(link: &'a Link, here: Subject, there: Subject) -> Self {
        Self { link, here, there, sent: 0, confirmed: 0, received: 0, reported: 0 }
    }

    /// Returns when the peer has closed the session, and fails if the peer or a packet is lost.
    pub async fn carry<In: DeserializeOwned>(
        &mut self,
        opens: bool,
        mut packets: UnboundedReceiver<Message>,
        mut outgoing: Outgoing,
        mut incoming: Incoming<In>,
    ) -> Result<()> {
        let (mut beats, mut silent) = (ticks::every(heartbeat(self.link)), 0);
        // The first packet stands for the first beat.
        beats.reset();
        self.send(self.header(opens)).await?;
        loop {
            tokio::select! {
                _ = beats.tick() => {
                    let timeout = self.link.timeout;
                    ensure!(silent < SILENT_BEATS, "it has been silent for {timeout:?}");
                    silent += 1;
                    self.send(self.header(false)).await?;
                }
                packet = packets.recv() => {
                    silent = 0;
                    let Some(bytes) = self.unpack(packet.context("the route has ended")?)? else {
                        return Ok(());
                    };
                    incoming.feed(&bytes)?;
                    if self.received - self.reported >= WINDOW_BYTES / 4 {
                        self.send(self.header(false)).await?;
                    }
                }
                () = outgoing.ready(), if self.sent - self.confirmed < WINDOW_BYTES => {
                    let mut packet = self.header(false);
                    outgoing.fill(&mut packet, self.link.client.max_payload().min(MAX_PACKET_BYTES));
                    self.send(packet).await?;
                }
            }
        }
    }

    pub async fn close(&self) {
        let _ = self.link.client.publish(self.there.clone(), Bytes::new()).await;
    }

    fn header(&self, opens: bool) -> Vec<u8> {
        let mut packet = Vec::with_capacity(256);
        packet.put_slice(&[VERSION, opens.into()]);
        packet.put_u64_le(self.sent);
        packet.put_u64_le(self.received);
        packet
    }

    /// With a reply subject, so that the server says so if the peer is no longer subscribed.
    async fn send(&mut self, packet: Vec<u8>) -> Result<()> {
        self.sent += (packet.len() - HEADER_BYTES) as u64;
        self.reported = self.received;
        let (there, here) = (self.there.clone(), self.here.clone());
        Ok(self.link.client.publish_with_reply(there, here, packet.into()).await?)
    }

    fn unpack(&mut self, packet: Message) -> Result<Option<Bytes>> {
        ensure!(packet.status != Some(StatusCode::NO_RESPONDERS), "it is no longer connected");
        let mut bytes = packet.payload;
        match bytes.first() {
            None => return Ok(None),
            Some(&VERSION) if bytes.len() >= HEADER_BYTES => bytes.advance(2),
            _ => {
                bail!("it does not speak version {VERSION}; run the same release on both machines")
            }
        }
        let (offset, confirmed) = (bytes.get_u64_le(), bytes.get_u64_le());
        ensure!(offset == self.received && confirmed <= self.sent, "a message from it was lost");
        self.confirmed = confirmed;
        self.received += bytes.len() as u64;
        Ok(Some(bytes))
    }
}
