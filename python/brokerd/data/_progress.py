"""An epoch's order, and how far it has come: all that is needed to resume it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from . import _random

_END = object()

# A sampler makes its random choices in `iter` or in its first `next`.
_RECORDED_STEPS = 2


@dataclass
class Progress:
    epoch: int
    position: int = 0
    """Every batch before this one has been delivered."""
    ahead: set[int] = field(default_factory=set)
    """The later ones that have been too."""
    generators: list[list[Any]] = field(default_factory=list)
    """For each recorded step, the states of the samplers' own generators."""
    randomness: list[_random.State] = field(default_factory=list)
    """The same for the global generators, where there is no seed."""
    skipped: list[Any] = field(default_factory=list)
    finished: bool = False

    def deliver(self, position: int) -> None:
        self.ahead.add(position)
        while self.position in self.ahead:
            self.ahead.remove(self.position)
            self.position += 1

    def to_plain(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "position": self.position,
            "ahead": sorted(self.ahead),
            "generators": list(self.generators),
            "randomness": [_random.to_plain(state) for state in self.randomness],
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        randomness = [_random.from_plain(state) for state in plain["randomness"]]
        ahead, generators = set(plain["ahead"]), list(plain["generators"])
        return cls(plain["epoch"], plain["position"], ahead, generators, randomness)


class Order:
    """Yields the position and the indices of each batch that `progress` has yet to deliver."""

    def __init__(
        self, sampler: Iterable[Any], generators: list[Any], seed: int | None, progress: Progress
    ) -> None:
        self._generators, self._seed, self._progress = generators, seed, progress
        self._steps = 0
        self._indices = self._step(lambda: iter(sampler))

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        progress, position = self._progress, 0
        while (indices := self._step(self._draw)) is not _END:
            if position >= progress.position and position not in progress.ahead:
                yield position, indices
            position += 1

    def _draw(self) -> Any:
        indices = next(self._indices, _END)
        # They are kept for a retry, and a sampler may reuse its list.
        return list(indices) if isinstance(indices, list | Iterator) else indices

    def _step(self, action: Callable[[], Any]) -> Any:
        """Run a step of the sampler with the randomness that it had, or record what it has."""
        progress, step = self._progress, self._steps
        self._steps += 1
        if step < len(progress.generators):
            for generator, state in zip(self._generators, progress.generators[step], strict=True):
                _random.set_state_of(generator, state)
        elif step < _RECORDED_STEPS:
            progress.generators.append([_random.state_of(each) for each in self._generators])

        if self._seed is not None:
            with _random.preserved():
                _random.seed_all(self._seed, progress.epoch, "order", step)
                return action()
        if step < len(progress.randomness):
            with _random.preserved():
                _random.restore(progress.randomness[step])
                return action()
        if step < _RECORDED_STEPS:
            progress.randomness.append(_random.capture())
        return action()
