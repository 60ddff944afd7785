"""What was measured, how it is saved, and how it stands against the targets."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from .model import Metric, Target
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
        rounds = self.rounds if self.counts else []
        return [metric.of(figures) for figures in rounds if metric.key in figures]


@dataclass
class Run:
    """All contenders of one case."""

    machine: str
    took: float
    """Seconds, with the starting and ending of processes."""
    results: dict[str, Result]


Record = dict[str, Run]


def save(record: Record, path: Path) -> None:
    """Writes JSON with a line for each case, so that a new run of one changes only that."""
    lines = [f"{json.dumps(name)}: {json.dumps(asdict(record[name]))}" for name in sorted(record)]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load(path: Path) -> Record:
    """Raises `ValueError` unless `save` wrote the file."""
    try:
        return {
            name: Run(run["machine"], run["took"], {c: Result(**r) for c, r in results.items()})
            for name, run in json.loads(path.read_bytes()).items()
            for results in [run["results"]]
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} has no results that --json saved: {error!r}") from None


@dataclass(frozen=True)
class Verdict:
    target: Target
    peer: str | None
    """The best of the target's peers."""
    value: float
    """The subject's median, divided by the peer's if there is one."""

    @property
    def is_met(self) -> bool:
        low, high = self.target.at_least, self.target.at_most
        return (low is None or self.value >= low) and (high is None or self.value <= high)


def judge(target: Target, results: Mapping[str, Result]) -> Verdict | None:
    """Gives nothing if the subject, or every peer, has no figure."""
    medians = {
        name: median(values)
        for name, result in results.items()
        if (values := result.values(target.metric))
    }
    peers = [peer for peer in target.peers if medians.get(peer)]
    if target.subject not in medians or (target.peers and not peers):
        return None
    if not peers:
        return Verdict(target, None, medians[target.subject])
    best = (min if target.at_least is None else max)(peers, key=medians.__getitem__)
    return Verdict(target, best, medians[target.subject] / medians[best])
