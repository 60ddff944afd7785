"""Forks the two ends of a stream or a round trip. Receivers open first, as senders may wait."""

import itertools
from collections.abc import Callable
from functools import partial

from . import forks, payload, timing
from .channels import CHANNELS, Channel


def messages_of(out: Channel) -> list[bytes]:
    """More than a queue holds, so that a message that is lost or repeated shows."""
    return payload.prepared(out.job.sizes or [out.size], 2 * out.depth)


def produce(out: Channel) -> None:
    if out.has_arrays:
        send = out.sender()
        for sequence in itertools.count():
            send(sequence)
    put = out.putter()
    for message in itertools.cycle(messages_of(out)):
        put(message)


def consume(out: Channel) -> None:
    if out.has_arrays:
        timing.rate(out.receiver(), warm_up=out.depth + 4)
    get, messages = out.getter(), messages_of(out)

    def compare_whole(_: int) -> None:
        for expected in messages:
            if get() != expected:
                raise ValueError(f"did not get {expected!r}")

    def compare_heads(_: int) -> None:
        for expected in messages:
            if len(message := get()) != len(expected) or message[:8] != expected[:8]:
                raise ValueError(f"did not get {expected[:8]!r}, of {len(expected)} bytes")

    timing.rate(compare_heads if out.job.sizes else compare_whole, each=len(messages))


def echo(out: Channel, back: Channel) -> None:
    get, put = out.getter(), back.putter()
    while True:
        put(get())


def ping(out: Channel, back: Channel) -> None:
    get, put = back.getter(), out.putter()
    next_message = itertools.cycle(messages_of(out)).__next__

    def round_trip(_: int) -> None:
        put(message := next_message())
        if get() != message:
            raise ValueError(f"did not get {message!r} back")

    timing.latency(round_trip, interval=out.job.interval)


PATTERNS: dict[str, tuple[list[Callable[..., None]], list[str]]] = {
    "stream": ([produce, consume], ["out"]),
    "round-trip": ([echo, ping], ["out", "back"]),
}


def main() -> None:
    job = timing.job()
    roles, names = PATTERNS[job.pattern]
    channels = [CHANNELS[job.channel](job, name) for name in names]
    forks.run(partial(role, *channels) for role in roles)


if __name__ == "__main__":
    main()
