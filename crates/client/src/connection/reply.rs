//! What the daemon says, once it has left its frame.

use brokerd_protocol::wire::read_map;
use brokerd_protocol::{Block, Error, ErrorKind, Event, Fate, Handle, error};
use serde::de::DeserializeOwned;

use crate::Result;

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
    Offered,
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

impl Reply {
    pub fn value(self) -> Result<u64> {
        match self {
            Self::Done(value) => Ok(value),
            other => Err(other.into_error()),
        }
    }

    pub fn done(self) -> Result<()> {
        self.value().map(drop)
    }

    pub fn opened(self) -> Result<Opened> {
        match self {
            Self::Opened(opened) => Ok(opened),
            other => Err(other.into_error()),
        }
    }

    pub fn blocks(self) -> Result<Vec<Block>> {
        match self {
            Self::Blocks(blocks) if !blocks.is_empty() => Ok(blocks),
            other => Err(other.into_error()),
        }
    }

    pub fn report<T: DeserializeOwned>(self) -> Result<T> {
        match self {
            Self::Report(map) => read_map(&mut map.as_slice()),
            other => Err(other.into_error()),
        }
    }

    pub fn into_error(self) -> Error {
        match self {
            Self::Failed { error, .. } => error,
            other => error!(Protocol, "the daemon's answer makes no sense here: {other:?}"),
        }
    }
}

/// The error that an answer other than the expected one stands for.
pub(super) fn refusal(event: &Event<'_>) -> Error {
    match *event {
        Event::Failed { code, message, .. } => Error::new(ErrorKind::from_code(code), message),
        _ => error!(Protocol, "the daemon's answer makes no sense here: {event:?}"),
    }
}

/// Says that a message which [asked for it](crate::Envelope::receipt) has left its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// The number that the message was put with.
    pub number: u64,
    /// How it left.
    pub fate: Fate,
}
