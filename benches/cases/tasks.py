"""Remote tasks and stored objects, beside the standard process pool."""

from functools import partial

from harness.model import CPU, MEMORY, MIB, P50, P99, Case, Contender, Metric, Target
from harness.processes import Figures
from harness.trial import Trial

from .python import prepare

STANDARD, EXECUTOR = "ProcessPoolExecutor", "brokerd.Executor"

TASKS = Metric("rate", "k tasks/s", 1e-3)
SLOW_P50 = Metric("p50", "p50, ms", 1e3)


def run(pattern: str, pool: str, size: int, trial: Trial) -> Figures:
    prepare("brokerd", trial)
    if pool != STANDARD:
        # A million unfinished tasks need over 4 GiB of the budget.
        trial.start_brokerd("8GiB")
    trial.grace += 120 if pattern == "graph" else 0
    return trial.measure(trial.start_python("tasks", pattern=pattern, pool=pool, size=size))


def pools(pattern: str, size: int = 0) -> dict[str, Contender]:
    return {pool: partial(run, pattern, pool, size) for pool in ("brokerd", EXECUTOR, STANDARD)}


def sizes(pattern: str, named: dict[str, int]) -> dict[str, Contender]:
    return {name: partial(run, pattern, "brokerd", size) for name, size in named.items()}


CASES = [
    Case(
        "python",
        "tasks-empty",
        "empty tasks on two workers, 2,000 at a time",
        pools("stream", 2000),
        [TASKS, CPU, MEMORY],
        [Target(TASKS, STANDARD, at_least=8, subject=pool) for pool in ("brokerd", EXECUTOR)],
    ),
    Case(
        "python",
        "tasks-round-trip",
        "one empty task at a time",
        pools("round-trip"),
        [P50, P99, CPU, MEMORY],
        [Target(P50, STANDARD, at_most=1 / 4)],
    ),
    Case(
        "python",
        "tasks-64mib",
        "a task that takes and returns an array of 64 MiB",
        pools("array", 64 * MIB),
        [SLOW_P50, MEMORY],
        [Target(SLOW_P50, STANDARD, at_most=1 / 20)],
    ),
    Case(
        "python",
        "tasks-graph",
        "a tree of tasks that is submitted whole before any can run",
        sizes("graph", {"100,000 tasks": 100_000, "1,000,000 tasks": 1_000_000}),
        [TASKS, CPU, MEMORY],
        [Target(TASKS, "100,000 tasks", at_least=0.9, subject="1,000,000 tasks")],
    ),
    Case(
        "python",
        "objects-get",
        "get of a stored array",
        sizes("get", {"1 MiB": MIB, "1 GiB": 1024 * MIB}),
        [P50, P99],
        [Target(P50, "1 MiB", at_most=1.1, subject="1 GiB")],
    ),
]
