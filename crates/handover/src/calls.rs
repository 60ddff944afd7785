//! Services and calls.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::clients::Caller;
use crate::objects::Message;

#[derive(Serialize, Deserialize)]
pub struct Service<'a> {
    pub name: &'a str,
    pub about: &'a str,
    /// When its last handler went.
    pub vacant_since: u64,
    pub done: u64,
    pub failed: u64,
    pub cancelled: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Handler<'a> {
    pub id: u64,
    pub client: u64,
    pub service: &'a str,
    pub sequence_idle: Duration,
    #[serde(default)]
    pub is_loading: bool,
    /// It takes only the requests of its open sequences, and goes at this time at the latest.
    #[serde(default)]
    pub drains_until: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Sequence<'a> {
    pub service: &'a str,
    pub name: &'a str,
    pub handler: Option<u64>,
    /// Its handler went while it was open.
    pub is_lost: bool,
    pub expires_at: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Call<'a> {
    pub id: u64,
    pub caller: Caller,
    /// It may be gone once the call is over.
    pub service: Option<&'a str>,
    /// When it was made, as a number; and when it joined a backlog.
    pub serial: u64,
    pub since: u64,
    pub progress: Progress,
    pub reading: Reading,
    /// For as long as it could still go to another handler.
    pub request: Option<Message<'a>>,
    pub request_bytes: u64,
    pub request_id: &'a str,
    /// Its sequence, and whether it is the start and the end of that.
    pub step: Option<(&'a str, bool, bool)>,
    pub deadline: Option<u64>,
    pub handler_wait: Duration,
    pub window: Window,
}

/// How far the handlers have got with a call.
#[derive(PartialEq, Serialize, Deserialize)]
pub enum Progress {
    /// It is behind an earlier request of its sequence.
    InSequence,
    /// It waits for this handler, or else for any.
    Queued(Option<u64>),
    /// This client has begun it.
    Running(u64),
    Over,
}

/// How far the caller has got with a call.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reading {
    Open,
    /// It has been sent the end, and has responses to read.
    Ended,
    /// It has no more to do with the call, and may be gone.
    Done,
}

/// The flow of a call's responses. Each pair is a number of them, and their bytes.
#[derive(Serialize, Deserialize)]
pub struct Window {
    pub limit: (u64, u64),
    /// What the handler may still send, and the size of a response that waits for more.
    pub room: (u64, u64),
    pub need: Option<u64>,
    pub sent: (u64, u64),
    /// The size of each response that is not known to be read.
    pub unread: Vec<u64>,
    /// The handles that those gave the caller, each after the number of its response.
    pub holds: Vec<(u64, u64)>,
    /// What has been sent since a response that asked for a report.
    pub unreported: (u64, u64),
    pub is_eager: bool,
    pub is_awaited: bool,
    /// The bytes over its caller's limit, after 2 if that waits for them and 1 if it is only eager.
    pub overdrawn: Option<(usize, u64)>,
}
