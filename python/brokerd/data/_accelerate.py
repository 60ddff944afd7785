"""The hook that keeps our loader inside what `accelerator.prepare` returns.

accelerate reads a loader's arguments and makes torch's loader from them. When it reads our
`timeout`, it gets an `Origin` instead, which it passes on with the rest. The hook acts only on
calls that carry one. If an `Origin` should ever reach torch's loader, it raises there.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _datasets
from ._history import Cue, can_resume
from ._samplers import Sampling
from ._state import Plain, portable
from ._torch import torch

_MAJOR_VERSION = "1"

# What the hook replaces or relies on, by module.
_NEEDED = {
    "data_loader": (
        "DataLoader",
        "DataLoaderAdapter._update_state_dict",
        "DataLoaderShard.set_epoch",
        "DataLoaderDispatcher.set_epoch",
        "DataLoaderDispatcher._fetch_batches",
        "IterableDatasetShard",
        "SkipBatchSampler",
    ),
    "accelerator": ("save_accelerator_state", "load_accelerator_state"),
}


def _misfit(reason: str) -> RuntimeError:
    return RuntimeError(
        f"brokerd's DataLoader does not fit accelerate {sys.modules['accelerate'].__version__}: "
        f"{reason}; install accelerate {_MAJOR_VERSION}.16, or give it torch's DataLoader"
    )


@dataclass(frozen=True, eq=False)
class Origin:
    loader: Any
    prepared: "_Prepared | None"

    def __lt__(self, _: object) -> bool:
        # torch's loader checks that its timeout is not negative.
        raise _misfit("it was about to be replaced by torch's")


def timeout_of(loader: Any, prepared: "_Prepared | None" = None) -> Any:
    """The loader's timeout, or an `Origin` if the code that reads it is accelerate's."""
    if sys._getframe(2).f_globals.get("__name__") != "accelerate.data_loader":
        return vars(loader)["timeout"]
    if not loader._is_indexed and not isinstance(loader.dataset, torch.utils.data.IterableDataset):
        raise TypeError(
            f"accelerate would take {type(loader.dataset).__name__} for an indexed dataset; "
            "derive it from torch.utils.data.IterableDataset"
        )
    _check_fit()
    _install()
    return Origin(loader, prepared)


def _check_fit() -> None:
    accelerate = sys.modules["accelerate"]
    if accelerate.__version__.partition(".")[0] != _MAJOR_VERSION:
        raise _misfit("its major version is another")
    for module, names in _NEEDED.items():
        for name in names:
            try:
                functools.reduce(getattr, name.split("."), getattr(accelerate, module))
            except AttributeError:
                raise _misfit(f"it has no {module}.{name}") from None


@functools.cache
def _install() -> None:
    loaders, accelerator = (vars(sys.modules[f"accelerate.{name}"]) for name in _NEEDED)
    theirs = loaders["DataLoader"]
    wrappers = {
        kind: type(kind.__name__, (mixin, kind), {})
        for mixin, kind in [
            (_Shard, loaders["DataLoaderShard"]),
            (_Dispatcher, loaders["DataLoaderDispatcher"]),
        ]
    }

    def make_loader(*args: Any, **options: Any) -> Any:
        origin = options.get("timeout")
        if not isinstance(origin, Origin):
            return theirs(*args, **options)
        return origin.loader._rebuild(*args, **options | {"timeout": origin.loader.timeout})

    def make_wrapper(kind: type, *_: object, **options: object) -> object:
        is_ours = isinstance(options.get("timeout"), Origin)
        return object.__new__(wrappers.get(kind, kind) if is_ours else kind)

    loaders["DataLoader"] = make_loader
    loaders["DataLoaderAdapter"].__new__ = staticmethod(make_wrapper)
    for name, action in zip(_NEEDED["accelerator"], (_save, _load), strict=True):
        accelerator[name] = _followed_by(accelerator[name], action)


def _followed_by(
    function: Callable[..., Any], action: Callable[["_Prepared", Path, int], None]
) -> Callable[..., Any]:
    """Have `save_state` or `load_state` also see to our loaders, with a file for each rank."""

    @functools.wraps(function)
    def both(directory: str, *args: Any, **options: Any) -> Any:
        result = function(directory, *args, **options)
        given = inspect.signature(function).bind(directory, *args, **options).arguments
        for number, loader in enumerate(given["dataloaders"]):
            if isinstance(loader, _Prepared):
                action(loader, Path(directory, f"brokerd_loader_{number}"), given["process_index"])
        return result

    return both


def _save(loader: "_Prepared", stem: Path, rank: int) -> None:
    torch.save(portable(loader.state_dict()), f"{stem}_{rank}.bin")


def _load(loader: "_Prepared", stem: Path, rank: int) -> None:
    # A program may save on its main process alone, or have saved with torch's loader.
    files = [Path(f"{stem}_{each}.bin") for each in (rank, 0)]
    if file := next(filter(Path.exists, files), None):
        state = torch.load(file, weights_only=True)
        # accelerate has restored the global generators itself.
        state["now"]["randomness"] = None
        loader.take_checkpoint(state)


def _from_first_rank(value: Any) -> Any:
    return sys.modules["accelerate.utils"].broadcast_object_list([value])[0]


# The class that each of these is mixed into is made when accelerate has been imported.
_Theirs: Any = Any if TYPE_CHECKING else object


class _Prepared(_Theirs):  # type: ignore[misc]
    """What accelerate's wrappers must do differently around our loader."""

    iteration: int
    base_dataloader: Any

    def __init__(self, dataset: Any, **options: Any) -> None:
        origin: Origin = options["timeout"]
        # Our loader has a state already, and torchdata's must not take its place.
        self._resumes_itself = options.pop("use_stateful_dataloader", False)
        self._root: _Prepared | None = None
        """The wrapper that `skip_first_batches` made this one from."""
        self._active: _Prepared | None = None
        """The one that was made from this one, if it was iterated last."""
        self._held: Plain | None = None
        """What `load_state` has read, until an iteration begins."""
        self._yielded: int | None = 0
        self._first = self._passed_over = 0
        self._is_epoch_named = self._is_spent = self._shares_seed = False
        super().__init__(dataset, **options)

        base, skipper = self.base_dataloader, sys.modules["accelerate.data_loader"].SkipBatchSampler
        count = options.get("skip_batches")
        if isinstance(indices := Sampling(base).batch_indices, skipper):
            count = indices.skip_batches
        if origin.prepared is not None and count is not None:
            self._continue(origin.prepared, count)

    def _continue(self, root: "_Prepared", count: int) -> None:
        """Skip by the position in the first wrapper's loader, where that gives the same batches."""
        self._root, self._shares_seed, held = root, root._shares_seed, root._held
        is_saved_here = held is not None and held["yielded"] == count > 0
        if not is_saved_here and root.base_dataloader.seed is None:
            self._yielded = None
            return
        self.base_dataloader, self._first = root.base_dataloader, count
        if held and is_saved_here and held["finished"]:
            self._is_spent = True
        elif held and is_saved_here and self._can_resume(held):
            root.load_state_dict(held)
            self.skip_batches = 0
        elif self.base_dataloader._is_indexed:
            self._passed_over = count

    def _can_resume(self, state: Plain) -> bool:
        return can_resume(self.base_dataloader, state)

    @property
    def timeout(self) -> Any:
        return timeout_of(self.base_dataloader, self)

    def __len__(self) -> int:
        return int(super().__len__()) - self._first * bool(self.base_dataloader._is_indexed)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._is_epoch_named = True

    def __iter__(self) -> Iterator[Any]:
        if self._is_spent:
            return
        base, root = self.base_dataloader, self if self._root is None else self._root
        if self._shares_seed:
            base.seed = _from_first_rank(base.seed)
        loaded = base._history.loaded and base._history.progress
        is_resumed = loaded and not loaded.finished and loaded.epoch == self.iteration
        if self._yielded is not None:
            self._yielded = root._yielded if is_resumed else self._first
        root._held, root._active = None, None if root is self else self
        is_exact = self._is_epoch_named or root is not self
        base._history.cue = Cue(self.iteration, is_exact, self._passed_over)
        for batch in super().__iter__():
            # accelerate names the epoch itself as it starts, which does not count.
            self._is_epoch_named = False
            if self._yielded is not None:
                self._yielded += 1
            yield batch
        self._is_epoch_named, root.iteration = False, self.iteration

    def _update_state_dict(self) -> None:
        """Called before accelerate takes a batch ahead, and at the end."""
        self.base_dataloader._history.set_mark(self.base_dataloader)

    def state_dict(self) -> Plain:
        if self._held:
            return self._held
        if self._active is not None:
            return self._active.state_dict()
        base = self.base_dataloader
        state: Plain = base._history.save(base, marks_back=1)
        state["finished"] |= self.end_of_dataloader and not base._history.loaded
        return state | {"yielded": self._yielded}

    def load_state_dict(self, state: Plain) -> None:
        self._hold(state)
        if state["finished"] or state.get("yielded", 0) is not None:
            self.base_dataloader._load(state, is_strict=False)
            self._yielded = state.get("yielded", 0)

    def take_checkpoint(self, state: Plain) -> None:
        """Inside an epoch, a program written for torch's loader goes on to skip batches."""
        if self._resumes_itself or state["finished"]:
            self.load_state_dict(state)
        else:
            self._hold(state)

    def _hold(self, state: Plain) -> None:
        self._held, self._active = {"yielded": None} | state, None
        self.iteration = state["epoch"] + state["finished"]


