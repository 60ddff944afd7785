"""Calls of an actor, which brokerd and Ray make with the same code."""

import os
from typing import Any

import brokerd
import numpy as np

from . import timing
from .tasks import check, stream


class Echo:
    def echo(self, value: Any) -> Any:
        return value

    def last(self, array: np.ndarray) -> int:
        return int(array[-1])

    def wait(self, gate: "brokerd.Queue[None]") -> None:
        gate.get()


def start_ray() -> Any:
    # The last keeps it on loopback.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    ray.init(
        address="local",
        _node_ip_address="127.0.0.1",
        include_dashboard=False,
        object_store_memory=1 << 28,
        log_to_driver=False,
    )
    return ray


def queued(actor: Any, size: int) -> None:
    def run(calls: int) -> int:
        gate: brokerd.Queue[None] = brokerd.Queue()
        actor.wait.remote(gate)
        for number in range(calls):
            last = actor.echo.remote(number)
        gate.put(None)
        check(brokerd.get(last), calls - 1)
        return calls

    run(1000)
    timing.once(lambda: sum(run(size) for _ in range(1_000_000 // size)))


def main() -> None:
    job = timing.job()
    library = start_ray() if job.library == "Ray" else brokerd
    remote_class = library.remote(Echo)
    actor = remote_class.remote()
    if job.pattern == "stream":
        stream(actor.echo.remote, library.get, job.size)
    elif job.pattern == "idle":
        idle = [remote_class.remote() for _ in range(job.size)]
        library.get([it.echo.remote(0) for it in idle])
        stream(actor.echo.remote, library.get, 1)
    elif job.pattern == "queued":
        queued(actor, job.size)
    array = library.put(np.ones(job.size, np.uint8))
    timing.latency(lambda _: check(library.get(actor.last.remote(array)), 1))


if __name__ == "__main__":
    main()
