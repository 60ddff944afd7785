"""Writes more than fits in memory, reads it all back, and reports the rate of both together."""

import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import payload, timing

Store = tuple[Callable[[Any], object], Callable[[], object], Callable[[], Any]]
"""How to write an array, to finish writing, and to read the next one."""


def messages(job: SimpleNamespace) -> Store:
    import brokerd

    queue: brokerd.Queue[Any] = brokerd.Queue()
    return queue.put, lambda: None, queue.get


def objects(job: SimpleNamespace) -> Store:
    import brokerd

    refs: list[Any] = []
    return (
        lambda array: refs.append(brokerd.put(array)),
        refs.reverse,
        lambda: brokerd.get(refs.pop()),
    )


def file(job: SimpleNamespace) -> Store:
    file = Path(job.directory, "plain").open("w+b", buffering=0)  # noqa: SIM115
    buffer = np.empty(job.size, np.uint8)

    def finish() -> None:
        if job.syncs:
            os.fdatasync(file.fileno())
        file.seek(0)

    def read() -> Any:
        file.readinto(buffer.data)
        return buffer

    return file.write, finish, read


def main() -> None:
    job = timing.job()
    write, finish, read = {it.__name__: it for it in (messages, objects, file)}[job.store](job)
    array, started = np.empty(job.size, np.uint8), time.perf_counter()
    for sequence in range(job.count):
        payload.write(array, sequence)
        write(array)
    finish()
    written = time.perf_counter()
    for sequence in range(job.count):
        payload.check(read(), job.size, sequence)
    ended = time.perf_counter()
    rates = {"in_rate": written - started, "out_rate": ended - written, "rate": ended - started}
    timing.report(**{name: job.count / seconds for name, seconds in rates.items()})
    signal.pause()


if __name__ == "__main__":
    main()
