"""What supervision costs a stream, and how long clients wait for a recovery or a snapshot."""

from functools import partial

from harness.model import CPU, MEMORY, P99, RATE, Case, Metric, Target
from harness.processes import Figures
from harness.tally import Tally
from harness.trial import Trial

from .daemon import FIRST_ANSWER, FLAT, cold_start
from .rust import CLAIMS, workers

MODES = {"supervised": True, "unsupervised": False}
BACKLOGS = {"100k-queued": 100_000, "1m-queued": 1_000_000}

LONGEST = Metric("longest", "longest, ms", 1e3)


def stream(supervised: bool, trial: Trial) -> Figures:
    trial.start_brokerd(supervised=supervised)
    start = workers(trial, trial.socket, CLAIMS)
    start(role="produce")
    return trial.measure(start(role="consume"))


def recovery(count: int, trial: Trial) -> Figures:
    trial.start_brokerd()
    figures = trial.read(workers(trial, trial.socket)(role="recover", count=count))
    return figures | {"memory": trial.memory()}


def start_empty(trial: Trial) -> Figures:
    _, first_answer = cold_start(trial)
    return {"first_answer": first_answer, "memory": trial.memory()}


def pause(supervised: bool, count: int, trial: Trial) -> Figures:
    trial.start_brokerd(supervised=supervised)
    Tally(trial.directory, 2)
    start = workers(trial, trial.socket, CLAIMS)
    watcher = start(role="watch", count=count)
    trial.read(watcher)
    start(role="drain")
    start(role="feed")
    # Memory is read only afterwards, since reading it can itself stall the daemon.
    return trial.read(watcher) | {"memory": trial.memory()}


CASES = [
    Case(
        "rust",
        "supervised-64b",
        "a stream of 64 B claims under supervision",
        {mode: partial(stream, supervised) for mode, supervised in MODES.items()},
        [RATE, CPU, MEMORY],
        [Target(RATE, "unsupervised", at_least=0.85, subject="supervised")],
    ),
    Case(
        "rust",
        "supervised-recovery",
        "from kill -9 to a client's next answer",
        {name: partial(recovery, count) for name, count in BACKLOGS.items()}
        | {"cold-start": start_empty},
        [FIRST_ANSWER, MEMORY],
        [
            Target(FIRST_ANSWER, "cold-start", at_most=20, subject="100k-queued"),
            Target(FIRST_ANSWER, "100k-queued", at_most=10 * FLAT, subject="1m-queued"),
        ],
    ),
    *(
        Case(
            "rust",
            f"supervised-pause-{name.removesuffix('-queued')}",
            f"the longest request beside a stream, with {count:,} messages queued",
            {mode: partial(pause, supervised, count) for mode, supervised in MODES.items()},
            [LONGEST, P99, RATE, MEMORY],
            [Target(LONGEST, "unsupervised", subject="supervised")],
        )
        for name, count in BACKLOGS.items()
    ),
]
