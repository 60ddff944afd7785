"""The machine's processors and GPUs, and how a worker is told of its share."""

import glob
import os

from .surroundings import Environment

GPU_VARIABLE = b"CUDA_VISIBLE_DEVICES"

# torch reads the first.
_THREAD_VARIABLES = (b"OMP_NUM_THREADS", b"OPENBLAS_NUM_THREADS", b"MKL_NUM_THREADS")

# What those were set to for a worker, which tells that from the user's own choice.
_DEFAULT_THREADS = b"BROKERD_WORKER_THREADS"


def count_processors() -> int:
    return len(os.sched_getaffinity(0))


def gpus(count: int | None) -> list[str]:
    """The first `count` of those that this process may use, or all."""
    if (visible := os.environb.get(GPU_VARIABLE)) is None:
        return [
            str(it) for it in range(len(glob.glob("/dev/nvidia[0-9]*")) if count is None else count)
        ]
    found: list[str] = []
    for name in map(str.strip, os.fsdecode(visible).split(",")):
        # CUDA also ends the list at the first entry that is no device.
        if not (name.isdecimal() or name.startswith(("GPU-", "MIG-"))) or name in found:
            break
        found.append(name)
    if count is not None and count > len(found):
        raise ValueError(f"num_gpus is {count}, but CUDA_VISIBLE_DEVICES has only {len(found)}")
    return found[:count]


def with_threads(environment: Environment, processors: float) -> Environment:
    """With that many threads for BLAS and torch, unless the user has chosen a number."""
    ours = environment.get(_DEFAULT_THREADS)
    if any(environment.get(name, ours) != ours for name in _THREAD_VARIABLES):
        return environment
    threads = b"%d" % max(1, processors)
    return environment | dict.fromkeys([*_THREAD_VARIABLES, _DEFAULT_THREADS], threads)
