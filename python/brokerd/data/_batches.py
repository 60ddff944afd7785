"""`Batches`: examples from a queue, stacked."""

import operator
import os
import time
import weakref
from queue import Empty
from typing import Any, NamedTuple, Self

from .._errors import ArenaFull, EpochEnd, ShortBatch, ShutDown
from .._queue import Queue
from . import _producers

# The most that one answer of the daemon's is sure to hold.
_MAX_COUNT = 32_768

# How long a batch may take to gather before the arena is suspected of being too small for it.
_PATIENCE_SECONDS = 1.0

# How often to look whether the next epoch has brought enough to fill up a short rest.
_LOOK_INTERVAL_SECONDS = 0.005


class _Rest(NamedTuple):
    """What one `Batches` leaves for the next on the same `Queue` object in the same process."""

    process: int
    mark: int | None
    """The mark that ends the epoch of the examples that were left queued."""
    examples: list[Any]
    """Those that it had taken already."""


_rests: weakref.WeakKeyDictionary[Queue[Any], _Rest] = weakref.WeakKeyDictionary()


class Batches:
    """An iterator over stacked batches of a queue's arrays, tuples or dictionaries.

    It takes at most `epochs` times `epoch_size` examples, and batches run on from one epoch into
    the next. `epoch_size` defaults to the `num_examples` of the queue's `Producers`. With neither,
    it counts the queue's epoch marks. The queue's shutdown ends it in any case. A rest that is too
    short for a batch stays queued, and runs on into the next `Batches`.
    """

    def __init__(
        self,
        queue: Queue[Any],
        batch_size: int = 128,
        *,
        epochs: int | None = 1,
        epoch_size: int | None = None,
        allow_smaller_final_batch: bool = False,
        pad: bool = False,
    ) -> None:
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be 1 or more, not {batch_size}")
        _producers.check_counts(epochs=epochs, epoch_size=epoch_size)
        self.batch_size = batch_size
        self._queue: Queue[Any] | None = queue
        self._epochs, self._epoch_size = epochs, epoch_size
        self._allows_smaller, self._pad = allow_smaller_final_batch, pad
        self._taken = self._marks = 0
        self._examples: list[Any] = []
        self._is_exact = self._is_new = True
        self._needs_size = epoch_size is None
        self._short_mark: int | None = None

    @property
    def num_examples(self) -> int | None:
        """The size of an epoch, if it is known."""
        if self._epoch_size is None and self._queue is not None:
            self._epoch_size = _producers.declared_size(self._queue)
        return self._epoch_size

    @property
    def closed(self) -> bool:
        return self._queue is None

    def __len__(self) -> int:
        budget = self._budget()
        if budget is None:
            raise TypeError("the number of batches is unknown without epochs and epoch_size")
        return -(-budget // self.batch_size)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if (queue := self._queue) is None:
            raise StopIteration
        if self._is_new:
            self._inherit(queue)
        has_ended, size = False, self.batch_size
        while len(self._examples) < size and not has_ended:
            has_ended = not self._take(queue)
        examples = []
        if self._allows_smaller or not has_ended:
            examples, self._examples = self._examples[:size], self._examples[size:]
        if has_ended:
            self.close()
        if not examples:
            raise StopIteration
        # Naming this class, as `from brokerd import *` does, must not need NumPy.
        from ._stacking import stack

        return stack(examples, pad=self._pad)

    def close(self) -> None:
        """Take no more. The queue and its producers are left as they are."""
        if self._queue is not None and (self._examples or self._short_mark is not None):
            _rests[self._queue] = _Rest(os.getpid(), self._short_mark, self._examples)
        self._queue, self._examples = None, []

    def _inherit(self, queue: Queue[Any]) -> None:
        self._is_new, rest = False, _rests.pop(queue, None)
        if rest and rest.process == os.getpid():
            self._examples, self._taken = rest.examples, len(rest.examples)
            if rest.mark == queue._handle().marks_passed:
                self._marks = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _budget(self) -> int | None:
        """How many examples it will yield in all."""
        if self._epochs is None or self.num_examples is None:
            return None
        total = self._epochs * self.num_examples
        return total if self._allows_smaller else total - total % self.batch_size

    def _take(self, queue: Queue[Any]) -> bool:
        """Take examples towards the next batch. False once there are to be no more."""
        count, budget = self.batch_size - len(self._examples), self._budget()
        if budget is not None:
            count = min(count, budget - self._taken)
        if count <= 0 or (budget is None and self._marks == self._epochs):
            return False
        count = min(count, _MAX_COUNT)
        try:
            if self._needs_size and self._epoch_size is None:
                self._learn_size(queue)
                return True
            try:
                taken = self._get_many(queue, count, self._allows_smaller)
            except ShortBatch:
                is_last_epoch = budget is None and self._marks + 1 == self._epochs
                if not _can_run_on(queue, count, is_last_epoch):
                    self._short_mark = queue._handle().marks_passed
                    return False
                taken = self._get_many(queue, count, allow_short=True)
        except EpochEnd:
            self._marks += 1
        except ShutDown:
            return False
        else:
            self._examples += taken
            self._taken += len(taken)
        return True

    def _learn_size(self, queue: Queue[Any]) -> None:
        """Producers that this process knows nothing of declare the size in their headers."""
        first = queue.claim()
        self._epoch_size, self._needs_size = _producers.size_in(first.headers), False
        first.release()

    def _get_many(self, queue: Queue[Any], count: int, allow_short: bool) -> list[Any]:
        """Whole batches keep competing consumers from splitting the last few between them."""
        while self._is_exact:
            try:
                return queue.get_many(
                    count, True, _PATIENCE_SECONDS, exact=True, allow_short=allow_short
                )
            except Empty:
                self._is_exact = not _is_crowded(queue)
            except ArenaFull:
                self._is_exact = False
        return queue.get_many(count)


def _can_run_on(queue: Queue[Any], count: int, is_last_epoch: bool) -> bool:
    """Wait until it is clear whether to take a short rest, since none can be put back."""
    while True:
        info = queue.info()
        if info["producer_lost"]:
            # The error lies behind the rest, and must not pass for the end of the data.
            return True
        has_enough = info["ready"] + info["delayed"] >= count
        if is_last_epoch or (info["shut_down"] and not has_enough):
            return False
        if has_enough or queue.full() or _is_crowded(queue):
            return True
        time.sleep(_LOOK_INTERVAL_SECONDS)


def _is_crowded(queue: Queue[Any]) -> bool:
    arena = queue._handle().client.status()["arena"]
    return bool(arena["live_bytes"] >= arena["budget_bytes"] // 2)
