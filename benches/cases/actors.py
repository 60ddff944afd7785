"""Calls of actors, beside Ray's."""

from functools import partial

from harness.model import CPU, MEMORY, MIB, P50, P99, Case, Contender, Metric, Target
from harness.processes import Figures
from harness.trial import Trial

from .python import prepare

CALLS = Metric("rate", "k calls/s", 1e-3)


def run(pattern: str, library: str, size: int, trial: Trial) -> Figures:
    prepare("brokerd", trial)
    trial.tools.require(library.lower())
    if library == "brokerd":
        # A million unfinished tasks need over 4 GiB of the budget.
        trial.start_brokerd("8GiB")
    caller = trial.start_python("actors", pattern=pattern, library=library, size=size)
    if pattern != "idle":
        return trial.measure(caller)
    # Sampling the memory of hundreds of processes would keep a core busy.
    trial.read(caller)
    return trial.read(caller)


def libraries(pattern: str, size: int) -> dict[str, Contender]:
    return {name: partial(run, pattern, name, size) for name in ("brokerd", "Ray")}


def sizes(pattern: str, named: dict[str, int]) -> dict[str, Contender]:
    return {name: partial(run, pattern, "brokerd", size) for name, size in named.items()}


CASES = [
    Case(
        "python",
        "actors-one",
        "calls of an actor, one at a time",
        libraries("stream", 1),
        [CALLS, CPU, MEMORY],
        [Target(CALLS, "Ray", at_least=25)],
    ),
    Case(
        "python",
        "actors-pipelined",
        "the same, 1,000 at a time",
        libraries("stream", 1000),
        [CALLS, CPU, MEMORY],
        [Target(CALLS, "Ray", at_least=40)],
    ),
    Case(
        "python",
        "actors-array",
        "a call with a stored array",
        sizes("array", {"1 MiB": MIB, "64 MiB": 64 * MIB}),
        [P50, P99],
        [Target(P50, "1 MiB", at_most=1.1, subject="64 MiB")],
    ),
    Case(
        "python",
        "actors-idle",
        "calls beside idle actors",
        sizes("idle", {"10": 10, "200": 200}),
        [CALLS],
        [Target(CALLS, "10", at_least=0.9, subject="200")],
    ),
    Case(
        "python",
        "actors-queued",
        "calls that all queue before the first runs",
        sizes("queued", {"10,000": 10_000, "1,000,000": 1_000_000}),
        [CALLS, MEMORY],
        [Target(CALLS, "10,000", at_least=0.9, subject="1,000,000")],
    ),
]
