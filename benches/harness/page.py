"""Rewrites what stands between the markers of docs/performance.md.

A block runs from one of these lines to `<!-- end -->`, and stays as it is until one of its cases
has been measured.

    <!-- summary -->              the machine, and how many targets are met
    <!-- tables GLOB... -->       the matching cases that no earlier tables have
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

_BLOCK = re.compile(r"^(<!-- (summary|tables|chart)(.*?) -->\n).*?^<!-- end -->", re.M | re.S)


def rewrite(cases: Sequence[Case], record: Record, tools: Tools) -> None:
    unlisted, charts = list(cases), {}

    def fill(block: re.Match[str]) -> str:
        marker, kind, words = block[1], block[2], block[3].split()
        name = words.pop(0) if kind == "chart" else ""
        chosen = _matching(unlisted if kind == "tables" else cases, words or ["*"])
        if kind == "tables":
            unlisted[:] = [case for case in unlisted if case not in chosen]
        measured = [case for case in chosen if case.name in record]
        if not measured:
            return block[0]
        if kind == "tables":
            text = report.section(chosen, record)
        elif kind == "chart":
            path = f"charts/{name}.svg"
            charts[str(PAGE.parent / path)] = [p for c in measured for p in _panels(c, record)]
            text = f"![Charts of {', '.join(case.name for case in measured)}]({path})"
        else:
            machines = sorted({record[case.name].machine for case in measured})
            text = f"Measured on {'; and on '.join(machines)}. {report.score(cases, record)}"
        return f"{marker}\n{text}\n\n<!-- end -->"

    page = _BLOCK.sub(fill, PAGE.read_text())
    if charts:
        draw = [str(tools.plotter), "-m", "harness.charts"]
        subprocess.run(draw, input=json.dumps(charts), text=True, cwd=BENCHES, check=True)
    PAGE.write_text(page)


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
