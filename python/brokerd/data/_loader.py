"""`DataLoader`: its arguments, and what lasts from one epoch to the next."""

import operator
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from . import _children, _collate, _random, _samplers
from ._epochs import Epoch, LocalEpoch, PooledEpoch
from ._fetch import Recipe
from ._pool import Pool
from ._progress import Order, Progress
from ._torch import torch

T_co = TypeVar("T_co", covariant=True)

if TYPE_CHECKING or torch is None:

    class _Base(Generic[T_co]):
        pass

else:
    _Base = torch.utils.data.DataLoader

_FIXED = ("dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers")
_STATE_VERSION = 1


class DataLoader(_Base[T_co]):
    """`torch.utils.data.DataLoader`, with batches in the arena and workers that are replaced.

    With a `seed`, randomness depends on it, the epoch and the position, and never on the worker.
    With `on_error="skip"`, a sample that raises, keeps crashing or outlasts `timeout` is left out
    of its batch and listed in `skipped`. Without torch, batches are NumPy arrays.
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
    ) -> None:
        self._is_indexed = _is_indexed(dataset)
        _check_workers(num_workers, prefetch_factor, persistent_workers, multiprocessing_context)
        _check_sampling(self._is_indexed, batch_size, shuffle, sampler, batch_sampler, drop_last)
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
        # They also read these of torch's.
        self._dataset_kind = 0 if self._is_indexed else 1
        self._IterableDataset_len_called = self._iterator = None

        self._pool: Pool | None = None
        self._latest: weakref.ref[Epoch] | None = None
        self._is_started = False
        self._progress = Progress(epoch=0)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED and "_progress" in vars(self):
            raise ValueError(f"{name} should not be set after a DataLoader is made; make another")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pool": None, "_latest": None}

    def __len__(self) -> int:
        if self._is_indexed:
            return len(self._batch_indices)
        return _samplers.count_batches(len(self.dataset), self.batch_size or 1, self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        if self.timeout and not self.num_workers:
            raise ValueError(f"timeout={self.timeout} needs workers; set num_workers to 1 or more")
        if self.persistent_workers and self._latest and (previous := self._latest()):
            previous.close()
        if self._is_started:
            self._progress = Progress(self._progress.epoch + 1)
        self._is_started = True

        pool = self._pool if self._pool and self._pool.close.alive else None
        order, base_seed = self._draw(needs_seed=pool is None)
        epoch: Epoch
        if self.num_workers:
            context = _children.resolve(self.multiprocessing_context)
            pool = pool or Pool(self._recipe(), context, base_seed)
            self._pool = pool if self.persistent_workers else None
            epoch = PooledEpoch(self, self._progress, self._pinning()).start(pool, order)
        else:
            epoch = LocalEpoch(self, self._progress, self._pinning()).start(self._recipe(), order)
        self._latest = weakref.ref(epoch)
        return epoch

    @property
    def skipped(self) -> list[Any]:
        """The indices of the samples that the latest epoch has left out so far."""
        return list(self._progress.skipped)

    def state_dict(self) -> dict[str, Any]:
        """Where the latest epoch stands, in types that JSON and `torch.save` accept."""
        self._check_resumable()
        progress = self._progress
        epochs = [sampler.epoch for sampler in self._samplers_with_epochs()]
        if progress.finished:
            states = [_random.state_of(generator) for generator in self._generators()]
            progress, epochs = Progress(progress.epoch + 1, generators=[states]), []
        return {**self._identity(), **progress.to_plain(), "seed": self.seed, "samplers": epochs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next iteration go on from `state`, with its seed. Workers may differ."""
        self._check_resumable()
        for key, ours in self._identity().items():
            if state.get(key) != ours:
                raise ValueError(
                    f"the state's {key} is {state.get(key)!r} and this loader's is {ours!r}; "
                    "resume with the dataset and the arguments that it was saved with"
                )
        self._progress, self._is_started = Progress.from_plain(state), False
        if len(self._progress.generators) == 1 and not self.persistent_workers:
            # The epoch had drawn nothing yet, not even the seed of its new workers.
            states = self._progress.generators.pop()
            for generator, saved in zip(self._generators(), states, strict=True):
                _random.set_state_of(generator, saved)
        for sampler, epoch in zip(self._samplers_with_epochs(), state["samplers"], strict=False):
            sampler.set_epoch(epoch)
        if self._pool and self.seed != state["seed"]:
            self._pool = None
        self.seed = state["seed"]

    @property
    def _batch_indices(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def _draw(self, needs_seed: bool) -> tuple[Iterator[tuple[int, Any]] | None, int]:
        """The epoch's order and the workers' seed.

        Without a `seed` this makes the calls that torch makes, so that it shuffles alike.
        """

        def order() -> Iterator[tuple[int, Any]] | None:
            if not self._is_indexed:
                return None
            return iter(Order(self._batch_indices, self._generators(), self.seed, self._progress))

        if self.seed is not None:
            return order(), _random.derive(self.seed, self._progress.epoch, "workers")[0]
        if not needs_seed:
            return order(), 0
        if not self.num_workers:
            return order(), _random.draw_base_seed(self.generator)
        iter(self._batch_indices)
        base_seed = _random.draw_base_seed(self.generator)
        return order(), base_seed

    def _recipe(self) -> Recipe:
        return Recipe(
            dataset=self.dataset,
            is_iterable=not self._is_indexed,
            is_batched=self.batch_sampler is not None,
            batch_size=self.batch_size or 1,
            drop_last=self.drop_last,
            collate_fn=self.collate_fn,
            seed=self.seed,
            skips_errors=self.on_error == "skip",
            num_workers=self.num_workers,
            worker_init_fn=self.worker_init_fn,
        )

    def _pinning(self) -> Callable[[Any], Any] | None:
        if not self.pin_memory:
            return None
        if torch and torch.cuda.is_available():
            pin: Callable[[Any], Any] = torch.utils.data._utils.pin_memory.pin_memory
            return pin
        warnings.warn("pin_memory is set, but there is no GPU to pin memory for", stacklevel=3)
        return None

    def _all_samplers(self) -> list[Any]:
        return [self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None)]

    def _generators(self) -> list[Any]:
        found = [getattr(owner, "generator", None) for owner in (self, *self._all_samplers())]
        return list({id(each): each for each in found if _random.is_generator(each)}.values())

    def _samplers_with_epochs(self) -> list[Any]:
        return [s for s in self._all_samplers() if hasattr(s, "set_epoch") and hasattr(s, "epoch")]

    def _identity(self) -> dict[str, Any]:
        """What must not change between saving and resuming."""
        return {
            "version": _STATE_VERSION,
            "batch_size": self.batch_size,
            "sampler": type(self.sampler).__name__,
            "dataset_size": len(self.dataset) if hasattr(self.dataset, "__len__") else None,
            "generator_count": len(self._generators()),
        }

    def _check_resumable(self) -> None:
        if not self._is_indexed:
            raise TypeError(
                f"{type(self.dataset).__name__} is an iterable dataset, so its loader has no "
                "position to save or restore; only a dataset with __getitem__ can be resumed"
            )


