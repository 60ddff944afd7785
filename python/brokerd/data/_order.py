"""An epoch's order: runs the sampler, and brings it back to where a state was saved."""

import array
import contextlib
import copy
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from . import _datasets, _random, _samplers
from ._progress import Progress, SamplerMark
from ._samplers import Sampling

_END = object()

# A sampler makes its random choices in `iter` or in its first `next`.
_RECORDED_STEPS = 2


class _Tap:
    """Stands for a sampler, to reach the state of the iterator that a batch sampler makes of it."""

    def __init__(self, sampler: Any, start: SamplerMark | None) -> None:
        self._sampler, self._start = sampler, start
        self._iterator: Any = None
        self._is_stateful = self._is_exhausted = False

    def __iter__(self) -> Iterator[Any]:
        start, self._start = self._start, None
        if start:
            _datasets.set_state_of(self._sampler, start.sampler)
        self._iterator, self._is_exhausted = iter(self._sampler), False
        self._is_stateful = any(map(_datasets.is_stateful, (self._sampler, self._iterator)))
        return self._follow(start) if self._is_stateful else self._iterator

    def _follow(self, start: SamplerMark | None) -> Iterator[Any]:
        if start:
            _datasets.set_state_of(self._iterator, start.iterator)
        yield from self._iterator
        self._is_exhausted = True

    def mark(self) -> SamplerMark | None:
        if not self._is_stateful:
            return None
        sampler, iterator = map(_datasets.state_of, (self._sampler, self._iterator))
        if sampler is None and iterator is None:
            return None
        return SamplerMark(sampler, iterator, self._is_exhausted)


class Order:
    """Yields the position and the indices of each batch that `progress` has yet to deliver."""

    def __init__(
        self, sampling: Sampling, key: _random.Key | None, progress: Progress, is_restored: bool
    ) -> None:
        self._generators, self._key, self._progress = sampling.generators(), key, progress
        self._is_restored, self._steps = is_restored, 0
        self._checksum = 0
        self._start = start = progress.sampler_mark
        self._position = progress.position if start else 0
        if progress.samplers is None:
            progress.samplers = sampling.states()
        elif not start:
            sampling.set_states(progress.samplers)

        self._sampler = sampling.batch_indices
        if _samplers.is_plain_batch_sampler(self._sampler):
            self._sampler = copy.copy(self._sampler)
            self._sampler.sampler = self._tap = _Tap(self._sampler.sampler, start)
        else:
            self._sampler = self._tap = _Tap(self._sampler, start)
        self._indices = self._step(lambda: iter(self._sampler))

    def catch_up(self) -> None:
        """Draw and drop what was delivered before the state was saved."""
        while self._position < self._progress.position and self._draw() is not _END:
            pass
        progress = self._progress
        if not self._start and progress.checksum not in (None, self._checksum):
            # Going on would repeat some samples, and never deliver others.
            warnings.warn(
                "the epoch starts again from its first batch: the sampler has given another order "
                "than before the state was saved; give it state_dict and load_state_dict",
                stacklevel=2,
            )
            progress.position, progress.ahead, progress.checksum = 0, set(), None
            progress.generators, progress.randomness = [], []
            self._position = self._steps = self._checksum = 0
            self._indices = self._step(lambda: iter(self._sampler))

    def __iter__(self) -> "Order":
        return self

    def __next__(self) -> tuple[int, Any]:
        progress = self._progress
        while (indices := self._draw()) is not _END:
            position = self._position - 1
            if position >= progress.position:
                progress.checksums[position] = self._checksum
                if mark := self._tap.mark():
                    progress.drawn[position] = mark
                if position not in progress.ahead:
                    return position, indices
        if last := progress.drawn.get(self._position - 1):
            progress.drawn[self._position - 1] = last._replace(is_exhausted=True)
        raise StopIteration

    def _draw(self) -> Any:
        indices = self._step(self._next_indices)
        self._position += indices is not _END
        # Other kinds of index go unchecked.
        with contextlib.suppress(TypeError, OverflowError):
            numbers = array.array("q", indices if isinstance(indices, list) else [indices])
            self._checksum = zlib.crc32(numbers, self._checksum)
        if self._start:
            self._steps = max(self._steps, self._position + 1)
        return indices

    def _next_indices(self) -> Any:
        indices = next(self._indices, _END)
        if indices is _END and self._position == 0 and self._is_restored:
            # The sampler was given its state from the end of the epoch before.
            self._is_restored, self._indices = False, iter(self._sampler)
            indices = next(self._indices, _END)
        # They are kept for a retry, and a sampler may reuse its list.
        return list(indices) if isinstance(indices, list | Iterator) else indices

    def _step(self, action: Callable[[], Any]) -> Any:
        """Run a step of the sampler with the randomness that it had, or record what it has."""
        progress, step = self._progress, self._steps
        self._steps += 1
        if step >= len(progress.generators):
            if step < _RECORDED_STEPS:
                progress.generators.append(list(map(_random.state_of, self._generators)))
        elif step == 0 or not self._start:
            # A sampler's own state comes last, as it may hold a later one of its generator.
            _random.set_states(self._generators, progress.generators[-1 if self._start else step])

        if self._key is not None:
            with _random.preserved():
                _random.seed_all(*self._key, "order", step)
                return action()
        if step < len(progress.randomness):
            with _random.preserved():
                _random.restore(progress.randomness[step])
                return action()
        if step < _RECORDED_STEPS:
            progress.randomness.append(_random.capture())
        return action()
