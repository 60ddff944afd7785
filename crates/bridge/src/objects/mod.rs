//! Payloads that are too large for one message, in a bucket of JetStream's object store.
//!
//! The layout is the standard one, so any NATS client can read them. The NATS library's own `put`
//! and `delete` do not fit: a `put` that is cut short leaves chunks under a random subject, and a
//! `delete` leaves a marker for ever. Here both subjects of an object follow from its message's id,
//! so another attempt finds what the last one left, and one purge removes all of it.

mod bucket;
mod sweep;
mod upload;

pub use self::bucket::Bucket;
pub use self::sweep::keep_swept;
pub use self::upload::Upload;
