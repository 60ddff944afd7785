"""The timed window. A line of JSON tells the harness when it opens, and another what it held."""

import json
import signal
import sys
from collections.abc import Callable
from time import perf_counter, sleep
from types import SimpleNamespace
from typing import NoReturn

WARM_UP_SECONDS = 0.15

SETTLING_STEPS = 10
"""Paced steps before the window, in which whatever adapts to the pace can do so."""

Step = Callable[[int], object]
"""Does one operation, given its sequence number."""


def job() -> SimpleNamespace:
    """The keywords of `Trial.start_python`, with `seconds` and `directory`."""
    return SimpleNamespace(**json.loads(sys.argv[1]))


def report(**figures: float) -> None:
    print(json.dumps(figures), flush=True)


def rate(step: Step, *, warm_up: int = 1, stride: int = 1, each: int = 1) -> NoReturn:
    """Reports the rate of operations, `each` to a step. Reads the clock once in `stride` steps."""
    seconds = job().seconds
    first = done = _warm_up(step, warm_up)
    report()
    started = perf_counter()
    while (elapsed := perf_counter() - started) < seconds:
        for sequence in range(done, done + stride):
            step(sequence)
        done += stride
    report(rate=(done - first) * each / elapsed)
    _rest()


def latency(step: Step, *, warm_up: int = 1, interval: float | None = None) -> NoReturn:
    """Like `rate`, but also times each step. Steps begin `interval` seconds apart, or at once."""
    seconds = job().seconds
    sequence = _warm_up(step, warm_up)
    if interval:
        for _ in range(SETTLING_STEPS):
            sleep(interval)
            step(sequence)
            sequence += 1
    report()
    times: list[float] = []
    started = last = perf_counter()
    while last - started < seconds:
        if interval:
            sleep(max(0, started + interval * (len(times) + 1) - last))
            last = perf_counter()
        step(sequence)
        sequence += 1
        now = perf_counter()
        times.append(now - last)
        last = now
    times.sort()
    count = len(times)
    p50, p99 = (times[(count - 1) * percent // 100] for percent in (50, 99))
    report(rate=count / (last - started), p50=p50, p99=p99)
    _rest()


def once(run: Callable[[], int]) -> NoReturn:
    """Reports the rate of one long job, which returns how many operations it did."""
    report()
    started = perf_counter()
    report(rate=run() / (perf_counter() - started))
    _rest()


def _warm_up(step: Step, steps: int) -> int:
    # The first step waits for the other processes to start.
    step(0)
    started, done = perf_counter(), 1
    while done < steps or perf_counter() - started < WARM_UP_SECONDS:
        step(done)
        done += 1
    return done


def _rest() -> NoReturn:
    """Keeps everything as it is, for the harness to measure."""
    while True:
        signal.pause()
