"""The command line, and the order in which trials run."""

import argparse
import json
import os
import platform
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path

from . import processes
from .model import Case
from .report import Result, markdown
from .tools import MissingError, Tools
from .trial import Trial, TrialError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Runs brokerd's benchmarks beside their peers.")
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="cases, by prefix or glob (default: all)")
    add("--list", action="store_true", help="list the cases and their contenders")
    add("--only", action="append", metavar="CONTENDER", help="run only this one (repeatable)")
    add("--quick", action="store_true", help="one short round, to see that everything runs")
    add("--rounds", type=int, help="trials of each contender (default: 5)")
    add("--seconds", type=float, help="the timed window of a trial (default: 0.5)")
    add("--no-build", action="store_true", help="use what the last run built")
    add("--json", type=Path, metavar="FILE", help="also write every trial's figures there")
    return parser


def main(cases: Sequence[Case]) -> int:
    parser = _parser()
    options = parser.parse_args()
    rounds, seconds = (1, 0.1) if options.quick else (5, 0.5)
    rounds = rounds if options.rounds is None else options.rounds
    seconds = seconds if options.seconds is None else options.seconds
    if not (rounds > 0 and seconds > 0):
        parser.error(f"--rounds and --seconds must be above 0, not {rounds} and {seconds}")
    try:
        plan = _choose(cases, options.names, options.only)
    except LookupError as error:
        parser.error(f"{error}; --list shows what there is")
    if options.list:
        for case, contenders in plan:
            print(f"{case.name}: {case.title}\n    {' '.join(contenders)}")
        return 0

    tools = Tools(build=not options.no_build)
    # Building ends before any trial begins, so that no trial counts or ends a compiler's process.
    _ = tools.brokerd
    for language in {case.language for case, _ in plan}:
        _ = tools.rust_workers if language == "rust" else tools.python
    processes.prepare()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))

    cores = len(os.sched_getaffinity(0))
    print(f"Linux {platform.release()}, {platform.machine()}, {cores} cores.", end=" ")
    print(f"Median (lowest to highest) of {rounds} x {seconds} s.\n", flush=True)
    record, failed = {}, False
    for case, contenders in plan:
        results = _run(case, contenders, tools, rounds, seconds)
        print(markdown(case, results), flush=True)
        failed |= any(result.failed for result in results.values())
        record[case.name] = {name: asdict(result) for name, result in results.items()}
        if options.json:
            options.json.write_text(json.dumps(record, indent=1))
    return int(failed)


def _choose(
    cases: Sequence[Case], names: Sequence[str], only: Sequence[str] | None
) -> list[tuple[Case, list[str]]]:
    wanted = set()
    for name in names or ["*"]:
        exact = {case.name for case in cases if case.name == name}
        matches = exact or {case.name for case in cases if fnmatch(case.name, f"{name}*")}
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
                    result.rounds.append(case.contenders[name](trial))
            except MissingError as error:
                result.missing = str(error)
            except TrialError as error:
                result.failed = str(error)
                print(f"{case.name}: {name} failed: {error}", file=sys.stderr)
    return results
