"""`Batches`: examples from a queue, stacked."""

import operator
from queue import Empty
from typing import Any, Self

from .._errors import EpochEnd, ShutDown
from .._queue import Queue
from . import _producers

# The most that one answer of the daemon's is sure to hold.
_MAX_COUNT = 32_768

# How long a batch may take to gather before the arena is suspected of being too small for it.
_PATIENCE_SECONDS = 1.0


class Batches:
    """An iterator over stacked batches of a queue's arrays, tuples or dictionaries.

    It takes at most `epochs` times `epoch_size` examples, and batches run on from one epoch into
    the next. `epoch_size` defaults to the `num_examples` of the queue's `Producers`. With neither,
    it counts the queue's epoch marks. The queue's shutdown ends it in any case.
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
        self._is_exact = True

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
        while self._queue is not None and len(self._examples) < self.batch_size:
            if not self._take(self._queue):
                self._queue = None
        examples, self._examples = self._examples, []
        if len(examples) < (1 if self._allows_smaller else self.batch_size):
            raise StopIteration
        # Naming this class, as `from brokerd import *` does, must not need NumPy.
        from ._stacking import stack

        return stack(examples, pad=self._pad)

    def close(self) -> None:
        """Take no more. The queue and its producers are left as they are."""
        self._queue, self._examples = None, []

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
        try:
            if self._taken == 0 and self._epoch_size is None:
                # Producers that this process knows nothing of declare the size in their headers.
                message = queue.get_message()
                self._epoch_size = _producers.size_in(message.headers)
                taken = [message.item]
            else:
                taken = self._get_many(queue, min(count, _MAX_COUNT))
        except EpochEnd:
            self._marks += 1
        except ShutDown:
            return False
        else:
            self._examples += taken
            self._taken += len(taken)
        return True

    def _get_many(self, queue: Queue[Any], count: int) -> list[Any]:
        """Whole batches keep competing consumers from splitting the last few between them."""
        while self._is_exact:
            try:
                return queue.get_many(count, True, _PATIENCE_SECONDS, exact=True, allow_short=True)
            except Empty:
                arena = queue._handle().client.status()["arena"]
                self._is_exact = arena["live_bytes"] < arena["budget_bytes"] // 2
        return queue.get_many(count)
