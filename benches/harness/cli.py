"""The command line, and the order in which trials run."""

import argparse
import os
import platform
import re
import signal
import sys
import time
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from . import page, processes
from .model import Case
from .report import markdown, score
from .results import Record, Result, Run, load, save
from .tools import MissingError, Tools
from .trial import Trial, TrialError

Plan = list[tuple[Case, list[str]]]
"""Cases, each with the contenders to run."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Runs brokerd's benchmarks beside their peers.")
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="cases, by prefix or glob (default: all but soak)")
    add("--list", action="store_true", help="list the cases and their contenders")
    add("--only", action="append", metavar="CONTENDER", help="run only this one (repeatable)")
    add("--quick", action="store_true", help="one short round, to see that everything runs")
    add("--rounds", type=int, help="trials of each contender (default: 3)")
    add("--seconds", type=float, help="the timed window of a trial (default: 0.4)")
    add("--no-build", action="store_true", help="use what the last run built")
    add("--json", type=Path, metavar="FILE", help="also write every trial's figures there")
    add(
        "--from", dest="saved", type=Path, metavar="FILE", help="run nothing: use what --json saved"
    )
    add("--write", action="store_true", help="update these cases in docs/performance.md")
    return parser


def main(cases: Sequence[Case]) -> int:
    parser = _parser()
    options = parser.parse_args()
    for name in ("rounds", "seconds"):
        if (value := getattr(options, name)) is not None and not 0 < value < float("inf"):
            parser.error(f"--{name} must be above 0, not {value}")
    if options.write and (options.quick or options.only):
        parser.error("--write needs whole measurements; leave out --quick and --only")
    try:
        plan = _choose(cases, options.names, options.only, all_long=options.list or options.saved)
        saved = load(options.saved) if options.saved else None
        published = load(page.RECORD) if options.write and page.RECORD.exists() else {}
    except LookupError as error:
        parser.error(f"{error}; --list shows what there is")
    except ValueError as error:
        parser.error(str(error))
    if options.list:
        for case, contenders in plan:
            print(f"{case.name}: {case.title}\n    {' '.join(contenders)}")
        return 0

    tools = Tools(build=not options.no_build)
    if options.write:
        # Better to fail now than after the measurements.
        _ = tools.plotter, page.filled(cases, published)
    record = _measure(plan, tools, options) if saved is None else _recall(plan, saved)
    minutes = sum(run.took for run in record.values()) / 60
    print(f"{score(cases, record)} The trials took {minutes:.1f} minutes.")
    if options.write:
        save(published | record, page.RECORD)
        page.rewrite(cases, published | record, tools)
    return int(any(result.failed for run in record.values() for result in run.results.values()))


def _recall(plan: Plan, saved: Record) -> Record:
    cases = [case for case, _ in plan if case.name in saved]
    for case in cases:
        print(markdown(case, saved[case.name].results))
    return {case.name: saved[case.name] for case in cases}


def _measure(plan: Plan, tools: Tools, options: argparse.Namespace) -> Record:
    # Building ends before any trial begins, so that no trial counts or ends a compiler's process.
    _ = tools.brokerd
    for language in {case.language for case, _ in plan}:
        _ = tools.python if language == "python" else tools.rust_workers
        if language == "c":
            _ = tools.c_worker
    processes.prepare()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))

    machine = _machine()
    print(f"{machine}. Figures are medians (lowest to highest).\n", flush=True)
    record = {}
    for case, contenders in plan:
        rounds = options.rounds or (1 if options.quick or case.seconds else 3)
        seconds = options.seconds or (0.1 if options.quick else case.seconds or 0.4)
        started = time.monotonic()
        results = _run(case, contenders, tools, rounds, seconds)
        record[case.name] = Run(machine, round(time.monotonic() - started, 1), results)
        print(markdown(case, results), flush=True)
        if options.json:
            save(record, options.json)
    return record


def _machine() -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cores, kernel = len(os.sched_getaffinity(0)), platform.release().partition("-")[0]
    return f"{cores} cores of {model[1] if model else platform.machine()}, with Linux {kernel}"


def _choose(
    cases: Sequence[Case], names: Sequence[str], only: Sequence[str] | None, *, all_long: bool
) -> Plan:
    by_glob = [case.name for case in cases if all_long or not case.seconds]
    wanted = set()
    for name in names or ["*"]:
        exact = {case.name for case in cases if case.name == name}
        matches = exact or {each for each in by_glob if fnmatch(each, f"{name}*")}
        if not matches:
            raise LookupError(f"no case matches {name!r}")
        wanted |= matches
    chosen = [case for case in cases if case.name in wanted]
    for name in only or []:
        if not any(name in case.contenders for case in chosen):
            raise LookupError(f"no chosen case has the contender {name!r}")
    plan = [(case, [c for c in case.contenders if not only or c in only]) for case in chosen]
    return [(case, contenders) for case, contenders in plan if contenders]


def _run(
    case: Case, contenders: Sequence[str], tools: Tools, rounds: int, seconds: float
) -> dict[str, Result]:
    """Runs the contenders in turn, and starts each round with the next one."""
    results = {name: Result() for name in contenders}
    for number in range(rounds):
        first = number % len(contenders)
        for name in [*contenders[first:], *contenders[:first]]:
            result = results[name]
            if not result.counts:
                continue
            try:
                with Trial(tools, seconds) as trial:
                    figures = case.contenders[name](trial)
                result.rounds.append({key: float(f"{v:.5g}") for key, v in figures.items()})
            except MissingError as error:
                result.missing = str(error)
            except TrialError as error:
                result.failed = str(error)
                print(f"{case.name}: {name} failed: {error}", file=sys.stderr)
    return results
