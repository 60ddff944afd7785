"""The iterators over one epoch of a loader."""

import abc
import contextlib
import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, Self

from .._errors import BrokerError
from .._failures import Failure
from . import _fetch, _random
from ._fetch import Missing, Recipe, Skips, Task
from ._pool import Pool
from ._progress import Progress
from ._schedule import Schedule, Verdict

_log = logging.getLogger("brokerd.data")


class Epoch(abc.ABC):
    def __init__(self, loader: Any, progress: Progress, finish: Callable[[Any], Any] | None):
        self._loader, self._progress, self._finish = loader, progress, finish
        self._is_closed = False

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        while not self._is_closed:
            batch = self._advance()
            if not isinstance(batch, Missing):
                return self._finish(batch) if self._finish else batch
        raise StopIteration

    def close(self) -> None:
        """Leave the epoch. Dropping the iterator does the same."""
        self._is_closed = True

    @abc.abstractmethod
    def _advance(self) -> Any:
        """The next task's batch, or a `Missing`."""

    def _end(self) -> Missing:
        self._progress.finished = True
        self.close()
        return Missing.EXHAUSTED

    def _record(self, position: int, skips: Skips) -> None:
        if self._loader._is_indexed:
            self._progress.deliver(position)
        for index, reason in skips:
            self._progress.skipped.append(index)
            _log.warning("skipped sample %r: %r", index, reason)


class LocalEpoch(Epoch):
    """Loads each batch when it is asked for, in the trainer."""

    def start(self, recipe: Recipe, order: Iterator[tuple[int, Any]] | None) -> Self:
        self._recipe = recipe
        self._order = order or zip(itertools.count(), itertools.repeat(None))
        self._fetcher = _fetch.fetcher(recipe, lambda step: None)
        return self

    def _advance(self) -> Any:
        recipe, drawn = self._recipe, next(self._order, None)
        if drawn is None:
            return self._end()
        task = Task(0, self._progress.epoch, *drawn)
        skips: Skips = []
        try:
            with contextlib.nullcontext() if recipe.seed is None else _random.preserved():
                batch = self._fetcher.load(task, skips)
                if not isinstance(batch, Missing):
                    batch = _fetch.collate(recipe, task, recipe.collate_fn, batch)
        except Exception:
            self._record(task.position, skips)
            raise
        self._record(task.position, skips)
        return self._end() if batch is Missing.EXHAUSTED else batch


class PooledEpoch(Epoch):
    """Takes batches from workers."""

    _schedule: Schedule | None = None

    def start(self, pool: Pool, order: Iterator[tuple[int, Any]] | None) -> Self:
        loader = self._loader
        self._pool, self._owner = pool, os.getpid()
        try:
            self._schedule = Schedule(
                pool,
                self._progress.epoch,
                order,
                prefetch_factor=loader.prefetch_factor or 2,
                in_order=loader.in_order,
                timeout=loader.timeout,
            )
        except BaseException:
            pool.close()
            raise
        return self

    def _advance(self) -> Any:
        if self._schedule is None:
            raise RuntimeError("this epoch was cut short by an error; iterate the loader again")
        try:
            answer = self._schedule.next()
        except BaseException:
            # A batch may have been lost on its way, and a worker may be stuck.
            self._schedule = None
            self._pool.close()
            raise
        if answer is None:
            return self._end()
        self._record(answer.position, answer.skips)
        if isinstance(answer.value, Failure):
            raise answer.value.exception()
        if isinstance(answer.value, Verdict):
            raise answer.value.error
        return answer.value

    def close(self) -> None:
        super().close()
        schedule, self._schedule = self._schedule, None
        if schedule is None or os.getpid() != self._owner:
            return
        if not self._loader.persistent_workers:
            self._pool.close()
        elif self._pool.close.alive:
            try:
                self._pool.abandon_run()
            except BrokerError:
                self._pool.close()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()
