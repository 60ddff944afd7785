"""Tasks on two workers, through `@remote` or an executor."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import brokerd
import numpy as np

from . import timing

WORKERS = 2

Submit = Callable[..., Any]
Collect = Callable[[list[Any]], list[Any]]


def echo(value: Any) -> Any:
    return value


def open_pool(name: str) -> tuple[Submit, Collect]:
    if name == "brokerd":
        brokerd.Workers(WORKERS)
        return brokerd.remote(echo).remote, brokerd.get
    executor = (brokerd.Executor if name == "brokerd.Executor" else ProcessPoolExecutor)(WORKERS)
    return lambda value: executor.submit(echo, value), lambda sent: [it.result() for it in sent]


def check(got: object, sent: object) -> None:
    if got != sent:
        raise ValueError(f"got {got!r} for {sent!r}")


def stream(submit: Submit, collect: Collect, batch: int) -> None:
    """Submits a batch of tasks and then collects them. A step is one task."""
    results: list[Any] = []

    def step(sequence: int) -> None:
        results.append(submit(sequence))
        if len(results) == batch:
            check(collect(results), list(range(sequence + 1 - batch, sequence + 1)))
            results.clear()

    timing.rate(step, warm_up=batch, stride=batch)


def graph(size: int) -> None:
    """A binary tree of about `size` tasks, all of which wait until it has been submitted."""
    brokerd.Workers(WORKERS)
    add = brokerd.remote(lambda a, b: a + b).remote

    def run(leaves: int) -> int:
        gate: brokerd.Promise[int] = brokerd.Promise()
        level = [add(gate.ref, 0) for _ in range(leaves)]
        while len(level) > 1:
            level = [*map(add, level[0::2], level[1::2]), *level[len(level) & ~1 :]]
        gate.fulfil(1)
        check(brokerd.get(level[0]), leaves)
        return 2 * leaves - 1

    run(1000)
    timing.once(lambda: run(size // 2))


def main() -> None:
    job = timing.job()
    if job.pattern == "graph":
        graph(job.size)
    elif job.pattern == "get":
        ref = brokerd.put(np.ones(job.size, np.uint8))
        timing.latency(lambda _: check(brokerd.get(ref)[-1], 1))
    submit, collect = open_pool(job.pool)
    if job.pattern == "stream":
        stream(submit, collect, job.size)
    elif job.pattern == "round-trip":
        timing.latency(lambda sequence: check(collect([submit(sequence)]), [sequence]))
    array = np.ones(job.size, np.uint8)
    timing.latency(lambda _: check(collect([submit(array)])[0][-1], 1), warm_up=3)


if __name__ == "__main__":
    main()
