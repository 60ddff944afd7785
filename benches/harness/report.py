"""Results as Markdown: a case at a time for the terminal, and many at once for the docs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from .model import Case, Metric, Target
from .results import Record, Result, Verdict, judge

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


def section(cases: Sequence[Case], record: Record) -> str:
    """A table of the targets, and folded under it one of every contender."""
    targets, contenders = [], []
    for case in cases:
        results = record[case.name].results if case.name in record else {}
        rows = list(_target_rows(case, results)) or [[""] * 5 + ["" if results else "not run"]]
        targets += _headed(case.title[0].upper() + case.title[1:], rows)
        rows = [[name, *_costs(case.metrics, result)] for name, result in results.items()]
        contenders += _headed(f"`{case.name}`", rows)
    parts = [
        _table(["Work", *_TARGET_COLUMNS], targets),
        "<details><summary>Every contender, with CPU time and memory</summary>",
        _table(["Case", "Contender", "Figures", "CPU", "Peak MiB"], contenders),
        "</details>",
    ]
    return "\n\n".join(parts)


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


def _headed(head: str, rows: Sequence[Sequence[str]]) -> list[list[str]]:
    return [["" if index else head, *row] for index, row in enumerate(rows)]


def _cells(metrics: Sequence[Metric], result: Result) -> list[str]:
    if not result.counts:
        return ["FAILED" if result.failed else "did not run"] + [""] * (len(metrics) - 1)
    return [_spread(result.values(metric)) for metric in metrics]


def _costs(metrics: Sequence[Metric], result: Result) -> list[str]:
    """The same three cells, whatever the metrics are."""
    if not result.counts:
        return [*_cells(metrics, result)[:1], "", ""]
    figures, cpu, memory = [], "", ""
    for metric in metrics:
        if not (values := result.values(metric)):
            continue
        if metric.key == "cpu":
            cpu = f"{number(median(values))} {metric.title.removeprefix('CPU, ')}"
        elif metric.key == "memory":
            memory = number(median(values))
        else:
            figures.append(f"{metric.title}: {_spread(values)}")
    return ["; ".join(figures), cpu, memory]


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
