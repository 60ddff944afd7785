//! Calls between machines.
//!
//! The using bridge registers one local handler, a proxy, for each offering bridge, and has it
//! accept only while that machine has a place for a call. So the daemons do all the scheduling: the
//! caller's picks a free machine and binds a sequence to it, and that machine's picks a handler.

pub mod offer;
pub mod proxy;
mod sequences;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::peers::Label;

/// How far the responses of one call run ahead of the caller's daemon.
const WINDOW: Amount = Amount { items: 128, bytes: 1 << 20 };

/// From the using bridge.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// The body is the request.
    Call(u64, Terms),
    /// So much more of a call's responses has been passed on.
    Read(u64, Amount),
    Cancel(u64),
    /// This sequence has had no request for too long, or has lost its handler.
    Expire(String),
}

/// From the offering bridge. Each call gets one `End`, even if it was cancelled.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Supply(Supply),
    About(String),
    /// The body is the response.
    Response(u64, Label),
    /// The body is the detail of a failure.
    End(u64, Ending),
}

#[derive(Serialize, Deserialize)]
pub struct Terms {
    label: Label,
    request_id: String,
    /// What is left of the deadline, so that the machines' clocks need not agree.
    time_left: Option<Duration>,
    /// The sequence, and whether this is its start and its end.
    step: Option<(String, bool, bool)>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Supply {
    #[default]
    NoHandler,
    Loading,
    /// Its handlers take only the requests of their open sequences.
    Draining,
    /// How many of this session's calls can run at once.
    Places(usize),
    /// The bridge is stopping. The session is to be closed when its calls have ended.
    Leaving,
}

#[derive(Serialize, Deserialize)]
pub enum Ending {
    Done,
    Failed(String),
    Lost,
    /// The last handler went before it had begun the call, so another may have that.
    NotBegun,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Amount {
    items: u64,
    bytes: u64,
}

impl Amount {
    fn add_response(&mut self, len: usize) {
        self.items += 1;
        self.bytes += len as u64;
    }

    /// Whether it is at least one part in `parts` of the window.
    fn fills_window(self, parts: u64) -> bool {
        self.items >= WINDOW.items / parts || self.bytes >= WINDOW.bytes / parts
    }
}
