//! One connection to the daemon, shared by any number of threads and tasks.
//!
//! Every operation is written once, as a future. A thread drives one by blocking, and an async task
//! through its event loop. Each layer uses only those below it:
//!
//! | Layer | Job |
//! |---|---|
//! | [`pending`], [`blocking`] | Awaiting an answer, and putting a thread to sleep |
//! | [`shared`] | The [`Connection`]: the lock, and waking those whom news concerns |
//! | [`session`] | All that is under the lock. It routes frames to the parts, and never waits for one |
//! | [`parts`] | One type for each thing that is tracked, such as replies, lanes or calls |
//! | [`transport`], [`link`] | Frames, and bytes, over the rings or the socket |

mod blocking;
mod deadline;
mod destination;
mod handshake;
mod interest;
mod link;
mod parcel;
mod parts;
mod pending;
mod poller;
mod reply;
mod session;
mod shared;
#[cfg(feature = "tokio")]
mod tokio_drivers;
mod transport;
mod trust;

pub use self::deadline::GRACE;
pub(crate) use self::deadline::{Deadline, due_after, unanswered};
pub(crate) use self::destination::Destination;
pub(crate) use self::interest::DirectWait;
pub(crate) use self::parcel::{Contents, Extras, Parcel, has_extras};
pub(crate) use self::parts::calling::{Failure, Next};
pub use self::parts::serving::Step;
pub(crate) use self::parts::serving::{CallInfo, Notice};
pub(crate) use self::pending::Pending;
pub use self::reply::Receipt;
pub(crate) use self::reply::{Opened, Reply};
pub(crate) use self::session::{Miss, Session};
pub(crate) use self::shared::Connection;
