"""Forks the two ends of a stream or a round trip. Receivers open first, as senders may wait."""

import itertools
import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.connection import wait

from . import payload, timing
from .channels import CHANNELS, Channel


def produce(out: Channel) -> None:
    send = out.sender()
    for sequence in itertools.count():
        send(sequence)


def consume(out: Channel) -> None:
    stride = 256 if out.size <= payload.SMALL else 1
    timing.rate(out.receiver(), warm_up=out.depth + 4, stride=stride)


def echo(out: Channel, back: Channel) -> None:
    receive, send = out.receiver(), back.sender()
    for sequence in itertools.count():
        receive(sequence)
        send(sequence)


def ping(out: Channel, back: Channel) -> None:
    receive, send = back.receiver(), out.sender()

    def round_trip(sequence: int) -> None:
        send(sequence)
        receive(sequence)

    timing.latency(round_trip)


PATTERNS: dict[str, tuple[list[Callable[..., None]], list[str]]] = {
    "stream": ([produce, consume], ["out"]),
    "round-trip": ([echo, ping], ["out", "back"]),
}


def main() -> None:
    multiprocessing.set_start_method("fork")
    job = timing.job()
    roles, names = PATTERNS[job.pattern]
    channels = [CHANNELS[job.channel](job, name) for name in names]
    ends = [multiprocessing.Process(target=role, args=channels) for role in roles]
    for end in ends:
        end.start()
    wait([end.sentinel for end in ends])
    # An end stops only by failing, and a normal exit would wait for the other.
    os._exit(1)


if __name__ == "__main__":
    main()
