"""Checks a `DataLoader`'s arguments."""

import operator
import os
import warnings


def check_workers(count: int, prefetch: int | None, persistent: bool, context: object) -> None:
    if operator.index(count) < 0:
        raise ValueError(f"num_workers must be 0 or more, not {count}")
    if prefetch is not None and operator.index(prefetch) < 1:
        raise ValueError(f"prefetch_factor must be 1 or more, not {prefetch}")
    needs_workers = {
        "prefetch_factor": prefetch,
        "persistent_workers": persistent,
        "multiprocessing_context": context,
    }
    for name, value in needs_workers.items():
        if value and not count:
            raise ValueError(f"{name} needs workers; leave it out, or set num_workers to 1 or more")


def check_sampling(
    is_indexed: bool,
    batch_size: int | None,
    shuffle: bool | None,
    sampler: object,
    batch_sampler: object,
    drop_last: bool,
) -> None:
    if not is_indexed and (shuffle or sampler is not None or batch_sampler is not None):
        raise ValueError("an iterable dataset takes no shuffle, sampler or batch_sampler")
    if sampler is not None and shuffle:
        raise ValueError("sampler is mutually exclusive with shuffle")
    if batch_sampler is not None:
        if batch_size != 1 or shuffle or sampler is not None or drop_last:
            raise ValueError(
                "batch_sampler is mutually exclusive with batch_size, shuffle, sampler "
                "and drop_last"
            )
    elif batch_size is None:
        if drop_last:
            raise ValueError("batch_size=None makes no batches, so it cannot go with drop_last")
    elif not isinstance(batch_size, int) or isinstance(batch_size, bool) or batch_size < 1:
        raise ValueError(f"batch_size must be a positive integer or None, not {batch_size!r}")


def warn_of_crowding(workers: int) -> None:
    processors = len(os.sched_getaffinity(0))
    if workers > processors:
        # It starts as torch's warning does, so that a program's filter for that still applies.
        warnings.warn(
            f"This DataLoader will create {workers} worker processes, and may use only "
            f"{processors} processors; lower num_workers, unless the workers mostly wait",
            stacklevel=3,
        )
