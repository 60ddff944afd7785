//! What a receipt says about its message.

use crate::Error;
use crate::wire::Field;

/// How a message left its queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fate {
    /// A consumer acknowledged it, or took it with a plain `get`.
    #[default]
    Done = 0,
    /// It became a dead letter.
    DeadLettered = 1,
    /// It expired, was purged or pushed out, or went with its queue.
    Dropped = 2,
}

impl Field<'_> for Fate {
    fn write(&self, out: &mut Vec<u8>) {
        (*self as u64).write(out);
    }

    fn read(input: &mut &[u8]) -> Result<Self, Error> {
        Ok(match u64::read(input)? {
            0 => Self::Done,
            1 => Self::DeadLettered,
            _ => Self::Dropped,
        })
    }
}
