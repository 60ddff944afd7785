//! Handles, and the two ways in which a frame carries a payload.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::wire::{Field, number_field, record};

/// Names an object, a queue or a topic. A daemon never gives the same handle out twice.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Handle(pub u64);

number_field!(Handle);

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Tells a consumer how to read a payload. The daemon only passes it on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Encoding(pub u8);

number_field!(Encoding);

impl Encoding {
    /// Plain bytes.
    pub const RAW: Self = Self(0);
    /// One MessagePack value.
    pub const MSGPACK: Self = Self(1);
    /// A Python object.
    pub const PICKLE: Self = Self(2);
    /// A typed array: element type, shape and data.
    pub const ARRAY: Self = Self(3);
}

record! {
    /// An object's place in the arena.
    #[derive(Copy)]
    pub struct Block {
        /// The object.
        pub handle: Handle,
        /// How many bytes it has.
        pub len: u64,
        /// Where it starts. The daemon ignores this in requests.
        pub offset: u64,
    }
}

/// A message's bytes, or where to find them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Payload<'a> {
    /// In the frame.
    Bytes(&'a [u8]),
    /// In the arena.
    Block(Block),
}

impl Payload<'_> {
    /// How many of its bytes are in the frame.
    #[inline]
    pub fn inline_len(&self) -> usize {
        if let Self::Bytes(bytes) = self { bytes.len() } else { 0 }
    }
}

impl Default for Payload<'_> {
    fn default() -> Self {
        Self::Bytes(&[])
    }
}

impl<'a> Field<'a> for Payload<'a> {
    #[inline(always)]
    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Bytes(bytes) => bytes.write(out),
            Self::Block(block) => block.write(out),
        }
    }

    #[inline(always)]
    fn read(input: &mut &'a [u8]) -> Result<Self, Error> {
        match input {
            // A short array.
            [0x90..=0x9f, ..] => Block::read(input).map(Self::Block),
            _ => <&[u8]>::read(input).map(Self::Bytes),
        }
    }

    #[inline]
    fn is_default(&self) -> bool {
        matches!(self, Self::Bytes([]))
    }
}
