//! Queues and topics of one type.

mod claim;
mod format;
mod layout;
mod plain;
mod queue;
mod record;
mod topic;

pub use self::claim::TypedClaim;
pub use self::format::{Format, Serde};
pub use self::layout::Layout;
pub use self::plain::{InPlace, Plain, TypedLoan};
pub use self::queue::TypedQueue;
pub use self::topic::TypedTopic;
