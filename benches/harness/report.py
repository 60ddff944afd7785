"""Results as Markdown: a case in full for the terminal, and one short table for the docs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from .model import Case, Metric, Target
from .results import Record, Result, Verdict, judge
from .rows import ROWS, Row

Results = Mapping[str, Result]

_TARGET_COLUMNS = ["Measure", "Figure", "Beside", "Ratio", "Target", ""]


def markdown(case: Case, results: Results) -> str:
    rows = [[name, *_cells(case.metrics, result)] for name, result in results.items()]
    parts = [
        f"## {case.name}: {case.title}",
        _aligned(["", *(metric.title for metric in case.metrics)], rows),
    ]
    if targets := list(_target_rows(case, results)):
        parts.append(_aligned(_TARGET_COLUMNS, targets))
    parts += [f"{name} did not run: {r.missing}." for name, r in results.items() if r.missing]
    return "\n\n".join(parts) + "\n"


def comparison(cases: Sequence[Case], record: Record) -> str:
    """The table of `ROWS`. Raises `LookupError` for a row that names what no case has."""
    by_name = {case.name: case for case in cases}
    lines = []
    for heading, rows in ROWS.items():
        compared = (_compared(row, by_name[row.case], record) for row in rows)
        if measured := [cells for cells in compared if cells]:
            lines += [[f"**{heading}**"], *measured]
    return _table(["Work", "Measure", "brokerd", "Beside", "Ratio"], lines)


def score(cases: Sequence[Case], record: Record) -> str:
    words = [
        _word(target, record[case.name].results)
        for case in cases
        if case.name in record
        for target in case.targets
        if target.is_bounded
    ]
    return f"{words.count('met')} of {len(words)} targets are met."


def number(value: float) -> str:
    """At least three significant digits, and no exponent."""
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{decimals}f}"


def _compared(row: Row, case: Case, record: Record) -> list[str] | None:
    """Gives nothing unless both contenders have been measured."""
    metrics = {metric.key: metric for metric in case.metrics}
    metric = metrics[row.metric] if row.metric else case.metrics[0]
    if unknown := {row.subject, row.peer} - set(case.contenders):
        raise LookupError(f"{case.name} has no contender {unknown.pop()!r}")
    results = record[case.name].results if case.name in record else {}
    values = [results.get(name, Result()).values(metric) for name in (row.subject, row.peer)]
    if not all(values):
        return None
    ours, theirs = map(median, values)
    ratio = ours / theirs if metric.rises else theirs / ours
    # Trials vary too much for a third digit.
    shown = f"{ratio:,.{max(0, 1 - math.floor(math.log10(ratio)))}f}"
    shown = f"**{shown}**" if ratio < 1 and shown != "1.00" else shown
    return [row.work, metric.title, number(ours), f"{row.peer}: {number(theirs)}", shown]


def _cells(metrics: Sequence[Metric], result: Result) -> list[str]:
    if not result.counts:
        return ["FAILED" if result.failed else "did not run"] + [""] * (len(metrics) - 1)
    return [_spread(result.values(metric)) for metric in metrics]


def _spread(values: Sequence[float]) -> str:
    if len(values) < 2:
        return "".join(map(number, values))
    return f"{number(median(values))} ({number(min(values))} to {number(max(values))})"


def _target_rows(case: Case, results: Results) -> Iterator[list[str]]:
    for target in case.targets:
        if target.subject in results:
            yield [*_target_cells(target, results), _word(target, results)]
            if target.otherwise:
                _, *cells = _target_cells(target.otherwise, results)
                yield ["or", *cells, ""]


def _target_cells(target: Target, results: Results) -> list[str]:
    def figure(name: str) -> str:
        spread = _spread(results[name].values(target.metric))
        return spread if name == "brokerd" else f"{name}: {spread}"

    times = " x" if target.peers else ""
    bounds = {"≥": target.at_least, "≤": target.at_most}
    wanted = ", ".join(f"{sign} {b:.4g}{times}" for sign, b in bounds.items() if b is not None)
    match judge(target, results):
        case Verdict(peer=str(peer), value=ratio):
            measured = [figure(target.subject), figure(peer), f"{number(ratio)} x"]
        case Verdict():
            measured = [figure(target.subject), "", ""]
        case _:
            measured = [target.subject, ", ".join(target.peers), ""]
    return [target.metric.title, *measured, wanted]


def _word(target: Target, results: Results) -> str:
    if not target.is_bounded:
        return ""
    ways = [target, target.otherwise] if target.otherwise else [target]
    verdicts = [verdict for way in ways if (verdict := judge(way, results))]
    if not verdicts:
        return "not measured"
    return "met" if any(verdict.is_met for verdict in verdicts) else "**missed**"


def _aligned(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
