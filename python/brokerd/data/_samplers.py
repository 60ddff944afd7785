"""A loader's samplers. Those that it makes for itself are torch's, or these without torch."""

import itertools
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _datasets, _distributed, _random
from ._torch import torch


class Endless:
    """An iterable dataset's sampler, as there are no indices."""

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)


@dataclass
class SequentialSampler:
    data_source: Sized

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


@dataclass
class RandomSampler(SequentialSampler):
    generator: np.random.Generator | None

    def __iter__(self) -> Iterator[int]:
        yield from (self.generator or np.random).permutation(len(self)).tolist()


@dataclass
class BatchSampler:
    sampler: Any
    batch_size: int
    drop_last: bool

    def __iter__(self) -> Iterator[list[Any]]:
        indices = iter(self.sampler)
        while batch := list(itertools.islice(indices, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def __len__(self) -> int:
        return count_batches(len(self.sampler), self.batch_size, self.drop_last)


def count_batches(samples: int, batch_size: int, drop_last: bool) -> int:
    return samples // batch_size if drop_last else -(-samples // batch_size)


def sampler(dataset: Any, shuffle: bool, generator: Any) -> Any:
    if shuffle:
        shuffled = torch.utils.data.RandomSampler if torch else RandomSampler
        return shuffled(dataset, generator=generator)
    return (torch.utils.data.SequentialSampler if torch else SequentialSampler)(dataset)


def batch_sampler(sampler: Any, batch_size: int, drop_last: bool) -> Any:
    batched = torch.utils.data.BatchSampler if torch else BatchSampler
    return batched(sampler, batch_size, drop_last)


def is_plain_batch_sampler(candidate: object) -> bool:
    """Whether it is known to draw no index before it is needed."""
    return type(candidate) is (torch.utils.data.BatchSampler if torch else BatchSampler)


class Sampling:
    """A loader's samplers, with those that they wrap. Frameworks exchange them at any time."""

    def __init__(self, loader: Any) -> None:
        def inner(outer: Any) -> list[Any]:
            return [getattr(outer, name, None) for name in ("sampler", "batch_sampler")]

        self._loader = loader
        self.samplers = _datasets.reachable(inner(loader), inner)
        batched = loader.batch_sampler
        self.batch_indices = loader.sampler if batched is None else batched

    def generators(self) -> list[Any]:
        # accelerate's sampler with an `initial_seed` makes its generator anew in each epoch.
        owners = [each for each in self.samplers if not hasattr(each, "initial_seed")]
        found = [getattr(owner, "generator", None) for owner in (self._loader, *owners)]
        found += [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
        return list({id(each): each for each in found if _random.is_generator(each)}.values())

    def states(self) -> list[Any]:
        return list(map(_datasets.state_of, self._stateful()))

    def set_states(self, states: list[Any]) -> None:
        for each, state in zip(self._stateful(), states, strict=False):
            _datasets.set_state_of(each, state)

    def _stateful(self) -> list[Any]:
        return list(filter(_datasets.is_stateful, self.samplers))

    def setting(self, name: str) -> int | None:
        """A number that the outermost sampler to have it keeps under this name."""
        values = (getattr(each, name, None) for each in self.samplers)
        return next((value for value in values if type(value) is int), None)

    def rank(self) -> int:
        """Which share of the data this process loads. Ranks that split a model have the same."""
        if type(self._loader.dataset).__name__ == "IterableDatasetShard":
            # Under accelerate, every rank runs this stream in full, and must see it alike.
            return 0
        named = (self.setting(name) for name in ("process_index", "rank"))
        return next((rank for rank in named if rank is not None), _distributed.rank())
