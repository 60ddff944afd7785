"""What lasts from one epoch of a loader to the next: counts epochs, and saves and restores them."""

import dataclasses
import warnings
from typing import Any, NamedTuple

from . import _datasets, _distributed, _random, _state
from ._progress import Bookmark, Progress
from ._samplers import Sampling
from ._state import Checkpoint, Plain


class Cue(NamedTuple):
    """What a framework says of the next iteration."""

    epoch: int
    is_exact: bool
    """Whether to name an epoch again is to ask for the same batches again."""
    position: int = 0
    """How many batches to pass over."""


class Beginning(NamedTuple):
    progress: Progress
    is_restored: bool
    """Whether the workers and the samplers start from a loaded state."""
    is_resumed: bool
    """Whether the epoch had delivered batches before that state was saved."""


class History:
    """Its methods take the loader, so that a dropped loader is freed, with its workers, at once."""

    def __init__(self) -> None:
        self.progress = Progress(epoch=-1, finished=True)
        self.cue: Cue | None = None
        self.loaded: Checkpoint | None = None
        self._loaded_state: Plain = {}
        self._marks: tuple[Progress, ...] = ()
        """The progress before the last two loads, whose batches a framework may not have used."""

    def set_mark(self, loader: Any) -> None:
        mark = self.progress.snapshot()
        self._marks = (*self._marks[-1:], mark)
        if loader.seed is None and not loader.num_workers and mark.bookmarks:
            mark.bookmarks = (mark.bookmarks[0].with_randomness(_random.capture()),)

    def begin(self, loader: Any) -> Beginning:
        """Start the next epoch, or take up the one that was loaded."""
        loaded, cue, last = self.loaded, self.cue, self.progress
        self.loaded, self.cue, self._marks = None, None, ()
        sampling, lanes = Sampling(loader), max(loader.num_workers, 1)
        if loaded:
            if loaded.randomness:
                _random.restore_deferred()
            _random.set_states(sampling.generators(), loaded.generators)
            if not last.finished and (cue is None or cue.epoch == last.epoch):
                last.bookmarks = last.bookmarks or (Bookmark(),) * lanes
                return Beginning(last, True, bool(last.position or last.ahead))
            # The program may have named this epoch already, and a state may hold the last.
            epochs = _epochs_of(sampling.samplers)
            sampling.set_states(loaded.samplers)
            _datasets.set_epochs(sampling.samplers, epochs)

        progress = self.progress = Progress(last.epoch + 1, bookmarks=(Bookmark(),) * lanes)
        progress.sampler_epochs = _epochs_of(sampling.samplers)
        progress.dataset_epochs = _epochs_of(_datasets.parts(loader.dataset))
        named = [n for n in progress.sampler_epochs + progress.dataset_epochs if n is not None]
        if cue := cue or (Cue(max(named), is_exact=False) if named else None):
            progress.epoch, progress.position = cue.epoch, cue.position
            progress.lap = last.lap + 1 if cue.epoch == last.epoch and not cue.is_exact else 0
        return Beginning(progress, loaded is not None, False)

    def save(self, loader: Any, marks_back: int = 0) -> Plain:
        if self.loaded:
            return dict(self._loaded_state)
        progress, sampling = self.progress, Sampling(loader)
        if marks_back and self._marks:
            mark = self._marks[-marks_back:][0]
            progress = dataclasses.replace(mark, early=progress.position - mark.position)
        is_on_last_batch = loader._is_indexed and progress.position == _length(loader)
        if progress.sampler_mark and is_on_last_batch:
            last = progress.sampler_mark._replace(is_exhausted=True)
            progress = dataclasses.replace(progress, sampler_mark=last)
        checkpoint = Checkpoint(
            _identity(loader),
            progress,
            loader.seed,
            sampling.rank(),
            loader.num_workers,
            _random.capture() if loader.seed is None else None,
            list(map(_random.state_of, sampling.generators())),
            sampling.states(),
            is_on_last_batch,
        )
        return _state.to_plain(checkpoint)

    def load(self, loader: Any, plain: Plain, is_strict: bool) -> None:
        """Unless `is_strict`, an epoch that cannot be taken up starts again, with a warning."""
        checkpoint = _state.from_plain(plain, loader.persistent_workers)
        progress, sampling = checkpoint.progress, Sampling(loader)
        as_given, mark = _state.to_plain(checkpoint), progress.sampler_mark
        # A sampler's state after its last index may look like that before its first.
        progress.finished |= bool(mark and mark.is_exhausted)
        is_other_rank = checkpoint.rank not in (None, sampling.rank())

        if checkpoint.is_on_last_batch:
            # The epoch is taken up only for the draws that its end makes, if it still can be.
            progress.checksum = None
            pairs = zip(progress.sampler_epochs, _epochs_of(sampling.samplers), strict=False)
            has_moved_on = any((present or 0) > (saved or 0) for saved, present in pairs)
            progress.finished |= has_moved_on or bool(_misfit(loader, checkpoint, is_other_rank))

        if not progress.finished:
            misfit = _misfit(loader, checkpoint, is_other_rank)
            if misfit and is_strict:
                raise ValueError(f"{misfit}; resume with the arguments that it was saved with")
            if _is_unsaved(loader, progress):
                misfit = misfit or (
                    f"the iterable dataset {type(loader.dataset).__name__} has no state; give it "
                    "state_dict and load_state_dict, or pass replay=True if it repeats itself"
                )
            if misfit:
                warnings.warn(
                    f"the epoch starts again from its first batch: {misfit}", stacklevel=3
                )
                progress = checkpoint.progress = Progress(
                    progress.epoch,
                    progress.lap,
                    sampler_epochs=progress.sampler_epochs,
                    dataset_epochs=progress.dataset_epochs,
                )

        if is_other_rank:
            # Ranks would draw the same noise.
            checkpoint.randomness, progress.base_seed, progress.bookmarks = None, None, ()
            progress.checksum = None
        elif checkpoint.workers != loader.num_workers:
            # With the same seed, other workers would repeat the draws of the delivered batches.
            if progress.base_seed is not None:
                progress.base_seed = _random.derive(progress.base_seed, progress.position)[0]
            is_one_stream = not loader._is_indexed and not progress.finished
            kept = progress.bookmarks if is_one_stream else ()
            progress.bookmarks = tuple(each.with_randomness(None) for each in kept)
        if len(checkpoint.generators) != len(sampling.generators()) and progress.finished:
            checkpoint.generators = []

        _restore_epochs(sampling.samplers, progress.sampler_epochs, progress.finished)
        _restore_epochs(_datasets.parts(loader.dataset), progress.dataset_epochs, progress.finished)
        if checkpoint.randomness:
            _random.defer_restoring(checkpoint.randomness)
        self.loaded, self.progress, self._marks = checkpoint, progress, ()
        self._loaded_state = as_given
        # A seed that the program has added since counts from the next epoch on.
        if checkpoint.seed is not None or not progress.finished:
            loader.seed = checkpoint.seed


