"""The rows of the table in docs/performance.md. A row appears once its case has been measured."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """Compares two contenders of one case."""

    work: str
    case: str
    peer: str
    subject: str = "brokerd"
    metric: str | None = None
    """The key of one of the case's metrics, if it is not the first."""


# Where brokerd loses at something that users do, keep a row for it.
# fmt: off
ROWS = {
    "The safe ways, in Rust": [
        Row("64 B claims, 8 to 8", "fast-rust-claims-8-to-8", "pipe", "brokerd-ack"),
        Row("The same, 1 to 8", "fast-rust-claims-1-to-8", "pipe", "brokerd-ack"),
        Row("16 KiB loans, claimed", "fast-rust-claimed-loans", "seqpacket", "brokerd-loan-ack"),
        Row("Claims there and back", "fast-rust-claims-round-trip", "pipe", "brokerd-ack"),
        Row("The same, paced, busy machine", "fast-rust-claims-busy", "pipe", "brokerd-ack"),
        Row("Plain gets, 1 to 1", "fast-rust-gets", "shaq-polling"),
        Row("Unbounded, 8 to 8", "fast-rust-unbounded", "pipe", "brokerd-unbounded"),
        Row("4 KiB loans, 1 to 1", "fast-rust-loans", "iceoryx2-polling", "brokerd-loan"),
    ],
    "The safe ways, in Python, 4 to 4": [
        Row("`with q.claim()`", "fast-python-claims", "multiprocessing", "brokerd-ack"),
        Row("`task_done`", "fast-python-joinable", "multiprocessing-joinable", "brokerd-joinable"),
        Row("`await q.get()`", "fast-python-asyncio", "multiprocessing", "brokerd-asyncio"),
        Row("16 KiB arrays", "fast-python-arrays", "multiprocessing"),
        Row("64 B, every 50th an array", "fast-python-mixed", "multiprocessing"),
        Row("A priority queue", "fast-python-priority", "multiprocessing", "brokerd-priority"),
        Row("Plain gets", "fast-python-gets", "multiprocessing"),
        Row("1 MiB loans, 1 to 1", "fast-python-loans", "iceoryx2-blocking"),
    ],
    "Python queues": [
        Row("64 B stream", "python-64b", "multiprocessing"),
        Row("64 B stream", "python-64b", "pyzmq"),
        Row("64 B round trip", "python-round-trip", "multiprocessing"),
        Row("1 MiB arrays", "python-put-1mib", "multiprocessing"),
        Row("16 MiB arrays", "python-put-16mib", "torch"),
        Row("16 MiB loans", "python-loan-16mib", "iceoryx2-polling"),
        Row("8 producers, 8 consumers", "real-python-8-to-8", "faster-fifo"),
        Row("The same, unbounded", "real-python-8-to-8", "faster-fifo", "brokerd-unbounded"),
        Row("Round trip, busy machine", "real-python-busy", "multiprocessing.Pipe", metric="p99"),
        Row("A new daemon's first GiB", "real-python-first-gib", "pyzmq", "brokerd-cold"),
        Row("Starting a program", "python-start", "multiprocessing"),
    ],
    "Pipes and managers": [
        Row("`Pipe`, 64 B round trip", "pipe-round-trip", "multiprocessing"),
        Row("`Pipe`, 1 MiB arrays", "pipe-1mib", "multiprocessing"),
        Row("A manager queue's put and get", "pipe-manager-queue", "multiprocessing"),
        Row("Gymnasium, images of 21 kB", "pipe-gymnasium-small", "multiprocessing"),
        Row("Gymnasium, images of 480 kB", "pipe-gymnasium-large", "multiprocessing"),
    ],
    "Process pools": [
        Row("`imap_unordered`, empty tasks", "pool-imap", "multiprocessing"),
        Row("`apply`", "pool-apply", "multiprocessing"),
        Row("`map`, 4 MiB arrays", "pool-arrays", "multiprocessing"),
        Row("`Executor`, empty tasks", "pool-executor", "ProcessPoolExecutor"),
        Row("joblib, 4 MiB results", "pool-joblib", "loky"),
        Row("scikit-learn's cross-validation", "pool-scikit-learn", "loky"),
        Row("Dask on `Executor`", "pool-dask", "ProcessPoolExecutor"),
    ],
    "Calls, tasks and training": [
        Row("One call", "python-call", "grpc"),
        Row("Streamed responses", "python-responses", "grpc"),
        Row("Empty tasks", "tasks-empty", "ProcessPoolExecutor"),
        Row("One empty task", "tasks-round-trip", "ProcessPoolExecutor"),
        Row("A task with 64 MiB", "tasks-64mib", "ProcessPoolExecutor"),
        Row("An actor's calls, one by one", "actors-one", "Ray"),
        Row("The same, pipelined", "actors-pipelined", "Ray"),
        Row("Loader, ready images", "loader-ready", "torch"),
        Row("Loader, decoding JPEGs", "loader-jpeg", "torch"),
        Row("Loader, under Lightning", "loader-lightning", "torch"),
    ],
    "Rust queues": [
        Row("64 B stream", "rust-64b", "iceoryx2-polling"),
        Row("4 KiB stream", "rust-4kib", "iceoryx2-polling", "brokerd-put"),
        Row("1 MiB loans", "rust-1mib", "iceoryx2-polling"),
        Row("16 MiB loans", "rust-16mib", "iceoryx2-polling"),
        Row("64 B round trip", "rust-round-trip", "iceoryx2-blocking"),
        Row("64 B claims", "rust-ack", "jetstream"),
        Row("8 producers, 8 consumers", "real-rust-8-to-8", "pipe"),
        Row("Round trip, busy machine", "real-rust-busy", "pipe", metric="p99"),
        Row("The same, with claims", "real-rust-busy", "pipe", "brokerd-ack", metric="p99"),
        Row("100 round trips a second", "real-rust-trickle", "pipe", metric="cores"),
    ],
    "C, beside the Rust client": [
        Row("64 B claims", "c-claims", "rust"),
        Row("1 MiB loans", "c-loans", "rust"),
    ],
    "Jobs from the shell": [
        Row("`work -j4`, 2,000 short jobs", "work-j4", "parallel"),
        Row("The same", "work-j4", "xargs"),
    ],
    "Durability and the bridge": [
        Row("Durable 64 B puts, 16 producers", "durable-64b", "redis"),
        Row("Durable 64 KiB puts, 16 producers", "durable-64kib", "redis"),
        Row("A backup of 1 GiB", "backup", "cp-and-sync", "backup"),
        Row("Its restore", "backup", "cp-and-sync", "restore"),
        Row("Bridged 64 B", "bridge-64b", "async-nats"),
        Row("Bridged 1 MiB", "bridge-1mib", "async-nats"),
        Row("The same, through the object store", "bridge-objects", "async-nats-no-ids"),
        Row("A bridged call", "machines-call", "async-nats"),
        Row("Tasks of 10 ms on three daemons", "machines-tasks", "1 daemon", "3 daemons"),
    ],
    "More than fits in memory": [
        Row("16 MiB objects, out and back", "spill-objects", "synced-file"),
        Row("1 MiB messages, out and back", "spill-messages", "synced-file"),
        Row("The same", "spill-messages", "cached-file"),
        Row("100 million queued", "spill-backlog", "1m-queued", "100m-queued"),
        Row("Claims beside a queue that spills", "spill-neighbour", "alone", "beside"),
    ],
    "The daemon, beside itself": [
        Row("Supervised claims", "supervised-64b", "unsupervised", "supervised"),
        Row("Requests, a million queued", "supervised-pause-1m", "unsupervised", "supervised"),
        Row("Recovery, 100,000 queued", "supervised-recovery", "cold-start", "100k-queued"),
        Row("A million queued", "daemon-backlog", "100k-queued", "1m-queued"),
        Row("1,000 idle clients", "daemon-clients-stream", "100-clients", "1000-clients"),
        Row("10,000 queues scraped each second", "daemon-polling", "unpolled", "metrics-listen"),
    ],
}
# fmt: on
