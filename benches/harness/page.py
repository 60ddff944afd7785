"""Rewrites what stands between the markers of docs/performance.md.

A block runs from one of these lines to `<!-- end -->`. A chart stays as it is until one of its
cases has been measured.

    <!-- summary -->              the machine, and how many targets are met
    <!-- table -->                the comparisons that `rows.py` lists
    <!-- chart NAME GLOB... -->   charts/NAME.svg, with a panel for each matching case
"""

import json
import re
import subprocess
from collections.abc import Sequence
from fnmatch import fnmatch
from typing import Any

from . import report
from .model import Case, Metric
from .results import Record, Result
from .tools import BENCHES, ROOT, Tools

PAGE = ROOT / "docs" / "performance.md"
RECORD = BENCHES / "results.json"
"""Every figure behind the page."""

_BLOCK = re.compile(r"^(<!-- (summary|table|chart)(.*?) -->\n).*?^<!-- end -->", re.M | re.S)

Charts = dict[str, list[dict[str, Any]]]
"""The panels to draw in each file."""


def rewrite(cases: Sequence[Case], record: Record, tools: Tools) -> None:
    page, charts = filled(cases, record)
    if charts:
        draw = [str(tools.plotter), "-m", "harness.charts"]
        subprocess.run(draw, input=json.dumps(charts), text=True, cwd=BENCHES, check=True)
    PAGE.write_text(page)


def filled(cases: Sequence[Case], record: Record) -> tuple[str, Charts]:
    """The page's text with the figures of `record`, and the charts that it shows."""
    charts: Charts = {}

    def fill(block: re.Match[str]) -> str:
        marker, kind = block[1], block[2]
        if kind == "summary":
            machines = sorted({run.machine for run in record.values()})
            text = f"Measured on {'; and on '.join(machines)}. {report.score(cases, record)}"
        elif kind == "table":
            text = report.comparison(cases, record)
        else:
            name, *globs = block[3].split()
            measured = [case for case in _matching(cases, globs) if case.name in record]
            if not measured:
                return block[0]
            path = f"charts/{name}.svg"
            charts[str(PAGE.parent / path)] = [p for c in measured for p in _panels(c, record)]
            text = f"![Charts of {', '.join(case.name for case in measured)}]({path})"
        return f"{marker}\n{text}\n\n<!-- end -->"

    return _BLOCK.sub(fill, PAGE.read_text()), charts


def _matching(cases: Sequence[Case], globs: Sequence[str]) -> list[Case]:
    matches = {case.name: case for glob in globs for case in cases if fnmatch(case.name, glob)}
    return list(matches.values())


def _panels(case: Case, record: Record) -> list[dict[str, Any]]:
    results = record[case.name].results
    if case.series:
        return [_course(metric, result) for result in results.values() for metric in case.series]
    metric = case.metrics[0]
    bars = {name: values for name, result in results.items() if (values := result.values(metric))}
    return [{"title": case.title, "unit": metric.title, "rises": metric.rises, "bars": bars}]


def _course(metric: Metric, result: Result) -> dict[str, Any]:
    points = [
        (float(key.partition("@")[2]), value * metric.scale)
        for figures in result.rounds[:1]
        for key, value in figures.items()
        if key.startswith(f"{metric.key}@")
    ]
    return {"title": metric.title, "points": points}
