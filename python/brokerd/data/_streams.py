"""Loads the batches of an iterable dataset, and takes it up again at a bookmark."""

import contextlib
import inspect
import logging
import pickle
from typing import Any

from . import _datasets, _random
from ._blame import locate, summary
from ._fetch import Missing, Recipe, Skips, Task, Watcher
from ._progress import Bookmark

_log = logging.getLogger("brokerd.data")


class StreamFetcher:
    def __init__(self, recipe: Recipe, watcher: Watcher, start: Bookmark, run: int) -> None:
        """`start` is a place in `run`."""
        self._recipe, self._watcher = recipe, watcher
        self._start, self._start_run = start, run
        self._run: int | None = None
        self._stream: Any = None
        self._batches = self._samples = 0
        self._is_exhausted = self._was_loaded = self._has_warned = False
        self._opening: tuple[_random.State, ...] = ()

    def load(self, task: Task, skips: Skips) -> Any:
        """What to collate, or a `Missing`."""
        if task.run != self._run:
            self.open(task)
        samples = self._next_batch(task, skips)
        if self._was_loaded:
            self._was_loaded = False
            _datasets.forget_loaded_state(self._recipe.dataset)
            if samples is Missing.EXHAUSTED and self._samples == 1:
                # The state was that of the end of the epoch before.
                self.open(task)
                samples = self._next_batch(task, skips)
        return samples

    def bookmark(self) -> Bookmark:
        saved = self._start.saved if self._stream is None else self._save()
        return Bookmark(self._batches, self._samples, self._is_exhausted, saved, self._opening)

    def open(self, task: Task) -> None:
        start = self._start if task.run == self._start_run else self._start.for_next_epoch()
        self._run, self._stream, self._opening = task.run, None, start.opening
        self._batches, self._samples, self._is_exhausted = start.batches, start.samples, True
        if start.is_exhausted:
            return
        self._start = Bookmark()
        if self._recipe.replays:
            return self._replay(task, start)

        dataset = self._recipe.dataset
        of_dataset, of_iterator = pickle.loads(start.saved) if start.saved else (None, None)
        self._watcher.show_unsaved(not _datasets.is_stateful(dataset))
        _datasets.set_state_of(dataset, of_dataset)
        self._was_loaded = of_dataset is not None
        if self._was_loaded and not start.batches:
            # The state may hold the number of the epoch before.
            _datasets.set_epochs(_datasets.parts(dataset), task.brief.dataset_epochs)
        self._iterate(task)
        if _datasets.is_stateful(self._stream):
            self._watcher.show_unsaved(False)
            if start.batches:
                _datasets.set_state_of(self._stream, of_iterator)

    def _iterate(self, task: Task) -> None:
        self._watcher.begin_step(self._samples)
        self._note_opening(0)
        if key := task.brief.key:
            _random.seed_all(*key, "iter")
        self._stream = iter(self._recipe.dataset)
        self._is_exhausted = False

    def _note_opening(self, step: int) -> None:
        """Record the randomness of `iter` or of the first sample, or give a replay the same."""
        if step < len(self._opening):
            _random.restore(self._opening[step])
        elif self._recipe.replays and not self._recipe.is_seeded:
            self._opening += (_random.capture(),)

    def _replay(self, task: Task, start: Bookmark) -> None:
        self._batches = self._samples = 0
        with _random.preserved() if start.batches else contextlib.nullcontext():
            self._iterate(task)
            while self._batches < start.batches:
                # These have been delivered, and so have their errors.
                with contextlib.suppress(Exception):
                    self._next_batch(task, [])

    def _next_batch(self, task: Task, skips: Skips) -> Any:
        recipe, key = self._recipe, task.brief.key
        if self._batches == 0:
            self._note_opening(1)
        self._batches += 1
        samples: list[Any] = []
        while len(samples) < recipe.batch_size and not self._is_exhausted:
            number = self._samples
            self._samples += 1
            self._watcher.begin_step(number)
            if key:
                _random.seed_all(*key, number * recipe.lanes + task.position % recipe.lanes)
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

    def _save(self) -> bytes | None:
        dataset, stream = self._recipe.dataset, self._stream
        has_state = _datasets.is_stateful
        if self._recipe.replays or not (has_state(dataset) or has_state(stream)):
            return None
        try:
            of_dataset = of_iterator = dataset.state_dict() if has_state(dataset) else None
            if stream is not dataset:
                of_iterator = stream.state_dict() if has_state(stream) else None
            return pickle.dumps((of_dataset, of_iterator), 5)
        except Exception as error:
            # torch's loader never asks, so this must not end a run that needs no state.
            if not self._has_warned:
                self._has_warned = True
                _log.warning("cannot save the state of the dataset: %r", summary(error))
            return None
