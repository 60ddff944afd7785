"""What it costs a stream that someone looks into a daemon with many queues."""

import http.client
import math
import subprocess
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from statistics import median

from harness.model import RATE, Case, Metric, Target
from harness.processes import Figures
from harness.trial import GRACE_SECONDS, Trial

from .rust import CLAIMS, workers

QUEUES = 10_000
MIN_SECONDS = 2

POLL = Metric("poll", "one poll, ms", 1e3)

Poll = Callable[[], object]


def nothing(_: Trial) -> Poll:
    return lambda: None


def command(name: str, trial: Trial) -> Poll:
    """A new `brokerctl` for each poll."""
    words = [str(trial.tools.brokerctl), "--socket", str(trial.socket), name]
    return partial(subprocess.run, words, stdout=subprocess.DEVNULL, check=True)


def scrape(trial: Trial) -> Poll:
    # The first thing that it says is its address.
    listen = ("sh", "-c", 'exec "$0" metrics --listen 0 2>&1', trial.tools.brokerctl)
    output = trial.start(*listen).stdout
    assert output
    address = output.readline().decode().split("/")[2]

    def poll() -> None:
        with closing(http.client.HTTPConnection(address, timeout=GRACE_SECONDS)) as connection:
            connection.request("GET", "/metrics")
            assert b"\nbrokerd_up 1\n" in connection.getresponse().read()

    return poll


def polled(prepare: Callable[[Trial], Poll], trial: Trial) -> Figures:
    # Only a window of whole seconds has its fair share of polls.
    seconds = max(MIN_SECONDS, math.ceil(trial.seconds))
    trial.seconds = seconds
    trial.start_brokerd()
    start = workers(trial, trial.socket, CLAIMS)
    trial.read(start(role="queues", count=QUEUES))
    poll = prepare(trial)
    start(role="produce")
    timer = start(role="consume")
    trial.read(timer)
    opened, durations = time.monotonic(), []
    for second in range(seconds):
        time.sleep(max(0, opened + second - time.monotonic()))
        began = time.monotonic()
        poll()
        durations.append(time.monotonic() - began)
    return trial.read(timer) | {"poll": median(durations)}


POLLERS: dict[str, Callable[[Trial], Poll]] = {
    "status": partial(command, "status"),
    "metrics": partial(command, "metrics"),
    "metrics-listen": scrape,
}

CASES = [
    Case(
        "rust",
        "daemon-polling",
        f"a stream of 64 B claims beside {QUEUES:,} queues, which are polled once a second",
        {"unpolled": partial(polled, nothing)}
        | {name: partial(polled, prepare) for name, prepare in POLLERS.items()},
        [RATE, POLL],
        [Target(RATE, "unpolled", at_least=0.95, subject=name) for name in POLLERS]
        # A slower poll would not come once a second.
        + [Target(POLL, at_most=1000, subject=name) for name in POLLERS],
    )
]
