"""A batch's task, and how an indexed dataset's samples are loaded for it."""

import enum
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
    is_seeded: bool
    replays: bool
    skips_errors: bool
    num_workers: int
    worker_init_fn: Callable[[int], object] | None
    in_order: bool
    is_persistent: bool
    place: tuple[int, int]
    """The trainer's rank, and the number of ranks."""

    @property
    def lanes(self) -> int:
        """How many queues of tasks there are. A position's is its remainder by this.

        Each worker has its own, since its copy of the dataset may have generators or other state.
        Out of order, the results differ from run to run anyway, so any free worker will do.
        """
        return max(self.num_workers, 1) if self.in_order or self.is_iterable else 1

    @property
    def keeps_randomness(self) -> bool:
        """Whether a worker's draws go on from one of its batches to the next, as in torch."""
        return not self.is_seeded and self.lanes >= self.num_workers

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


class Brief(NamedTuple):
    """What all tasks of an epoch have in common."""

    key: _random.Key | None
    dataset_epochs: list[int | None]
    pipe_seed: int | None


class Watcher:
    """Is told what a fetcher does. In a worker it is a `Board`."""

    def begin_step(self, step: int) -> None:
        """A call of the dataset is about to be made."""

    def show_unsaved(self, is_unsaved: bool) -> None:
        """Say whether the stream that is being opened could not be taken up by another worker."""


class Task(NamedTuple):
    run: int
    """Tells the epochs of one pool apart, even if one is repeated."""
    brief: Brief
    position: int
    indices: Any
    avoid: tuple[int, ...] = ()
    """The offsets of samples that crash or hang."""
    probe: bool = False
    """Whether `__getitems__` is first given each index alone, to find one that does."""


class IndexedFetcher:
    def __init__(self, recipe: Recipe, watcher: Watcher) -> None:
        self._recipe, self._begin_step = recipe, watcher.begin_step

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
        if key := task.brief.key:
            _random.seed_all(*key, task.position)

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
            # The draws of the batches that follow must not depend on the search.
            with _random.preserved():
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


def collate(recipe: Recipe, task: Task, function: Callable[[Any], Any], samples: Any) -> Any:
    try:
        return function(samples)
    except Exception as error:
        raise locate(error, f"in collating {recipe.describe(task, COLLATING)}")  # noqa: B904