class _Shard(_Prepared):
    """Each rank loads its own batches."""

    synchronized_generator: Any
    rng_types: list[Any] | None

    def __init__(self, dataset: Any, **options: Any) -> None:
        origin: Origin = options["timeout"]
        super().__init__(dataset, **options)
        base, shared = self.base_dataloader, self.synchronized_generator
        if isinstance(dataset, sys.modules["accelerate.data_loader"].IterableDatasetShard):
            # Every rank runs the whole stream, and keeps its part of each batch.
            self._shares_seed = base.seed is not None
            if _datasets.is_stateful(dataset.dataset):
                dataset.state_dict = dataset.dataset.state_dict
                dataset.load_state_dict = dataset.dataset.load_state_dict
        elif base.seed is not None and shared is not None:
            if any(shared is given for given in origin.loader._given_generators):
                return
            # accelerate has made this one so that ranks shuffle alike. It would override the seed.
            for sampler in Sampling(base).samplers:
                if getattr(sampler, "generator", None) is shared:
                    sampler.generator = None
            self.synchronized_generator, self._shares_seed = None, True
            self.rng_types = [kind for kind in self.rng_types or () if kind != "generator"]


class _Dispatcher(_Prepared):
    """The first rank loads a batch for each rank, and sends them round."""

    def _can_resume(self, state: Plain) -> bool:
        return bool(_from_first_rank(super()._can_resume(state)))

    def _fetch_batches(self, iterator: Iterator[Any]) -> Any:
        super()._update_state_dict()
        return super()._fetch_batches(iterator)

    def _update_state_dict(self) -> None:
        if self.end_of_dataloader:
            super()._update_state_dict()
