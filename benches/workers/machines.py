"""Submits tasks to workers that have their function by name, on any daemon."""

import time

import brokerd

from . import timing
from .naps import nap

BATCH = 300


def run(count: int) -> set[int]:
    """Returns the workers that took part."""
    return set(brokerd.get([nap.remote() for _ in range(count)]))


def main() -> None:
    workers = timing.job().workers
    # Without a worker, the program would start a pool of its own.
    while not any(it["workers"] for it in brokerd.scheduler_info()["functions"]):
        time.sleep(0.01)
    while len(run(4 * workers)) < workers:
        pass
    timing.rate(lambda _: run(BATCH), each=BATCH)


if __name__ == "__main__":
    main()
