"""Puts that each wait for a sync, from many producers at once."""

import time
from collections.abc import Callable
from functools import partial

from harness.model import CPU, KIB, RATE, Case, Target
from harness.processes import Figures
from harness.tally import Tally
from harness.trial import Trial, TrialError

from . import rust

PRODUCERS = 16
WARM_UP_SECONDS = 0.15


def run(transport: str, size: int, trial: Trial) -> Figures:
    if transport == "redis":
        address = trial.start_redis()
    else:
        trial.start_brokerd(durable=True)
        address = trial.socket
    tally = Tally(trial.directory, PRODUCERS)
    start = rust.workers(trial, address, transport, size)
    for index in range(PRODUCERS):
        start(role="feed", index=index, producers=PRODUCERS, consumers=0)
    trial.wait_until(tally.is_ready)
    time.sleep(WARM_UP_SECONDS)

    def window(_: Callable[[], object]) -> Figures:
        opened, before = time.monotonic(), tally.read()
        time.sleep(trial.seconds)
        sent, seconds = tally.since(before), time.monotonic() - opened
        trial.check()
        if not all(sent):
            raise TrialError("a producer had no put confirmed in the window")
        return {"rate": sum(sent) / seconds}

    return trial.account(window)


CASES = [
    Case(
        "rust",
        f"durable-{name.replace(' ', '').lower()}",
        f"synced puts of {name} from {PRODUCERS} producers",
        {"brokerd": partial(run, "brokerd-durable", size), "redis": partial(run, "redis", size)},
        [RATE, CPU],
        [Target(RATE, "redis", at_least=1)],
    )
    for name, size in [("64 B", 64), ("64 KiB", 64 * KIB)]
]
