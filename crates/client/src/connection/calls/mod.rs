//! The part of a session that is about calls: those that this client makes, and those it handles.

mod calling;
mod serving;

pub(super) use self::calling::Calling;
pub(crate) use self::calling::{Failure, Next};
pub(super) use self::serving::Serving;
pub(crate) use self::serving::{Notice, Presented};