def can_resume(loader: Any, plain: Plain) -> bool:
    """Whether loading this state would take up its epoch at its position."""
    checkpoint = _state.from_plain(plain, loader.persistent_workers)
    is_other_rank = checkpoint.rank not in (None, Sampling(loader).rank())
    return not (
        _misfit(loader, checkpoint, is_other_rank) or _is_unsaved(loader, checkpoint.progress)
    )


def _is_unsaved(loader: Any, progress: Progress) -> bool:
    is_unsaved = any(each.is_unsaved for each in progress.bookmarks)
    return is_unsaved and not _datasets.is_replayed(loader.dataset, loader.replay)


def _epochs_of(owners: list[Any]) -> list[int | None]:
    return list(map(_datasets.epoch_of, _datasets.with_epochs(owners)))


def _restore_epochs(owners: list[Any], epochs: list[int | None], is_finished: bool) -> None:
    if is_finished:
        # The program may have named the next epoch already.
        pairs = zip(epochs, _epochs_of(owners), strict=False)
        epochs = [max(saved, present or 0) if saved else None for saved, present in pairs]
    _datasets.set_epochs(owners, epochs)


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except TypeError:
        return None


def _identity(loader: Any) -> Plain:
    sampling = Sampling(loader)
    ranks = sampling.setting("num_replicas") or sampling.setting("num_processes")
    return {
        "batch_size": loader.batch_size or sampling.setting("batch_size"),
        "sampler": type(loader.sampler).__name__,
        "dataset_size": _length(loader.dataset) if loader._is_indexed else None,
        "number of ranks": ranks if loader._is_indexed else _distributed.place()[1],
        "number of generators": len(sampling.generators()),
        "number of streams": None if loader._is_indexed else max(loader.num_workers, 1),
    }


def _misfit(loader: Any, checkpoint: Checkpoint, is_other_rank: bool) -> str | None:
    """Why the saved position means nothing to this loader."""
    ours = _identity(loader)
    if checkpoint.rank is None:
        # The first format did not look inside a batch sampler.
        ours["batch_size"] = loader.batch_size
    for name, saved in checkpoint.identity.items():
        if saved != ours[name]:
            return f"the state's {name} is {saved!r} and this loader's is {ours[name]!r}"
    if is_other_rank and not loader._is_indexed and checkpoint.progress.position:
        whose = "one rank alone" if checkpoint.rank == _state.NO_RANK else f"rank {checkpoint.rank}"
        return f"the state is that of {whose}, and each rank has its own stream"
    return None
