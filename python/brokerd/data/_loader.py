"""`DataLoader`: its arguments and its methods."""

import copy
import operator
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from .. import _children
from . import (
    _accelerate,
    _arguments,
    _collate,
    _datapipes,
    _datasets,
    _lightning,
    _samplers,
    _state,
)
from ._epochs import Epoch, Source
from ._history import History
from ._pool import Pool
from ._samplers import Sampling
from ._start import start_epoch
from ._torch import torch

T_co = TypeVar("T_co", covariant=True)

if TYPE_CHECKING or torch is None:

    class _Base(Generic[T_co]):
        pass

else:
    _Base = torch.utils.data.DataLoader

_FIXED = ("dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers")


class DataLoader(_Base[T_co]):
    """`torch.utils.data.DataLoader`, with batches in the arena and workers that are replaced.

    With a `seed`, randomness depends on it, the epoch and the position, and never on the worker.
    With `on_error="skip"`, a sample that raises, keeps crashing or outlasts `timeout` is left out
    of its batch and listed in `skipped`. With `replay=True`, an iterable dataset is taken up again
    by running it from its start. Without torch, batches are NumPy arrays.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: _children.Context = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        replay: bool | None = None,
    ) -> None:
        self._is_indexed = _datasets.is_indexed(dataset)
        if _datapipes.is_pipe(dataset):
            dataset = _datapipes.wrap(dataset, shuffle)
            shuffle = shuffle and self._is_indexed
        _arguments.check_workers(
            num_workers, prefetch_factor, persistent_workers, multiprocessing_context
        )
        _arguments.check_sampling(
            self._is_indexed, batch_size, shuffle, sampler, batch_sampler, drop_last
        )
        if not timeout >= 0:
            raise ValueError(f"timeout must be 0, for none, or more seconds, not {timeout}")
        if on_error not in ("raise", "skip"):
            raise ValueError(f"on_error must be 'raise' or 'skip', not {on_error!r}")

        if not self._is_indexed:
            sampler = _samplers.Endless()
        elif sampler is None:
            sampler = _samplers.sampler(dataset, bool(shuffle), generator)
        if batch_sampler is not None:
            batch_size = None
        elif batch_size is not None:
            batch_sampler = _samplers.batch_sampler(sampler, batch_size, drop_last)
        if collate_fn is None:
            is_batched = batch_sampler is not None
            collate_fn = _collate.default_collate if is_batched else _collate.default_convert
        if multiprocessing_context is not None:
            multiprocessing_context = _children.resolve(multiprocessing_context)

        # Frameworks rebuild a loader from the attributes that are named like its arguments.
        self.dataset = dataset
        self.batch_size = batch_size
        self.sampler: Any = sampler
        self.batch_sampler: Any = batch_sampler
        self.num_workers = num_workers
        self.collate_fn = collate_fn
        self.pin_memory = pin_memory
        self.drop_last = drop_last
        self.timeout = timeout
        self.worker_init_fn = worker_init_fn
        self.multiprocessing_context = multiprocessing_context
        self.generator = generator
        self.prefetch_factor = prefetch_factor or (2 if num_workers else None)
        self.persistent_workers = persistent_workers
        self.pin_memory_device = pin_memory_device
        self.in_order = in_order
        self.seed = None if seed is None else operator.index(seed)
        self.on_error = on_error
        self.replay = replay
        # They also read these of torch's.
        self._dataset_kind = 0 if self._is_indexed else 1
        self._IterableDataset_len_called = None
        self._iterator: Pool | None = None
        """The persistent workers. Lightning ends torch's by clearing this attribute."""

        self._given_generators = Sampling(self).generators()
        self._latest: weakref.ref[Epoch] | None = None
        self._history = History()
        # As in torch's class of the same name. Subclasses clear it to exchange their sampler.
        self.__initialized = True
        _arguments.warn_of_crowding(num_workers)

    @property
    def timeout(self) -> float:
        timeout: float = _accelerate.timeout_of(self)
        return timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        vars(self)["timeout"] = seconds

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED and vars(self).get("_DataLoader__initialized"):
            raise ValueError(f"{name} should not be set after a DataLoader is made; make another")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        history = copy.copy(self._history)
        return vars(self) | {"_iterator": None, "_latest": None, "_history": history}

    def __len__(self) -> int:
        if self._is_indexed:
            return len(self.sampler if self.batch_sampler is None else self.batch_sampler)
        return _samplers.count_batches(len(self.dataset), self.batch_size or 1, self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        if self.timeout and not self.num_workers:
            raise ValueError(f"timeout={self.timeout} needs workers; set num_workers to 1 or more")
        previous = self._latest() if self._latest else None
        if self.persistent_workers and previous is not None:
            previous.close()
        pin, before_batch = self._pinning(), _lightning.before_batch(self)
        epoch = Epoch(self, self._begin(), pin, before_batch)
        self._latest = weakref.ref(epoch)
        return epoch

    @property
    def skipped(self) -> list[Any]:
        """The indices of the samples that the latest epoch has left out so far."""
        return list(self._history.progress.skipped)

    def state_dict(self) -> dict[str, Any]:
        """Where the latest epoch stands, in types that JSON and `torch.save` accept."""
        fit = _lightning.find(self)
        return fit.save() if fit else self._history.save(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next iteration go on from `state`, with its seed."""
        # Lightning gives every loader its state, and resumes with torch's whatever has changed.
        self._load(_lightning.own_state(state), is_strict=_lightning.find(self) is None)

    def _load(self, state: _state.Plain, is_strict: bool) -> None:
        self._history.load(self, state, is_strict)
        self._iterator = None

    def _rebuild(self, dataset: Any, **arguments: Any) -> "DataLoader[Any]":
        """A loader with these of torch's arguments, and with our own as they are here."""
        ours: dict[str, Any] = {"seed": self.seed, "on_error": self.on_error, "replay": self.replay}
        other: DataLoader[Any] = DataLoader(dataset, **arguments, **ours)
        other._given_generators = self._given_generators
        return other

    def _begin(self, is_rollover: bool = False) -> Source | None:
        if (fit := _lightning.find(self)) and not fit.steer():
            return None
        return start_epoch(self, is_rollover)

    def _pinning(self) -> Callable[[Any], Any] | None:
        if not self.pin_memory:
            return None
        # Before 2.6, torch has no `accelerator`.
        if torch and getattr(torch, "accelerator", torch.cuda).is_available():
            pin: Callable[[Any], Any] = torch.utils.data._utils.pin_memory.pin_memory
            return pin
        warnings.warn("pin_memory is set, but there is no GPU or other accelerator", stacklevel=3)
        return None
