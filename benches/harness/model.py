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
    peer: str | None = None
    at_least: float | None = None
    at_most: float | None = None
    subject: str = "brokerd"


Contender = Callable[[Trial], Figures]
"""Runs once, and returns a figure for each of its case's metrics."""


@dataclass(frozen=True)
class Case:
    language: Literal["rust", "python"]
    """Which workers must be built for it."""
    name: str
    title: str
    contenders: Mapping[str, Contender]
    metrics: Sequence[Metric]
    targets: Sequence[Target] = ()
