"""Keeps a loader in step with the Lightning `Trainer` that is calling it.

Lightning tells a loader nothing in time. It starts to iterate before it names the epoch, loads no
state from the end of an epoch, saves only the first rank's, and takes one batch ahead from a loader
that has no length. So the loader finds the fit loop among its callers, and reads what it needs.
Nothing of Lightning's is imported, patched or changed.
"""

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import _datasets, _distributed
from ._history import Cue
from ._state import NO_RANK, VERSION, Plain, portable


@dataclass
class _Notes:
    """What must outlast a loader, since Lightning may ask for a new one in each epoch."""

    offset: int = 0
    """Our epoch less Lightning's, which can skip or repeat a number when it resumes."""
    taken: object = None
    """The checkpoint's list of states, once our loaders have been given theirs."""
    looks_ahead: bool = False
    """Whether it takes one batch ahead. What tells is gone by a checkpoint after the fit."""


_notes: weakref.WeakKeyDictionary[Any, _Notes] = weakref.WeakKeyDictionary()


def find(loader: Any) -> "Fit | None":
    """The fit loop that trains or validates with this loader, if it is among the callers."""
    frame: Any = sys._getframe(1)
    callers = set()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        callers.add((module.rpartition(".")[2], frame.f_code.co_name))
        if module.endswith(".loops.fit_loop") and "self" in frame.f_locals:
            loop = frame.f_locals["self"]
            is_ours = _uses(loop, loader) or _uses(loop.epoch_loop.val_loop, loader)
            return Fit(loop, loader, callers) if is_ours else None
        frame = frame.f_back
    return None


def before_batch(loader: Any) -> Callable[[Any], None] | None:
    """What an epoch that Lightning trains on must do before each batch."""
    fit = find(loader)
    if fit is None or not fit.is_training:
        return None
    is_first = True

    def prepare(epoch: Any) -> None:
        nonlocal is_first
        # `estimated_stepping_batches` starts an iteration before the checkpoint has been read.
        if is_first and (present := find(loader)) and present.is_out_of_step():
            epoch.restart()
        is_first = False
        loader._history.set_mark(loader)

    return prepare


def _uses(loop: Any, loader: Any) -> bool:
    combined = getattr(loop, "_combined_loader", None)
    return any(each is loader for each in getattr(combined, "flattened", ()))


def _is_reporting_an_exception() -> bool:
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_name != "on_exception":
        frame = frame.f_back
    return frame is not None


def own_state(state: Plain) -> Plain:
    """This rank's part of what `Fit.save` gave."""
    ranks: list[Plain] = state.get("ranks", [state])
    rank, count = _distributed.place()
    return ranks[rank if len(ranks) == count else 0]


class Fit:
    def __init__(self, loop: Any, loader: Any, callers: set[tuple[str, str]]) -> None:
        self._loop, self._loader, self._callers = loop, loader, callers
        self._notes = _notes.setdefault(loop, _Notes())
        self._batches = loop.epoch_loop.batch_progress
        self.is_training = _uses(loop, loader) and ("evaluation_loop", "run") not in callers
        if (fetcher := loop._data_fetcher) is not None:
            prefetches = bool(getattr(fetcher, "prefetch_batches", 0))
            self._notes.looks_ahead = prefetches and fetcher.length is None

    def is_out_of_step(self) -> bool:
        self._load_forgotten_states()
        history = self._loader._history
        epoch = self._epoch_index() + self._notes.offset
        return bool(history.loaded or history.progress.epoch != epoch)

    def _load_forgotten_states(self) -> None:
        """Give our loaders the states that Lightning has read and not passed on, if it has any."""
        states = getattr(self._loop, "_combined_loader_states_to_load", None)
        is_resuming = getattr(self._loop, "_loaded_from_state_dict", True)
        if not (states and is_resuming and self.is_training) or states is self._notes.taken:
            return
        self._notes.taken = states
        loaders = list(filter(_datasets.is_stateful, self._loop._combined_loader.flattened))
        if len(loaders) != len(states):
            return
        for loader, state in zip(loaders, states, strict=True):
            if isinstance(loader, type(self._loader)) and "version" in state:
                loader.load_state_dict(state)

    def steer(self) -> bool:
        """Name the next iteration's epoch. False if Lightning has only to close a finished one."""
        self._load_forgotten_states()
        history, index = self._loader._history, self._epoch_index()
        if history.loaded and self.is_training and self._is_resuming():
            goes_on = self._loop.restarting and self._batches.current.ready > 0
            goes_on = goes_on and not self._is_on_last_batch()
            self._notes.offset = history.progress.epoch + (not goes_on) - index
            if goes_on and self._batches.is_last_batch and history.progress.finished:
                return False

        epoch = index + self._notes.offset
        # The shorter of two loaders is iterated again within an epoch.
        history.cue = Cue(epoch, is_exact=("combined_loader", "__next__") not in self._callers)
        if epoch and self.is_training:
            samplers = [self._loader.sampler, getattr(self._loader.batch_sampler, "sampler", None)]
            _datasets.set_epochs(samplers, [epoch] * len(samplers))
        return True

    def save(self) -> Plain:
        # An exception has ended the step, so its batch is to be delivered again.
        is_cut = self._batches.current.ready > self._batches.current.processed
        is_last = bool(self._batches.is_last_batch) and not is_cut
        unused = 0 if is_last else self._notes.looks_ahead + is_cut
        state = portable(self._loader._history.save(self._loader, marks_back=unused))
        # With `limit_train_batches`, the epoch ends before the loader does.
        state["finished"] |= is_last
        is_on_all_ranks = ("fit_loop", "on_save_checkpoint") in self._callers
        if _distributed.place()[1] > 1 and is_on_all_ranks and not _is_reporting_an_exception():
            return {"version": VERSION, "ranks": _distributed.from_all_ranks(state)}
        if _distributed.place()[1] > 1 and not self._loader._is_indexed:
            # If only this rank went on inside its stream, the others would wait for it at the end.
            state["rank"] = NO_RANK
        return state

    def _is_resuming(self) -> bool:
        return bool(self._loop.restarting or getattr(self._loop, "_loaded_from_state_dict", False))

    def _is_on_last_batch(self) -> bool:
        """Whether the checkpoint was saved as the last batch ended, so that a new epoch follows."""
        total = self._batches.total
        return bool(self._batches.is_last_batch and total.completed < total.processed)

    def _epoch_index(self) -> int:
        """Lightning's number for the epoch that is running, or is about to."""
        epochs = self._loop.epoch_progress
        is_open = epochs.total.processed == epochs.total.started - 1
        return int(epochs.current.processed + (is_open and self._is_on_last_batch()))
