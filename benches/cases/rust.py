"""Streams and round trips between two Rust processes."""

import os
from collections.abc import Callable
from functools import partial
from subprocess import Popen

from harness.model import CPU, KIB, MEMORY, MIB, P50, P99, RATE, Case, Contender, Target, bandwidth
from harness.processes import Figures
from harness.trial import Trial

BLOCKING, POLLING = "iceoryx2-blocking", "iceoryx2-polling"
CLAIMS = "brokerd-ack"
"""Claims always pass through the daemon, where plain gets of small messages come to go past it."""

SHAQ = ("shaq-blocking", "shaq-polling")
SEQPACKET = "seqpacket"
SEQPACKET_ROOM = MIB
"""Enough for 64 messages of 16 KiB."""

STREAM, ROUND_TRIP = ("produce", "consume"), ("echo", "ping")


def depth(size: int) -> int:
    return 1024 if size <= 4 * KIB else 8


def workers(
    trial: Trial, address: object, transport: str = "brokerd-put", size: int = 64
) -> Callable[..., Popen[bytes]]:
    """Gives a function that starts a worker, given its `role`."""
    job = {"address": str(address), "transport": transport, "size": size, "depth": depth(size)}
    peer = "direct" if transport == "jetstream" else "peers"
    crate = "broker" if transport.startswith("brokerd") else peer
    return partial(trial.start_rust, crate, **job, count=0)


def prepare(transport: str, trial: Trial) -> str:
    """Starts or makes what the transport needs, and returns its address."""
    if transport.startswith("brokerd"):
        trial.start_brokerd()
        return str(trial.socket)
    if transport == SEQPACKET:
        return trial.share_socket_pair(SEQPACKET_ROOM)
    if transport == "pipe":
        for channel in ("out", "back"):
            os.mkfifo(trial.directory / channel)
    return trial.start_nats() if transport == "jetstream" else trial.prefix


def pair(roles: tuple[str, str], transport: str, size: int = 64) -> Contender:
    """Two workers, of which the second keeps the time."""

    def run(trial: Trial) -> Figures:
        start = workers(trial, prepare(transport, trial), transport, size)
        start(role=roles[0])
        return trial.measure(start(role=roles[1]))

    return run


def iceoryx2(roles: tuple[str, str], size: int = 64) -> dict[str, Contender]:
    return {name: pair(roles, name, size) for name in (BLOCKING, POLLING)}


def loans(mebibytes: int) -> Case:
    size = mebibytes * MIB
    speed = bandwidth(size)
    return Case(
        "rust",
        f"rust-{mebibytes}mib",
        f"a stream of {mebibytes} MiB loans",
        {"brokerd": pair(STREAM, "brokerd-loan", size), **iceoryx2(STREAM, size)},
        [speed, CPU, MEMORY],
        [Target(speed, POLLING, at_least=0.9)],
    )


CASES = [
    Case(
        "rust",
        "rust-64b",
        "a stream of 64 B, one put and one get each",
        {"brokerd": pair(STREAM, "brokerd-put"), **iceoryx2(STREAM)}
        | {name: pair(STREAM, name) for name in SHAQ},
        [RATE, CPU, MEMORY],
        [Target(RATE, POLLING, at_least=2)],
    ),
    Case(
        "rust",
        "rust-4kib",
        "a stream of 4 KiB, by put and by loan",
        {
            **{way: pair(STREAM, way, 4 * KIB) for way in ("brokerd-put", "brokerd-loan")},
            **iceoryx2(STREAM, 4 * KIB),
        },
        [RATE, CPU, MEMORY],
        [
            Target(RATE, POLLING, at_least=1, subject="brokerd-put"),
            Target(RATE, POLLING, at_least=1, subject="brokerd-loan"),
            Target(RATE, BLOCKING, at_least=1, subject="brokerd-put"),
        ],
    ),
    loans(1),
    loans(16),
    Case(
        "rust",
        "rust-round-trip",
        "64 B there and back",
        {"brokerd": pair(ROUND_TRIP, "brokerd-put"), CLAIMS: pair(ROUND_TRIP, CLAIMS)}
        | iceoryx2(ROUND_TRIP)
        | {name: pair(ROUND_TRIP, name) for name in ("pipe", *SHAQ)},
        [P50, P99, CPU, MEMORY],
        [Target(P50, BLOCKING, at_most=1 / 8), Target(P50, BLOCKING, subject=CLAIMS)],
    ),
    Case(
        "rust",
        "rust-ack",
        "a stream of 64 B, each acknowledged",
        {"brokerd": pair(STREAM, CLAIMS), "jetstream": pair(STREAM, "jetstream")},
        [RATE, CPU, MEMORY],
        [Target(RATE, "jetstream", at_least=25)],
    ),
]
