"""Forks any number of producers and consumers. Each counts, and the harness keeps the time."""

import itertools
import struct
from functools import partial

from harness.tally import open_slot

from . import forks, timing
from .channels import CHANNELS, Channel

MESSAGE = struct.Struct("<QQ48x")


def feed(out: Channel, producer: int) -> None:
    put, pack = out.putter(), MESSAGE.pack
    tally = open_slot(out.job.directory, out.job.consumers + producer)
    for tally[0] in itertools.count(1):
        put(pack(producer, tally[0]))


def drain(out: Channel, consumer: int) -> None:
    """Checks that each producer's messages come in order, and without gaps if it is alone."""
    out.consumer = consumer
    get, unpack = out.getter(), MESSAGE.unpack
    tally = open_slot(out.job.directory, consumer)
    latest, is_alone = [0] * out.job.producers, out.job.consumers == 1
    for tally[0] in itertools.count(1):
        producer, sequence = unpack(get())
        gap = sequence - latest[producer]
        if gap != 1 and (is_alone or gap < 1):
            raise ValueError(f"got message {sequence} of {producer} after {latest[producer]}")
        latest[producer] = sequence


def main() -> None:
    job = timing.job()
    out = CHANNELS[job.channel](job, "out")
    consumers = [partial(drain, out, index) for index in range(job.consumers)]
    forks.run(consumers + [partial(feed, out, index) for index in range(job.producers)])


if __name__ == "__main__":
    main()
