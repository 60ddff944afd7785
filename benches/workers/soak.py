"""Everything at once, without end. Each activity checks its results and counts its steps."""

import itertools
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial

import brokerd
import numpy as np
from harness.tally import open_slot

from . import forks, payload, timing

Activity = Callable[[], Iterator[None]]
"""Yields after each step."""

RETRY_ONE_IN = 16
BETWEEN_VISITS_SECONDS = 0.02


def check(got: object, expected: object) -> None:
    if got != expected:
        raise ValueError(f"got {got!r:.80} for {expected!r:.80}")


def frames() -> tuple[brokerd.Queue[bytes], Iterator[bytes]]:
    job = timing.job()
    messages = payload.prepared(job.sizes, 2 * job.depth)
    return brokerd.Queue(job.depth, name="frames"), itertools.cycle(messages)


def put_frames() -> None:
    queue, messages = frames()
    for message in messages:
        queue.put(message)


def queues() -> Iterator[None]:
    queue, messages = frames()
    for message in messages:
        check(queue.get(), message)
        yield


def bursts() -> Iterator[None]:
    """Single messages earn a direct ring, and a long burst overflows it."""
    queue: brokerd.Queue[int] = brokerd.Queue()
    for length in itertools.cycle([1] * 5000 + [2000]):
        for number in range(length):
            queue.put(number)
        for number in range(length):
            check(queue.get(), number)
            yield


def claims() -> Iterator[None]:
    jobs: brokerd.Queue[int] = brokerd.Queue()
    for number in itertools.count():
        jobs.put(number, headers={"number": str(number)})
        if number % RETRY_ONE_IN == 0:
            jobs.claim().retry()
        with jobs.claim() as item:
            check(item, number)
        yield


def serve_ranges() -> None:
    brokerd.serve("range", lambda count: iter(range(count)))


def calls() -> Iterator[None]:
    for count in itertools.cycle(range(8)):
        check(list(brokerd.stream("range", count)), list(range(count)))
        responses = brokerd.stream("range", 1000)
        check(next(responses), 0)
        responses.cancel()
        yield


def objects() -> Iterator[None]:
    """Keeps the latest few, of sizes that leave holes for each other."""
    random, kept = np.random.default_rng(0), {}
    for number in itertools.count():
        array = np.empty(int(2 ** random.uniform(4, 22)), np.uint8)
        kept[random.integers(32)] = ref = brokerd.put(payload.write(array, number))
        payload.check(brokerd.get(ref), len(array), number)
        yield


def tasks() -> Iterator[None]:
    brokerd.Workers(1)
    add = brokerd.remote(lambda a, b: a + b).remote
    for number in itertools.count():
        check(brokerd.get(add(add(number, 1), add(number, 2))), 2 * number + 3)
        yield


def visit(number: int) -> None:
    """Connects and claims a message. Every other visitor is killed while it holds it."""
    queue: brokerd.Queue[bytes] = brokerd.Queue(name="visits")
    queue.put(bytes(100_000))
    with queue.claim():
        if number % 2:
            os.kill(os.getpid(), signal.SIGKILL)


def visitors() -> Iterator[None]:
    queue: brokerd.Queue[bytes] = brokerd.Queue(name="visits")
    for number in itertools.count():
        visitor = multiprocessing.Process(target=visit, args=[number])
        visitor.start()
        visitor.join()
        check(visitor.exitcode, -signal.SIGKILL if number % 2 else 0)
        if number % 2:
            check(len(queue.get()), 100_000)
        time.sleep(BETWEEN_VISITS_SECONDS)
        yield


ACTIVITIES = {
    each.__name__: each for each in (queues, bursts, claims, calls, objects, tasks, visitors)
}


def count(activity: Activity, slot: int) -> None:
    tally = open_slot(timing.job().directory, slot)
    for steps, _ in enumerate(activity(), 1):
        tally[0] = steps


def main() -> None:
    names = timing.job().activities
    counted = [partial(count, ACTIVITIES[name], slot) for slot, name in enumerate(names)]
    forks.run([put_frames, serve_ranges, *counted])


if __name__ == "__main__":
    main()