def _is_indexed(dataset: object) -> bool:
    if torch and isinstance(dataset, torch.utils.data.IterableDataset):
        return False
    if hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__"):
        return True
    if isinstance(dataset, Iterable):
        return False
    raise TypeError(f"a dataset needs __getitem__ or __iter__, unlike {type(dataset).__name__}")


def _check_workers(count: int, prefetch: int | None, persistent: bool, context: object) -> None:
    if operator.index(count) < 0:
        raise ValueError(f"num_workers must be 0 or more, not {count}")
    if prefetch is not None and operator.index(prefetch) < 1:
        raise ValueError(f"prefetch_factor must be 1 or more, not {prefetch}")
    needs_workers = {
        "prefetch_factor": prefetch,
        "persistent_workers": persistent,
        "multiprocessing_context": context,
    }
    for name, value in needs_workers.items():
        if value and not count:
            raise ValueError(f"{name} needs workers; leave it out, or set num_workers to 1 or more")


def _check_sampling(
    is_indexed: bool,
    batch_size: int | None,
    shuffle: bool | None,
    sampler: object,
    batch_sampler: object,
    drop_last: bool,
) -> None:
    if not is_indexed and (shuffle or sampler is not None or batch_sampler is not None):
        raise ValueError("an iterable dataset takes no shuffle, sampler or batch_sampler")
    if sampler is not None and shuffle:
        raise ValueError("sampler is mutually exclusive with shuffle")
    if batch_sampler is not None:
        if batch_size != 1 or shuffle or sampler is not None or drop_last:
            raise ValueError(
                "batch_sampler is mutually exclusive with batch_size, shuffle, sampler "
                "and drop_last"
            )
    elif batch_size is None:
        if drop_last:
            raise ValueError("batch_size=None makes no batches, so it cannot go with drop_last")
    elif not isinstance(batch_size, int) or isinstance(batch_size, bool) or batch_size < 1:
        raise ValueError(f"batch_size must be a positive integer or None, not {batch_size!r}")
