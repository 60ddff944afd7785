//! Every limit, with what it protects. `docs/limits.md` repeats the values.

use std::time::Duration;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The longest frame, which bounds a connection's input buffer.
pub const MAX_FRAME_BYTES: usize = 16 * MIB;

/// The longest first frame. A client that has not been admitted gets no large buffer.
pub const MAX_HELLO_BYTES: usize = 4 * KIB;

/// The most payload bytes that the daemon copies for one message, `write` or `read`.
pub const MAX_CHUNK_BYTES: usize = MIB;

/// Payloads up to this size travel in frames, where a copy is cheaper than a block.
pub const MAX_INLINE_BYTES: usize = 512;

/// The encoded headers of one message.
pub const MAX_HEADERS_BYTES: usize = 4 * KIB;

/// The items of any list in a frame, and so the messages of one batch.
pub const MAX_BATCH: usize = 65_536;

/// The name of a queue, topic, group or client.
pub const MAX_NAME_BYTES: usize = 200;

/// The reason given for a retry, a rejection or a failed producer. Longer ones are cut.
pub const MAX_REASON_BYTES: usize = KIB;

/// Connected clients, each of which costs two descriptors and its rings.
pub const MAX_CLIENTS: usize = 4096;

/// The namespaces of one daemon, each of which costs a thread and a little of every turn.
pub const MAX_NAMESPACES: usize = 256;

/// Named and anonymous queues and topics. A small arena allows one for each 4 KiB of its budget.
pub const MAX_QUEUES: usize = 100_000;

/// The ends of epochs that may wait behind the messages of one queue.
pub const MAX_MARKS: usize = 65_536;

/// One client's registered producers.
pub const MAX_PRODUCERS: usize = 65_536;

/// One client's requests that wait at the same time.
pub const MAX_WAITING_REQUESTS: usize = 2048;

/// The bytes that the frames of those requests may occupy in the daemon.
pub const MAX_WAITING_BYTES: usize = 64 * MIB;

/// The frames that answer one `get` or `peek`.
pub const MAX_REPLY_BYTES: usize = 40 * MIB;

/// Output that a client has not read, beyond which its gets wait until it catches up.
pub const CONGESTION_BYTES: usize = MIB;

/// Output that a client has not read. Beyond this it is dropped.
pub const MAX_UNREAD_BYTES: usize = 64 * MIB;

/// The rows of one page of a listing, so that a long one never stalls the loop.
pub const MAX_PAGE_ROWS: usize = 256;

/// The input of one connection that the loop handles before it turns to the others.
pub const TURN_BYTES: usize = 256 * KIB;

/// The size of each of a client's two rings.
pub const RING_BYTES: usize = 256 * KIB;

/// The shared words of one client: one for each waiting `get`, credit and size of spare block.
pub const WORDS: usize = 4096;

/// One client's waiting puts that it can withdraw from a daemon which does not answer.
pub const PERMITS: usize = 512;

/// How long a batch of several frames may stand still while other producers wait behind it.
pub const TURN_TIMEOUT: Duration = Duration::from_secs(5);

/// The most puts on one credit, and the most spare blocks of one size.
pub const MAX_WINDOW: u64 = 1024;

/// The largest message, counting inline payload, headers and handles, that goes on credit or in a
/// direct ring.
pub const MAX_LIGHT_BYTES: usize = 640;

/// The queues on which one client may have credit at the same time.
pub const MAX_CREDITS: usize = 1024;

/// The block sizes that one client may have on loan ahead at the same time.
pub const MAX_STOCKS: usize = 16;

/// The queues of a namespace that may have a direct ring at the same time.
pub const MAX_DIRECT_RINGS: usize = 128;

/// The largest payload that a producer puts in a direct ring by itself. Beside the work on a larger
/// one, the way through the daemon costs little.
pub const MAX_DIRECT_BYTES: usize = 2 * MIB;

/// The most messages in one direct ring.
pub const DIRECT_SLOTS: usize = 1024;

/// The functions and pools that have workers or tasks. A small arena allows one for each 8 KiB.
pub const MAX_FUNCTIONS: usize = 16_384;

/// The most messages in a topic's history, all of which a new subscription is given in one go.
pub const MAX_HISTORY: usize = 65_536;

/// The tasks that one worker runs at once.
pub const MAX_SLOTS: usize = 1024;

/// The most kinds of resource in one list, and the most GPUs of one pool.
pub const MAX_RESOURCES: usize = 64;

/// How long a task that could run waits for a function that no worker has.
pub const NO_WORKER_TIMEOUT: Duration = Duration::from_secs(5);

/// The smallest budget for an arena.
pub const MIN_BUDGET_BYTES: u64 = 64 * KIB as u64;

/// The largest budget for an arena: twice this must fit in every client's address space.
pub const MAX_BUDGET_BYTES: u64 = 1 << 44;

/// How long a new connection may take over its `hello`.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

const _: () = {
    assert!(RING_BYTES.is_power_of_two() && WORDS.is_power_of_two());
    assert!(MAX_INLINE_BYTES < MAX_LIGHT_BYTES);
    assert!(MAX_CHUNK_BYTES + MAX_HEADERS_BYTES + 9 * MAX_BATCH < MAX_FRAME_BYTES);
    // A stopped client is never dropped for one reply.
    assert!(CONGESTION_BYTES + MAX_REPLY_BYTES < MAX_UNREAD_BYTES);
};
