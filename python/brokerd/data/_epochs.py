"""The iterator over one epoch of a loader, and the two sources of its batches."""

import abc
import contextlib
import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

from .._errors import BrokerError
from .._failures import Failure
from . import _fetch, _random
from ._fetch import Brief, IndexedFetcher, Missing, Recipe, Skips, Task, Watcher
from ._pool import Pool
from ._progress import Bookmark, Changes, Progress
from ._schedule import Schedule, Verdict
from ._streams import StreamFetcher
from ._torch import torch

_log = logging.getLogger("brokerd.data")

Drawn = Iterator[tuple[int, Any]]

if TYPE_CHECKING or torch is None:
    _Base = object
else:
    # Lightning leaves these out when it pickles a trainer.
    _Base = torch.utils.data.dataloader._BaseDataLoaderIter


class Source(abc.ABC):
    rolls_over = False
    """Whether it was resumed, and all that it has found so far is the end of the epoch."""

    def __init__(self, recipe: Recipe, progress: Progress) -> None:
        self._recipe, self.progress = recipe, progress

    @abc.abstractmethod
    def advance(self) -> Any:
        """The next task's batch, or a `Missing`. At the end, the progress is finished."""

    def close(self) -> None:  # noqa: B027
        """Call off the work that has been started."""

    def _end(self) -> Missing:
        self.progress.finished = True
        return Missing.EXHAUSTED

    def _record(self, position: int, value: object, skips: Skips, changes: Changes) -> None:
        progress = self.progress
        self.rolls_over &= value is Missing.EXHAUSTED
        if not self._recipe.is_iterable:
            progress.deliver(position)
        elif value is not Missing.EXHAUSTED:
            progress.position += 1
        if changes:
            progress.move_bookmark(position, changes)
        for index, reason in skips:
            progress.skipped.append(index)
            _log.warning("skipped sample %r: %r", index, reason)


class Epoch(_Base):
    def __init__(
        self,
        loader: Any,
        source: Source | None,
        finish: Callable[[Any], Any] | None,
        before_batch: Callable[["Epoch"], None] | None,
    ) -> None:
        self._loader, self._source = loader, source
        self._finish, self._before_batch = finish, before_batch

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._before_batch and self._source:
            self._before_batch(self)
        while source := self._source:
            batch = source.advance()
            if not isinstance(batch, Missing):
                return self._finish(batch) if self._finish else batch
            if source.progress.finished:
                self.close()
                if source.rolls_over:
                    # The state was saved on the epoch's last batch.
                    self._source = self._loader._begin(is_rollover=True)
        raise StopIteration

    def close(self) -> None:
        """Leave the epoch. Dropping the iterator does the same."""
        source, self._source = self._source, None
        if source:
            source.close()

    def restart(self) -> None:
        self.close()
        self._source = self._loader._begin()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()


class LocalSource(Source):
    """Loads each batch when it is asked for, in the trainer."""

    def __init__(
        self, recipe: Recipe, progress: Progress, brief: Brief, order: Drawn | None, start: Bookmark
    ) -> None:
        super().__init__(recipe, progress)
        self._brief, self._early = brief, start.randomness
        self._order = order or zip(itertools.count(start.batches), itertools.repeat(None))
        self._fetcher: IndexedFetcher | StreamFetcher
        if recipe.is_iterable:
            self._fetcher = StreamFetcher(recipe, Watcher(), start, run=0)
            with _random.preserved() if recipe.is_seeded else contextlib.nullcontext():
                self._fetcher.open(Task(0, brief, 0, None))
        else:
            self._fetcher = IndexedFetcher(recipe, Watcher())

    def advance(self) -> Any:
        recipe, progress = self._recipe, self.progress
        if (drawn := next(self._order, None)) is None:
            return self._end()
        task = Task(0, self._brief, *drawn)
        if not recipe.is_seeded and not (progress.early and self._early):
            return self._load(task)
        with _random.preserved():
            if recipe.is_seeded or not self._early:
                return self._load(task)
            # The global generators were saved after this batch had drawn from them.
            progress.early -= 1
            _random.restore(self._early)
            batch = self._load(task)
            self._early = _random.capture()
            return batch

    def _load(self, task: Task) -> Any:
        recipe, fetcher, batch = self._recipe, self._fetcher, None
        skips: Skips = []
        try:
            batch = fetcher.load(task, skips)
            if not isinstance(batch, Missing):
                batch = _fetch.collate(recipe, task, recipe.collate_fn, batch)
        except Exception:
            self._delivered(task, None, skips)
            raise
        self._delivered(task, batch, skips)
        return self._end() if batch is Missing.EXHAUSTED else batch

    def _delivered(self, task: Task, value: object, skips: Skips) -> None:
        self._record(task.position, value, skips, {})
        if isinstance(self._fetcher, StreamFetcher):
            self.progress.bookmarks = (self._fetcher.bookmark(),)


class PooledSource(Source):
    """Takes batches from workers."""

    def __init__(
        self, pool: Pool, progress: Progress, brief: Brief, order: Drawn | None, loader: Any
    ) -> None:
        super().__init__(pool.recipe, progress)
        self._pool, self._owner = pool, os.getpid()
        try:
            self._schedule: Schedule | None = Schedule(
                pool,
                progress,
                brief,
                order,
                prefetch_factor=loader.prefetch_factor or 2,
                in_order=loader.in_order,
                timeout=loader.timeout,
            )
        except BaseException:
            pool.close()
            raise

    def advance(self) -> Any:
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
        self._record(answer.position, answer.value, answer.skips, answer.changes)
        if isinstance(answer.value, Failure):
            raise answer.value.exception()
        if isinstance(answer.value, Verdict):
            raise answer.value.error
        return answer.value

    def close(self) -> None:
        schedule, self._schedule = self._schedule, None
        if schedule is None or os.getpid() != self._owner:
            return
        if not self._recipe.is_persistent:
            self._pool.close()
        elif self._pool.close.alive:
            try:
                self._pool.abandon_run()
            except BrokerError:
                self._pool.close()
