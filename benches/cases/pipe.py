"""Pipes and a manager's queues, with only the import changed."""

from functools import partial

from harness.model import CPU, MEMORY, MIB, P50, P99, Case, Contender, Metric, Target, bandwidth
from harness.processes import Figures
from harness.trial import Trial

from .python import STANDARD, prepare

STEPS = Metric("rate", "k steps/s", 1e-3)


def run(pattern: str, size: int, name: str, trial: Trial) -> Figures:
    prepare(name, trial)
    if pattern == "environments":
        trial.tools.require("gymnasium")
    if name != STANDARD:
        trial.start_brokerd()
    package = STANDARD if name == STANDARD else "brokerd.multiprocessing"
    return trial.measure(trial.start_python("pipe", pattern=pattern, size=size, package=package))


def both(pattern: str, size: int) -> dict[str, Contender]:
    return {name: partial(run, pattern, size, name) for name in ("brokerd", STANDARD)}


def environments(label: str, side: int) -> Case:
    return Case(
        "python",
        f"pipe-gymnasium-{label}",
        f"Gymnasium's AsyncVectorEnv: four environments that send images of {side} x {side} x 3",
        both("environments", side),
        [STEPS, CPU, MEMORY],
        [Target(STEPS, STANDARD)],
    )


CASES = [
    Case(
        "python",
        "pipe-round-trip",
        "64 B there and back through a Pipe",
        both("round-trip", 64),
        [P50, P99, CPU, MEMORY],
        [Target(P50, STANDARD, at_most=1 / 3)],
    ),
    Case(
        "python",
        "pipe-1mib",
        "a stream of 1 MiB arrays through a Pipe",
        both("stream", MIB),
        [bandwidth(MIB), CPU, MEMORY],
        [Target(bandwidth(MIB), STANDARD, at_least=15)],
    ),
    Case(
        "python",
        "pipe-manager-queue",
        "a put and a get of 64 B on a manager's queue",
        both("manager", 64),
        [P50, P99, CPU, MEMORY],
        [Target(P50, STANDARD, at_most=1 / 20)],
    ),
    environments("small", 84),
    environments("large", 400),
]
