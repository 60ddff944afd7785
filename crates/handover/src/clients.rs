//! The namespace, its clients and their connections.

use std::collections::BTreeSet;
use std::ffi::OsString;

use brokerd_protocol::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Namespace<'a> {
    pub name: &'a str,
    pub members: Members,
    pub identity: u64,
    /// How many connections it has admitted.
    pub admissions: u64,
    /// How often it has been taken over.
    pub takeovers: u64,
    /// The largest budget that its arena has room for.
    pub max_budget: u64,
    pub state_dir: Option<OsString>,
    pub lingering: Vec<Lingering>,
    /// The requests for a restart, which the next daemon answers.
    pub restarts: Vec<Caller>,
}

/// The access lists, as user and group ids.
#[derive(Serialize, Deserialize)]
pub struct Members {
    pub users: BTreeSet<u32>,
    pub groups: BTreeSet<u32>,
    pub readers: BTreeSet<u32>,
    pub reader_groups: BTreeSet<u32>,
    pub monitors: BTreeSet<u32>,
    pub monitor_groups: BTreeSet<u32>,
}

/// A client that has hung up, and may still have the arena mapped.
#[derive(Serialize, Deserialize)]
pub struct Lingering {
    pub client: u64,
    /// The byte of the arena's file that stays locked for as long as it has.
    pub mapping: u64,
    pub gone_at: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Client<'a> {
    pub id: u64,
    /// What people and the protocol know it by.
    pub number: u64,
    pub name: &'a str,
    pub pid: u32,
    pub uid: u32,
    pub access: Access,
    pub since: u64,
    pub is_connected: bool,
    pub mapped: bool,
    /// If it has rings: a count above that of every ticket that it was ever given.
    pub next_ticket: Option<u64>,
    pub other_threads: u32,
}

/// What a client may ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    #[default]
    Member,
    /// It may consume and look, but neither add messages nor end a queue's life.
    Reader,
    /// It came in over a limit on connections, so that a fork can keep its views.
    PinOnly,
    /// It may ask for reports, and sees neither messages nor the arena.
    Monitor,
}

#[derive(Serialize, Deserialize)]
pub struct Connection<'a> {
    pub client: u64,
    /// It names the client's mapping and its kept descriptors.
    pub admission: u64,
    pub groups: Vec<u32>,
    /// What the config allows it, which the limits may have narrowed for its [`Client`].
    pub access: Access,
    /// Whether the daemon could watch its process.
    pub is_watched: bool,
    /// Of the protocol.
    pub version: u32,
    /// What it has sent that has not been handled, and how much has been read from its ring.
    #[serde(with = "serde_bytes")]
    pub input: &'a [u8],
    pub read: u64,
    /// What it has not been sent yet, and how much has gone into its ring.
    #[serde(with = "serde_bytes")]
    pub output: &'a [u8],
    pub written: u64,
    pub is_congested: bool,
}

/// One request: whom to answer, and under which id.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Caller {
    pub client: u64,
    pub id: u64,
}

/// A request that waits and has had no effect, as the protocol encodes it. It is made anew.
#[derive(Serialize, Deserialize)]
pub struct Request<'a> {
    pub client: u64,
    #[serde(with = "serde_bytes")]
    pub frame: &'a [u8],
}

/// An error that has yet to be sent.
#[derive(Clone, Serialize, Deserialize)]
pub struct Failure {
    code: String,
    message: String,
    count: usize,
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        Self {
            code: error.kind().code().into(),
            message: error.message().into(),
            count: error.count(),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::new(ErrorKind::from_code(&failure.code), failure.message).with_count(failure.count)
    }
}
