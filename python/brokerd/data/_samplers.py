"""The samplers that a loader makes for itself: torch's, or these where there is no torch."""

import itertools
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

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
