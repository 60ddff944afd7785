"""More than fits in memory: beside a plain file on the same disk, and beside a short backlog."""

from functools import partial

from harness.model import MEMORY, MIB, RATE, Case, Metric, Target, bandwidth
from harness.processes import Figures
from harness.tally import Tally
from harness.trial import Trial

from .daemon import COST, FIRST_ANSWER
from .rust import CLAIMS, workers
from .supervision import LONGEST

BUDGET = 128 * MIB
SMALL_BUDGET = 256 * MIB
BACKLOGS = {"100k-queued": 100_000, "1m-queued": 1_000_000, "100m-queued": 100_000_000}


def there_and_back(store: str, size: int, trial: Trial, *, syncs: bool = False) -> Figures:
    if store != "file":
        trial.start_brokerd(str(BUDGET))
    count = 10 * BUDGET // size
    return trial.read(trial.start_python("spill", store=store, size=size, count=count, syncs=syncs))


def ten_times(store: str, size: int) -> Case:
    rate = bandwidth(size)
    return Case(
        "python",
        f"spill-{store}",
        f"ten times the budget in {store} of {size // MIB} MiB, written and then read",
        {
            "brokerd": partial(there_and_back, store, size),
            "synced-file": partial(there_and_back, "file", size, syncs=True),
            "cached-file": partial(there_and_back, "file", size),
        },
        [rate, *(Metric(f"{way}_rate", f"{way}, GB/s", rate.scale) for way in ("in", "out"))],
        # A file that is not synced may not have reached the disk at all.
        [Target(rate, "synced-file", at_least=0.7), Target(rate, "cached-file")],
    )


def start_for_backlog(count: int, budget: str | None, trial: Trial) -> None:
    trial.grace += count / 200_000
    trial.start_brokerd(budget)


def churn(count: int, trial: Trial) -> Figures:
    start_for_backlog(count, str(SMALL_BUDGET), trial)
    figures = trial.measure(workers(trial, trial.socket)(role="churn", count=count))
    return figures | {"cost": 1 / figures["rate"]}


def recovery(count: int, budget: str | None, trial: Trial) -> Figures:
    start_for_backlog(count, budget, trial)
    return trial.read(workers(trial, trial.socket)(role="recover", count=count))


def pause(count: int, budget: str | None, trial: Trial) -> Figures:
    start_for_backlog(count, budget, trial)
    Tally(trial.directory, 2)
    start = workers(trial, trial.socket, CLAIMS)
    watcher = start(role="watch", count=count)
    trial.read(watcher)
    start(role="drain")
    start(role="feed")
    return trial.read(watcher)


def stream(is_beside_spill: bool, trial: Trial) -> Figures:
    trial.start_brokerd(str(BUDGET))
    if is_beside_spill:
        trial.start_python("spill", store="messages", size=MIB, count=1 << 20, syncs=False)
    start = workers(trial, trial.socket, CLAIMS)
    start(role="produce")
    return trial.measure(start(role="consume"))


CASES = [
    ten_times("objects", 16 * MIB),
    ten_times("messages", MIB),
    Case(
        "rust",
        "spill-backlog",
        "a put and a get of 64 B on a long queue, with a budget of 256 MiB",
        {name: partial(churn, count) for name, count in BACKLOGS.items()},
        [COST, MEMORY],
        [
            Target(COST, "1m-queued", at_most=2, subject="100m-queued"),
            Target(MEMORY, at_most=1.25 * SMALL_BUDGET / MIB, subject="100m-queued"),
        ],
    ),
    *(
        Case(
            "rust",
            f"spill-{measure.__name__}",
            f"{what}, with 100 million messages spilled or 100,000 in memory",
            {
                "spilled": partial(measure, BACKLOGS["100m-queued"], str(SMALL_BUDGET)),
                "in-memory": partial(measure, BACKLOGS["100k-queued"], None),
            },
            [metric],
            [Target(metric, "in-memory", at_most=1, subject="spilled")],
        )
        for measure, what, metric in [
            (recovery, "from kill -9 to a client's next answer", FIRST_ANSWER),
            (pause, "the longest request beside a stream", LONGEST),
        ]
    ),
    Case(
        "python",
        "spill-neighbour",
        "a stream of 64 B claims beside a queue that spills as quickly as it can",
        {"beside": partial(stream, True), "alone": partial(stream, False)},
        [RATE],
        [Target(RATE, "alone", at_least=0.5, subject="beside")],
    ),
]
