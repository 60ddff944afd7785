"""A case's results as Markdown."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from .model import Case, Metric, Target
from .processes import Figures


@dataclass
class Result:
    """One contender's rounds, or why it has none."""

    rounds: list[Figures] = field(default_factory=list)
    missing: str | None = None
    failed: str | None = None

    @property
    def counts(self) -> bool:
        return not (self.missing or self.failed)

    def values(self, metric: Metric) -> list[float]:
        return [metric.of(figures) for figures in self.rounds]


def markdown(case: Case, results: Mapping[str, Result]) -> str:
    rows = [[name, *_cells(case.metrics, result)] for name, result in results.items()]
    parts = [
        f"## {case.name}: {case.title}",
        _table(["", *(metric.title for metric in case.metrics)], rows),
    ]
    targets = [_verdict(target, results) for target in case.targets if target.subject in results]
    if targets:
        parts.append(_table(["Target", "Wanted", "Measured", ""], targets))
    parts += [f"{name} did not run: {r.missing}." for name, r in results.items() if r.missing]
    return "\n\n".join(parts) + "\n"


def _cells(metrics: Sequence[Metric], result: Result) -> list[str]:
    if not result.counts:
        return ["FAILED" if result.failed else "did not run"] + [""] * (len(metrics) - 1)
    return [_spread(result.values(metric)) for metric in metrics]


def _spread(values: Sequence[float]) -> str:
    middle = _number(median(values))
    if len(values) == 1:
        return middle
    return f"{middle} ({_number(min(values))} to {_number(max(values))})"


def _verdict(target: Target, results: Mapping[str, Result]) -> list[str]:
    names = [target.subject, target.peer] if target.peer else [target.subject]
    times = " x" if target.peer else ""
    bounds = {"at least": target.at_least, "at most": target.at_most}
    wanted = ", ".join(f"{word} {b:.3g}{times}" for word, b in bounds.items() if b is not None)
    row = [f"{' / '.join(names)}: {target.metric.title}", wanted]
    if not all(name in results and results[name].counts for name in names):
        return [*row, "", "not measured"]
    value = median(results[target.subject].values(target.metric))
    if target.peer:
        value /= median(results[target.peer].values(target.metric))
    low = target.at_least is not None and value < target.at_least
    high = target.at_most is not None and value > target.at_most
    return [*row, _number(value) + times, "MISSED" if low or high else "met"]


def _number(value: float) -> str:
    """At least three significant digits, and no exponent."""
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{decimals}f}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
