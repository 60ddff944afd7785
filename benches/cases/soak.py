"""Everything at once for ten minutes, to show that nothing grows and nothing slows."""

import json
import subprocess
import time
from statistics import median

from harness.model import MIB, Case, Metric, Target
from harness.processes import Figures, descendants, descriptors, memory_bytes
from harness.tally import Tally
from harness.trial import Trial, TrialError

from .conditions import MIXED_SIZES
from .python import prepare

ACTIVITIES = ["queues", "bursts", "claims", "calls", "objects", "tasks", "visitors"]
"""Functions of `workers/soak.py`."""

SAMPLES = 40
LEAST_SECONDS = 10

DAEMON_MEMORY = Metric("daemon_memory", "the daemon's memory, MiB", 1 / MIB)
ALL_MEMORY = Metric("all_memory", "all processes' memory, MiB", 1 / MIB)
DAEMON_DESCRIPTORS = Metric("daemon_descriptors", "the daemon's descriptors")
ALL_DESCRIPTORS = Metric("all_descriptors", "all processes' descriptors")
ARENA = Metric("arena", "the arena's pages, MiB", 1 / MIB)
LEVELS = [DAEMON_MEMORY, ALL_MEMORY, ARENA, DAEMON_DESCRIPTORS, ALL_DESCRIPTORS]
RATES = [Metric(f"{name}_rate", f"{name}, steps/s") for name in ACTIVITIES]


def drift(metric: Metric) -> Metric:
    """The median of the last quarter over that of the second. The first is for warming up."""
    return Metric(f"{metric.key}_drift", f"{metric.title.partition(',')[0]}, late / early")


def arena_bytes(trial: Trial) -> int:
    """Unlike the processes' memory, it includes pages that nobody maps any more."""
    status = [str(trial.tools.brokerctl), "--socket", str(trial.socket), "--json", "status"]
    return int(json.loads(subprocess.check_output(status))["arena"]["resident_bytes"])


def soak(trial: Trial) -> Figures:
    prepare("brokerd", trial)
    started = trial.start_brokerd("4GiB").pid
    tally = Tally(trial.directory, len(ACTIVITIES))
    trial.start_python("soak", activities=ACTIVITIES, sizes=MIXED_SIZES, depth=len(MIXED_SIZES))
    trial.wait_until(tally.is_ready)
    daemon = {started, *descendants(root=started)}
    samples: dict[float, Figures] = {}
    opened = time.monotonic()
    for _ in range(SAMPLES):
        began, before = time.monotonic(), tally.read()
        time.sleep(max(trial.seconds, LEAST_SECONDS) / SAMPLES)
        counts, now = tally.since(before), time.monotonic()
        if daemon != {started, *descendants(root=started)}:
            raise TrialError(f"the daemon crashed within {now - opened:.0f} s")
        samples[now - opened] = {
            DAEMON_MEMORY.key: memory_bytes(daemon),
            ALL_MEMORY.key: trial.memory(),
            ARENA.key: arena_bytes(trial),
            DAEMON_DESCRIPTORS.key: descriptors(daemon),
            ALL_DESCRIPTORS.key: descriptors(trial.pids()),
        } | {rate.key: count / (now - began) for rate, count in zip(RATES, counts, strict=True)}
    return summarize(samples)


def summarize(samples: dict[float, Figures]) -> Figures:
    figures: Figures = {}
    quarter = SAMPLES // 4
    for metric in (*LEVELS, *RATES):
        values = [sample[metric.key] for sample in samples.values()]
        early, late = median(values[quarter : 2 * quarter]), median(values[-quarter:])
        if not early:
            raise TrialError(f"{metric.title} stayed at 0")
        figures |= {metric.key: late, drift(metric).key: late / early}
        figures |= {f"{metric.key}@{at:.1f}": sample[metric.key] for at, sample in samples.items()}
    return figures


CASES = [
    Case(
        "python",
        "soak",
        "queues, claims, calls, objects, tasks and visiting clients at once",
        {"brokerd": soak},
        [*LEVELS, *RATES],
        [Target(drift(level), at_most=1.1) for level in LEVELS]
        + [Target(drift(rate), at_least=0.8) for rate in RATES],
        seconds=600,
        series=[DAEMON_MEMORY, ALL_MEMORY, ARENA, DAEMON_DESCRIPTORS, *RATES[:2]],
    )
]
