//! Frames in a stream of bytes. A large one spans many packets, and small ones share one.
//!
//! ```text
//! length of the head: u32, length of the body: u64, head in MessagePack, body
//! ```

use std::collections::VecDeque;
use std::future::pending;
use std::marker::PhantomData;
use std::mem;

use anyhow::{Context, Result, ensure};
use bytes::{Buf, Bytes};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

const LENGTHS_BYTES: usize = 12;
const MAX_HEAD_BYTES: usize = 16 << 20;

/// The body of a frame, or its size if that is too much for this machine.
pub type Body = Result<Bytes, u64>;

/// It has no bound, so whoever sends must keep to a window.
pub struct Outbox<T>(UnboundedSender<[Bytes; 2]>, PhantomData<T>);

pub struct Inbox<T>(UnboundedReceiver<(T, Body)>);

pub fn outbox<T>() -> (Outbox<T>, Outgoing) {
    let (sender, frames) = mpsc::unbounded_channel();
    (Outbox(sender, PhantomData), Outgoing { frames, pieces: VecDeque::new() })
}

pub fn inbox<T>(max_body: u64) -> (Incoming<T>, Inbox<T>) {
    let (frames, receiver) = mpsc::unbounded_channel();
    (Incoming { frames, max_body, part: Part::Lengths, buffer: Vec::new() }, Inbox(receiver))
}

impl<T: Serialize> Outbox<T> {
    pub fn send(&self, head: &T) {
        self.send_with(head, Bytes::new());
    }

    pub fn send_with(&self, head: &T, body: Bytes) {
        let mut start = Vec::with_capacity(128);
        start.resize(LENGTHS_BYTES, 0);
        rmp_serde::encode::write(&mut start, head).expect("a head is plain data");
        let head_len = (start.len() - LENGTHS_BYTES) as u32;
        start[..4].copy_from_slice(&head_len.to_le_bytes());
        start[4..LENGTHS_BYTES].copy_from_slice(&(body.len() as u64).to_le_bytes());
        // If the wire has ended, so is the session about to.
        let _ = self.0.send([start.into(), body]);
    }
}

impl<T> Inbox<T> {
    pub async fn next(&mut self) -> (T, Body) {
        match self.0.recv().await {
            Some(frame) => frame,
            None => pending().await,
        }
    }
}

/// The wire's end of an [`Outbox`].
pub struct Outgoing {
    frames: UnboundedReceiver<[Bytes; 2]>,
    pieces: VecDeque<Bytes>,
}

impl Outgoing {
    pub async fn ready(&mut self) {
        if self.pieces.is_empty() {
            let Some(frame) = self.frames.recv().await else { return pending().await };
            self.pieces.extend(frame);
        }
    }

    /// Appends what waits, until the packet is `limit` bytes long.
    pub fn fill(&mut self, packet: &mut Vec<u8>, limit: usize) {
        while packet.len() < limit {
            if self.pieces.is_empty() {
                self.pieces.extend(self.frames.try_recv().into_iter().flatten());
            }
            let Some(piece) = self.pieces.front_mut() else { return };
            let len = piece.len().min(limit - packet.len());
            packet.extend_from_slice(&piece[..len]);
            piece.advance(len);
            if piece.is_empty() {
                self.pieces.pop_front();
            }
        }
    }
}

/// The wire's end of an [`Inbox`].
pub struct Incoming<T> {
    frames: UnboundedSender<(T, Body)>,
    max_body: u64,
    /// What `buffer` has the start of.
    part: Part<T>,
    buffer: Vec<u8>,
}

enum Part<T> {
    Lengths,
    Head { len: usize, body_len: u64 },
    Body { head: T, len: usize },
    Skipped { left: u64 },
}

impl<T: DeserializeOwned> Incoming<T> {
    pub fn feed(&mut self, mut bytes: &[u8]) -> Result<()> {
        loop {
            let wanted = match &mut self.part {
                Part::Lengths => LENGTHS_BYTES,
                Part::Head { len, .. } | Part::Body { len, .. } => *len,
                Part::Skipped { left } => {
                    let len = (*left).min(bytes.len() as u64);
                    bytes.advance(len as usize);
                    *left -= len;
                    if *left > 0 {
                        return Ok(());
                    }
                    0
                }
            };
            let (now, later) = bytes.split_at(bytes.len().min(wanted - self.buffer.len()));
            self.buffer.extend_from_slice(now);
            if self.buffer.len() < wanted {
                return Ok(());
            }
            self.finish_part()?;
            bytes = later;
        }
    }

    fn finish_part(&mut self) -> Result<()> {
        match mem::replace(&mut self.part, Part::Lengths) {
            Part::Lengths => {
                let mut lengths = &self.buffer[..];
                let (len, body_len) = (lengths.get_u32_le() as usize, lengths.get_u64_le());
                ensure!(len <= MAX_HEAD_BYTES, "it sent a frame with a head of {len} bytes");
                self.part = Part::Head { len, body_len };
            }
            Part::Head { body_len, .. } => {
                let head = rmp_serde::from_slice(&self.buffer).context(
                    "it sent an unknown frame; give services and tasks different subjects",
                )?;
                self.part = if body_len <= self.max_body {
                    Part::Body { head, len: body_len as usize }
                } else {
                    let _ = self.frames.send((head, Err(body_len)));
                    Part::Skipped { left: body_len }
                };
            }
            Part::Body { head, .. } => {
                let _ = self.frames.send((head, Ok(mem::take(&mut self.buffer).into())));
            }
            Part::Skipped { .. } => {}
        }
        self.buffer.clear();
        Ok(())
    }
}
