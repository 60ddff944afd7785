"""Loads the samples of one batch, in a worker or in the trainer."""

import contextlib
import enum
import inspect
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import _random
from ._blame import locate, summary

# The steps of a task that are not one sample's. Those that are have its offset for a number.
TOGETHER, COLLATING = -1, -2

Skips = list[tuple[Any, str]]
"""The index of each sample that was left out, and why."""


class Missing(enum.Enum):
    """Why a task has no batch."""

    SKIPPED = enum.auto()
    EXHAUSTED = enum.auto()


@dataclass(frozen=True)
class Recipe:
    """What it takes to make a loader's batches."""

    dataset: Any
    is_iterable: bool
    is_batched: bool
    batch_size: int
    drop_last: bool
    collate_fn: Callable[[Any], Any]
    seed: int | None
    skips_errors: bool
    num_workers: int
    worker_init_fn: Callable[[int], object] | None

    @property
    def lanes(self) -> int:
        """How many separate streams there are. A position's is its remainder by this."""
        return max(self.num_workers, 1) if self.is_iterable else 1

    def index_at(self, task: "Task", offset: int) -> Any:
        return list(task.indices)[offset] if self.is_batched else task.indices

    def describe(self, task: "Task", step: int) -> str:
        """What a step of a task works on, for an error."""
        if self.is_iterable:
            what = f"sample {step}" if step >= 0 else f"batch {task.position // self.lanes}"
            return what + (f" of worker {task.position % self.lanes}" if self.lanes > 1 else "")
        if step >= 0 or not self.is_batched:
            return f"sample {self.index_at(task, step)!r}"
        brief = reprlib.Repr()
        brief.maxlist = 256
        return f"the batch of samples {brief.repr(list(task.indices))}"


class Task(NamedTuple):
    run: int
    """Tells the epochs of one pool apart, even if one is repeated."""
    epoch: int
    position: int
    indices: Any
    avoid: tuple[int, ...] = ()
    """The offsets of samples that crash or hang."""
    probe: bool = False
    """Whether `__getitems__` is first given each index alone, to find one that does."""


class IndexedFetcher:
    def __init__(self, recipe: Recipe, begin_step: Callable[[int], None]) -> None:
        self._recipe, self._begin_step = recipe, begin_step

    def load(self, task: Task, skips: Skips) -> Any:
        """What to collate, or a `Missing`."""
        recipe, dataset = self._recipe, self._recipe.dataset
        if recipe.is_batched and getattr(dataset, "__getitems__", None):
            return self._load_together(task, skips)
        self._seed(task)
        samples = self._load_each(task, skips, lambda index: dataset[index])
        if not samples and (skips or task.avoid):
            return Missing.SKIPPED
        return samples if recipe.is_batched else samples[0]

    def _seed(self, task: Task) -> None:
        if self._recipe.seed is not None:
            _random.seed_all(self._recipe.seed, task.epoch, task.position)

    def _load_each(self, task: Task, skips: Skips, load: Callable[[Any], Any]) -> list[Any]:
        recipe, samples = self._recipe, []
        for offset, index in enumerate(task.indices if recipe.is_batched else [task.indices]):
            if offset in task.avoid:
                continue
            self._begin_step(offset)
            try:
                samples.append(load(index))
            except Exception as error:
                if not recipe.skips_errors:
                    raise locate(error, f"in {recipe.describe(task, offset)}")  # noqa: B904
                skips.append((index, summary(error)))
        return samples

    def _load_together(self, task: Task, skips: Skips) -> Any:
        load = self._recipe.dataset.__getitems__

        def attempt(indices: Any) -> Any:
            self._seed(task)
            self._begin_step(TOGETHER)
            try:
                return load(indices)
            except Exception as error:
                raise locate(error, f"in {self._recipe.describe(task, TOGETHER)}")  # noqa: B904

        def probe(index: Any) -> Any:
            load([index])
            return index

        if task.probe:
            sound = self._load_each(task, skips, probe)
        else:
            try:
                return attempt(task.indices)
            except Exception:
                sound = self._load_each(task, skips, probe)
                if not skips:
                    raise
        return attempt(sound) if sound else Missing.SKIPPED


class StreamFetcher:
    def __init__(self, recipe: Recipe, begin_step: Callable[[int], None]) -> None:
        self._recipe, self._begin_step = recipe, begin_step
        self._run = -1
        self._batches = self._samples = 0

    def load(self, task: Task, skips: Skips) -> Any:
        """What to collate, or a `Missing`."""
        number = task.position // self._recipe.lanes
        if task.run != self._run or number < self._batches:
            self._restart(task)
        # The worker that this one replaces has delivered these, and their errors.
        while self._batches < number:
            with contextlib.suppress(Exception):
                self._next_batch(task, [])
        return self._next_batch(task, skips)

    def _restart(self, task: Task) -> None:
        self._run, self._batches, self._samples = task.run, 0, 0
        self._stream: Any = None
        self._is_exhausted = False

    def _next_batch(self, task: Task, skips: Skips) -> Any:
        recipe = self._recipe
        self._batches += 1
        if self._stream is None and not self._is_exhausted:
            self._open(task)
        samples: list[Any] = []
        while len(samples) < recipe.batch_size and not self._is_exhausted:
            number = self._samples
            self._samples += 1
            self._begin_step(number)
            if recipe.seed is not None:
                position = number * recipe.lanes + task.position % recipe.lanes
                _random.seed_all(recipe.seed, task.epoch, position)
            try:
                samples.append(next(self._stream))
            except StopIteration:
                self._is_exhausted = True
            except Exception as error:
                # A generator ends when it raises, so to skip would be to lose the rest unnoticed.
                if not recipe.skips_errors or inspect.isgenerator(self._stream):
                    raise locate(error, f"in {recipe.describe(task, number)}")  # noqa: B904
                skips.append((number, summary(error)))
        if not samples or (recipe.drop_last and len(samples) < recipe.batch_size):
            return Missing.EXHAUSTED
        return samples if recipe.is_batched else samples[0]

    def _open(self, task: Task) -> None:
        self._begin_step(0)
        if self._recipe.seed is not None:
            _random.seed_all(self._recipe.seed, task.epoch, "iter")
        try:
            self._stream = iter(self._recipe.dataset)
        finally:
            self._is_exhausted = self._stream is None


def fetcher(recipe: Recipe, begin_step: Callable[[int], None]) -> IndexedFetcher | StreamFetcher:
    return (StreamFetcher if recipe.is_iterable else IndexedFetcher)(recipe, begin_step)


def collate(recipe: Recipe, task: Task, function: Callable[[Any], Any], samples: Any) -> Any:
    try:
        return function(samples)
    except Exception as error:
        raise locate(error, f"in collating {recipe.describe(task, COLLATING)}")  # noqa: B904
