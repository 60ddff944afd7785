"""Forks any number of producers and consumers. Each counts, and the harness keeps the time.

A message has a number and a lane, within which the numbers rise. A lane is a producer, or in a
priority queue one priority of one producer.
"""

import itertools
import random
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from harness.tally import open_slot

from . import forks, payload, timing
from .channels import CHANNELS, Channel

MESSAGE = struct.Struct("<II56x")
"""An array starts with the same two fields, which `payload` takes for one number."""

PRIORITIES = 100


def array_number(sequence: int, lane: int) -> int:
    return lane << 32 | sequence


def feed(out: Channel, producer: int) -> None:
    put, pack = out.putter(), MESSAGE.pack
    tally = open_slot(out.job.directory, out.job.consumers + producer)
    if out.has_priorities:
        put_with: Callable[..., object] = put
        priorities = random.Random(producer).choices(range(PRIORITIES), k=10_000)
        for tally[0], priority in enumerate(itertools.cycle(priorities), 1):
            put_with(pack(tally[0], producer * PRIORITIES + priority), priority=priority)
    elif out.size > payload.SMALL:
        send_array = payload.sender(put, out.size, copies=out.copies)
        for tally[0], size in enumerate(itertools.cycle(out.job.sizes or [out.size]), 1):
            if size == out.size:
                send_array(array_number(tally[0], producer))
            else:
                put(pack(tally[0], producer))
    else:
        for tally[0] in itertools.count(1):
            put(pack(tally[0], producer))


def reader(out: Channel) -> Callable[[Any], tuple[int, ...]]:
    """Gives a function that checks a message, and returns its number and its lane."""
    if out.size <= payload.SMALL:
        return MESSAGE.unpack
    sizes = out.job.sizes or [out.size]

    def read(message: Any) -> tuple[int, ...]:
        sequence, lane = MESSAGE.unpack_from(message)
        size = sizes[(sequence - 1) % len(sizes)]
        if size == out.size:
            payload.check(message, size, array_number(sequence, lane))
        elif len(message) != size:
            raise ValueError(f"message {sequence} of {lane} has {len(message)} bytes, not {size}")
        return sequence, lane

    return read


async def take(out: Channel) -> None:
    """Checks that each lane's messages come in order, and without gaps where there can be none."""
    get, read, awaits = out.getter(), reader(out), out.awaits
    tally = open_slot(out.job.directory, out.consumer)
    latest = [0] * out.job.producers * (PRIORITIES if out.has_priorities else 1)
    sees_all = out.job.consumers == 1 and not out.has_priorities
    for tally[0] in itertools.count(1):
        sequence, lane = read(await get() if awaits else get())
        gap = sequence - latest[lane]
        if gap != 1 and (sees_all or gap < 1):
            raise ValueError(f"got message {sequence} of {lane} after {latest[lane]}")
        latest[lane] = sequence


def drain(out: Channel, consumer: int) -> None:
    out.consumer = consumer
    if out.awaits:
        # Only here, since it would add to every other contender's memory.
        import asyncio

        asyncio.run(take(out))
    else:
        # It never suspends, so a blocking consumer runs without an event loop.
        take(out).send(None)


def main() -> None:
    job = timing.job()
    out = CHANNELS[job.channel](job, "out")
    consumers = [partial(drain, out, index) for index in range(job.consumers)]
    forks.run(consumers + [partial(feed, out, index) for index in range(job.producers)])


if __name__ == "__main__":
    main()
