"""How far an epoch has come: all that is needed to resume it, or to replace one of its workers."""

import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from . import _random

Changes = dict[str, Any]
"""The fields of a `Bookmark` that a batch has changed."""


class Bookmark(NamedTuple):
    """Where one worker stands after a batch. A loader without workers has one too."""

    batches: int = 0
    samples: int = 0
    is_exhausted: bool = False
    saved: bytes | None = None
    """The pickled states of an iterable dataset and of its iterator."""
    opening: tuple[_random.State, ...] = ()
    """For a replay, the global generators before `iter` and before the first sample."""
    # The global generators, where there is no seed. Apart, only those that were used need be sent.
    python: Any = None
    numpy: Any = None
    torch: Any = None

    @property
    def randomness(self) -> _random.State | None:
        return None if self.python is None else (self.python, self.numpy, self.torch)

    def with_randomness(self, state: _random.State | None) -> "Bookmark":
        python, numpy, torch = state or (None, None, None)
        return self._replace(python=python, numpy=numpy, torch=torch)

    def for_next_epoch(self) -> "Bookmark":
        """What a worker that lives on takes along."""
        return Bookmark(saved=self.saved).with_randomness(self.randomness)

    def changes_since(self, earlier: "Bookmark | None") -> Changes:
        if earlier is None:
            return self._asdict()
        fields = zip(self._fields, self, earlier, strict=True)
        return {name: new for name, new, old in fields if new is not old and new != old}

    @property
    def is_unsaved(self) -> bool:
        """Whether it is inside a stream that has no state to go on from."""
        return self.batches > 0 and not self.is_exhausted and self.saved is None


class SamplerMark(NamedTuple):
    """The states of a sampler and of its iterator after a batch's indices were drawn."""

    sampler: Any
    iterator: Any
    is_exhausted: bool


@dataclass
class Progress:
    epoch: int
    lap: int = 0
    """Counts iterations for which the program, or its framework, named the same epoch."""
    position: int = 0
    """Every batch before this one has been delivered. For a stream, how many have."""
    ahead: set[int] = field(default_factory=set)
    """The later ones that have been too."""
    finished: bool = False
    skipped: list[Any] = field(default_factory=list)

    base_seed: int | None = None
    pipe_seed: int | None = None
    sampler_epochs: list[int | None] = field(default_factory=list)
    dataset_epochs: list[int | None] = field(default_factory=list)

    generators: list[list[Any]] = field(default_factory=list)
    """For each recorded step of the sampler, the states of the samplers' own generators."""
    randomness: list[_random.State] = field(default_factory=list)
    """The same for the global generators, where there is no seed."""
    samplers: list[Any] | None = None
    """The states that the samplers began with."""
    sampler_mark: SamplerMark | None = None
    """A stateful sampler's, at `position`."""
    drawn: dict[int, SamplerMark] = field(default_factory=dict)
    """The same for the batches that have been drawn and are not yet behind `position`."""
    checksum: int | None = None
    """Of the indices before `position`, by which a resume knows that it has the same order."""
    checksums: dict[int, int] = field(default_factory=dict)
    """The same up to each batch that has been drawn and is not yet behind `position`."""

    bookmarks: tuple[Bookmark, ...] = ()
    early: int = 0
    """How many of the next batches a framework had loaded before the state was saved."""

    def deliver(self, position: int) -> None:
        self.ahead.add(position)
        while self.position in self.ahead:
            self.ahead.remove(self.position)
            self.sampler_mark = self.drawn.pop(self.position, None)
            self.checksum = self.checksums.pop(self.position, None)
            self.position += 1

    def move_bookmark(self, position: int, changes: Changes) -> None:
        bookmarks, lane = list(self.bookmarks), position % len(self.bookmarks)
        bookmarks[lane] = bookmarks[lane]._replace(**changes)
        self.bookmarks = tuple(bookmarks)

    def snapshot(self) -> Self:
        """A copy that later batches leave as it is. It is cheap enough to take for each."""
        other = copy.copy(self)
        other.ahead = set(self.ahead)
        return other
