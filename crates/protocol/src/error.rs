//! The one error type of the protocol and the client.

use std::fmt;

macro_rules! error_kinds {
    ($($(#[$doc:meta])* $kind:ident = $code:literal,)*) => {
        /// What went wrong, for programs to act on.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ErrorKind {
            $($(#[$doc])* $kind,)*
        }

        impl ErrorKind {
            /// The kind's name on the wire.
            pub fn code(self) -> &'static str {
                match self {
                    $(Self::$kind => $code,)*
                }
            }

            /// The kind with this name on the wire, or [`ErrorKind::Other`].
            pub fn from_code(code: &str) -> Self {
                match code {
                    $($code => Self::$kind,)*
                    _ => Self::Other,
                }
            }
        }
    };
}

error_kinds! {
    /// No message came in the time allowed.
    Empty = "empty",
    /// The queue or the arena had no room in the time allowed.
    Full = "full",
    /// Some other wait ran out of time.
    TimedOut = "timed_out",
    /// The payload can never fit in the arena or the queue.
    TooLarge = "too_large",
    /// The arena is full, and only the waiting process could make room.
    ArenaFull = "arena_full",
    /// The queue takes no more puts; for a consumer, it is also drained.
    ShutDown = "shut_down",
    /// A registered producer failed or died, and its messages have been consumed.
    ProducerLost = "producer_lost",
    /// An epoch has ended. The next call reads from the following one.
    EpochEnd = "epoch_end",
    /// Fewer messages than an exact batch remain. They are still queued.
    ShortBatch = "short_batch",
    /// The claim's deadline passed, and its message went to be retried.
    ClaimExpired = "claim_expired",
    /// Nothing has that name.
    NotFound = "not_found",
    /// The handle names something that is gone, or that this client does not hold.
    Stale = "stale",
    /// The queue exists with other settings.
    Conflict = "conflict",
    /// An argument makes no sense.
    Invalid = "invalid",
    /// A stated limit would be exceeded.
    Limit = "limit",
    /// This user may not do that.
    Denied = "denied",
    /// The request was cancelled.
    Cancelled = "cancelled",
    /// The process that was doing the work died, or gave it up.
    WorkerLost = "worker_lost",
    /// The service had no handler in the time allowed.
    NoHandler = "no_handler",
    /// The handler of a call reported an error.
    HandlerFailed = "handler_failed",
    /// The peer sent something that is not in the protocol.
    Protocol = "protocol",
    /// No daemon answers at the address.
    Unreachable = "unreachable",
    /// The connection to the daemon has ended.
    Disconnected = "disconnected",
    /// A value could not be encoded, or a payload decoded.
    Encoding = "encoding",
    /// A task or a promise has failed, for the reason that its worker or its maker gave.
    TaskFailed = "task_failed",
    /// The disk of a durable queue is full or has failed.
    Storage = "storage",
    /// The daemon did not answer in time, and the request may or may not take effect.
    OutcomeUnknown = "outcome_unknown",
    /// The actor is dead, or its process ended during the call.
    ActorDied = "actor_died",
    /// A kind that a newer daemon knows.
    Other = "other",
}

/// A failure: its [kind](ErrorKind), and a message with the cause and the next step.
#[derive(Clone, PartialEq, Eq)]
// Boxed, so that the results on the hot path fit in registers.
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    message: Box<str>,
    count: usize,
    is_unanswered: bool,
}

impl Error {
    /// An error of this kind, which displays as `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<Box<str>>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), count: 0, is_unanswered: false }))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The text that the error displays.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// For a batch that failed: how many of its first messages went in.
    pub fn count(&self) -> usize {
        self.0.count
    }

    /// Sets the [`count`](Self::count).
    #[must_use]
    pub fn with_count(mut self, count: usize) -> Self {
        self.0.count = count;
        self
    }

    /// Whether time ran out because the daemon was silent. The queue may then be neither empty nor full.
    pub fn is_unanswered(&self) -> bool {
        self.0.is_unanswered
    }

    /// Marks it as [unanswered](Self::is_unanswered).
    #[must_use]
    pub fn unanswered(mut self) -> Self {
        self.0.is_unanswered = true;
        self
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("kind", &self.kind())
            .field("message", &self.message())
            .finish()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())
    }
}

impl std::error::Error for Error {}

/// Builds an [`Error`](crate::Error) from a kind's name and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($format:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($format)+))
    };
}
