"""What a benchmark is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from .processes import Figures
from .trial import Trial

KIB = 1 << 10
MIB = 1 << 20


@dataclass(frozen=True)
class Metric:
    """A column: the figure `key`, which is in bytes and seconds, times `scale`."""

    key: str
    title: str
    scale: float = 1.0

    def of(self, figures: Figures) -> float:
        return figures[self.key] * self.scale

    @property
    def rises(self) -> bool:
        """Whether more is better, which is so of rates."""
        return self.key.endswith("rate")


RATE = Metric("rate", "k messages/s", 1e-3)
P50 = Metric("p50", "p50, µs", 1e6)
P99 = Metric("p99", "p99, µs", 1e6)
CPU = Metric("cpu", "CPU, µs/message", 1e6)
MEMORY = Metric("memory", "peak MiB", 1 / MIB)


def bandwidth(size: int) -> Metric:
    return Metric("rate", "GB/s", size / 1e9)


@dataclass(frozen=True)
class Target:
    """A bound on the median of `subject`: a multiple of `peer`'s, or in the metric's unit."""

    metric: Metric
    peer: str | Sequence[str] = ()
    """Of several, the best counts."""
    at_least: float | None = None
    at_most: float | None = None
    subject: str = "brokerd"
    otherwise: "Target | None" = None
    """Another way to meet it."""

    @property
    def is_bounded(self) -> bool:
        """Without a bound, the figure is only reported."""
        return self.at_least is not None or self.at_most is not None

    @property
    def peers(self) -> Sequence[str]:
        return [self.peer] if isinstance(self.peer, str) else self.peer


Contender = Callable[[Trial], Figures]
"""Runs once, and returns a figure for each of its case's metrics."""


@dataclass(frozen=True)
class Case:
    language: Literal["rust", "python", "c"]
    """Which workers must be built for it. C's are compared with Rust's, so it needs both."""
    name: str
    title: str
    contenders: Mapping[str, Contender]
    metrics: Sequence[Metric]
    """The first is the one that a chart shows."""
    targets: Sequence[Target] = ()
    seconds: float | None = None
    """The window of a long case, which runs once, and only when it is named in full."""
    series: Sequence[Metric] = ()
    """What a chart shows over time instead, from figures whose keys are `KEY@SECONDS`."""
