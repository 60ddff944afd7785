//! The part of a session that is about calls: those that this client makes, and those it handles.

mod calling;
mod serving;

pub(super) use self::calling::Calling;
pub(crate) use self::calling::{Failure, Next};
pub(super) use self::serving::Serving;
pub(crate) use self::serving::{Notice, Presented};
use super::{Connection, Session};

impl Connection {
    /// [`with`](Self::with), for what cannot fail. In a forked child it does nothing: the calls are
    /// its parent's.
    pub fn change_calls(&self, action: impl FnOnce(&mut Session<'_>)) {
        let _ = self.with(|session| {
            action(session);
            Ok(())
        });
    }
}
