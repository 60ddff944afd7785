"""Draws the panels that `page` describes on standard input. It alone needs matplotlib."""

import json
import math
import re
import sys
import textwrap
from io import StringIO
from pathlib import Path
from statistics import median
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .report import number

# Each of these can be read on white and on black.
INK, OURS, AHEAD, BEHIND = "#78818c", "#2f81f7", "#db6d28", "#8b949e"

STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "brokerd",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    **dict.fromkeys(
        ["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], INK
    ),
}


def bars(axes: Axes, panel: dict[str, Any]) -> None:
    """Medians with their spread. A peer that beats brokerd stands out."""
    trials: dict[str, list[float]] = panel["bars"]
    sign = 1 if panel["rises"] else -1
    ours = [name for name in trials if name.startswith("brokerd")] or list(trials)
    for row, (name, values) in enumerate(trials.items()):
        middle = median(values)
        is_ahead = sign * middle > sign * median(trials[ours[0]])
        axes.barh(row, middle, 0.7, color=OURS if name in ours else AHEAD if is_ahead else BEHIND)
        axes.plot([min(values), max(values)], [row, row], color="#59636e", linewidth=1.2)
        end = (max(values), row)
        axes.annotate(number(middle), end, (4, 0), textcoords="offset points", va="center")
    longest = max((max(values) for values in trials.values()), default=0) or 1
    axes.set(xlim=(0, 1.2 * longest), xticks=[], ylim=(len(trials) - 0.5, -0.5))
    axes.set_yticks(range(len(trials)), list(trials))
    axes.tick_params(length=0)
    axes.spines["bottom"].set_visible(False)
    axes.set_xlabel(f"{panel['unit']} ({'more' if panel['rises'] else 'less'} is better)")


def course(axes: Axes, panel: dict[str, Any]) -> None:
    values = [value for _, value in panel["points"]]
    axes.plot([seconds / 60 for seconds, _ in panel["points"]], values, color=OURS)
    axes.set(xlabel="minutes", ylim=(0, 1.2 * max(values, default=1)))
    axes.locator_params(nbins=4)


def draw(panels: list[dict[str, Any]], path: Path) -> None:
    rows = math.ceil(len(panels) / 2)
    figure = Figure(figsize=(9, 1.85 * rows), layout="constrained")
    grid = figure.add_gridspec(rows, 2, hspace=0.08)
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(grid[index])
        (bars if "bars" in panel else course)(axes, panel)
        axes.set_title(textwrap.fill(panel["title"][0].upper() + panel["title"][1:], 38))
    svg = StringIO()
    metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
    figure.savefig(svg, format="svg", transparent=True, metadata=metadata)
    path.parent.mkdir(exist_ok=True)
    path.write_text(_shrunk(svg.getvalue()))


def _shrunk(svg: str) -> str:
    """Without indentation, the ids of groups, or digits that no screen shows."""
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)
    svg = re.sub(r"(?<=\.\d\d)\d{3,}", "", svg)
    return re.sub(r" *\n *", " ", svg).replace("> <", "><").strip() + "\n"


def main() -> None:
    matplotlib.rcParams.update(STYLE)
    for path, panels in json.load(sys.stdin).items():
        draw(panels, Path(path))


if __name__ == "__main__":
    main()
