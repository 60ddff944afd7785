//! How a call ends: a status for the program, and a message for its user.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use brokerd_client::{Error, ErrorKind, Result};

use self::brokerd_status::*;

/// How a call has ended. Later versions may add more.
#[repr(i32)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum brokerd_status {
    /// It has succeeded.
    BROKERD_OK = 0,
    /// Nothing came in the time allowed.
    BROKERD_EMPTY = 1,
    /// There was no room in the time allowed.
    BROKERD_FULL = 2,
    /// Some other wait ran out of time.
    BROKERD_TIMED_OUT = 3,
    /// The payload can never fit in the arena or the queue.
    BROKERD_TOO_LARGE = 4,
    /// The arena is full, and only this process could make room.
    BROKERD_ARENA_FULL = 5,
    /// The queue takes no more puts, and for a consumer is drained. Or a handler has been retired.
    BROKERD_SHUT_DOWN = 6,
    /// A registered producer failed or died, and its messages have been consumed.
    BROKERD_PRODUCER_LOST = 7,
    /// An epoch has ended. The next call reads from the following one.
    BROKERD_EPOCH_END = 8,
    /// Fewer messages than an exact batch remain. They are still queued.
    BROKERD_SHORT_BATCH = 9,
    /// The claim's deadline passed, and its message went to be retried.
    BROKERD_CLAIM_EXPIRED = 10,
    /// Nothing has that name.
    BROKERD_NOT_FOUND = 11,
    /// The handle has been freed, or what it names is gone.
    BROKERD_STALE = 12,
    /// The queue exists with other settings.
    BROKERD_CONFLICT = 13,
    /// An argument makes no sense.
    BROKERD_INVALID = 14,
    /// A stated limit would be exceeded.
    BROKERD_LIMIT = 15,
    /// This user may not do that.
    BROKERD_DENIED = 16,
    /// The call to a service was cancelled.
    BROKERD_CANCELLED = 17,
    /// The handler of a call died, or gave it up.
    BROKERD_WORKER_LOST = 18,
    /// The service had no handler in the time allowed.
    BROKERD_NO_HANDLER = 19,
    /// The handler of a call reported an error.
    BROKERD_HANDLER_FAILED = 20,
    /// The daemon sent something that is not in the protocol.
    BROKERD_PROTOCOL = 21,
    /// No daemon answers at the address.
    BROKERD_UNREACHABLE = 22,
    /// The connection has ended, or is that of a parent process.
    BROKERD_DISCONNECTED = 23,
    /// A payload is not the array that it should be.
    BROKERD_ENCODING = 24,
    /// The disk of a durable queue is full or has failed.
    BROKERD_STORAGE = 25,
    /// The daemon did not answer in time, and the request may or may not take effect.
    BROKERD_OUTCOME_UNKNOWN = 26,
    /// A failure that only a newer daemon knows, or a bug in this library.
    BROKERD_OTHER = 27,
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// The cause of this thread's last failure, and the next step. It is never NULL, and is valid until
/// the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn brokerd_error() -> *const c_char {
    MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs the body of an exported function, which no panic leaves.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> brokerd_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => BROKERD_OK,
        Ok(Err(error)) => report(error),
        Err(panic) => report(bug(&*panic)),
    }
}

#[cold]
fn bug(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
    brokerd_protocol::error!(Other, "libbrokerd has a bug; please report it: {text}")
}

/// Makes `error` the thread's last failure.
#[cold]
pub(crate) fn report(error: Error) -> brokerd_status {
    let text = CString::new(error.message().replace('\0', "\\0")).unwrap_or_default();
    // A thread that is ending may have lost its message already.
    let _ = MESSAGE.try_with(|message| message.replace(text));
    match error.kind() {
        ErrorKind::Empty => BROKERD_EMPTY,
        ErrorKind::Full => BROKERD_FULL,
        ErrorKind::TimedOut => BROKERD_TIMED_OUT,
        ErrorKind::TooLarge => BROKERD_TOO_LARGE,
        ErrorKind::ArenaFull => BROKERD_ARENA_FULL,
        ErrorKind::ShutDown => BROKERD_SHUT_DOWN,
        ErrorKind::ProducerLost => BROKERD_PRODUCER_LOST,
        ErrorKind::EpochEnd => BROKERD_EPOCH_END,
        ErrorKind::ShortBatch => BROKERD_SHORT_BATCH,
        ErrorKind::ClaimExpired => BROKERD_CLAIM_EXPIRED,
        ErrorKind::NotFound => BROKERD_NOT_FOUND,
        ErrorKind::Stale => BROKERD_STALE,
        ErrorKind::Conflict => BROKERD_CONFLICT,
        ErrorKind::Invalid => BROKERD_INVALID,
        ErrorKind::Limit => BROKERD_LIMIT,
        ErrorKind::Denied => BROKERD_DENIED,
        ErrorKind::Cancelled => BROKERD_CANCELLED,
        ErrorKind::WorkerLost => BROKERD_WORKER_LOST,
        ErrorKind::NoHandler => BROKERD_NO_HANDLER,
        ErrorKind::HandlerFailed => BROKERD_HANDLER_FAILED,
        ErrorKind::Protocol => BROKERD_PROTOCOL,
        ErrorKind::Unreachable => BROKERD_UNREACHABLE,
        ErrorKind::Disconnected => BROKERD_DISCONNECTED,
        ErrorKind::Encoding => BROKERD_ENCODING,
        ErrorKind::Storage => BROKERD_STORAGE,
        ErrorKind::OutcomeUnknown => BROKERD_OUTCOME_UNKNOWN,
        _ => BROKERD_OTHER,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(guard(|| panic!("with a \0 in {}", 1)), BROKERD_OTHER);
        MESSAGE.with_borrow(|it| assert!(it.to_str().unwrap().ends_with("with a \\0 in 1")));
    }
}
