"""The conditions that real programs meet. In each, brokerd should match the best blocking peer."""

import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean

from harness.model import (
    CPU,
    KIB,
    MEMORY,
    MIB,
    P50,
    P99,
    RATE,
    Case,
    Contender,
    Metric,
    Target,
    bandwidth,
)
from harness.processes import Figures, cpu_seconds
from harness.tally import Tally
from harness.trial import MEMORY_INTERVAL_SECONDS, Trial, TrialError

from .languages import LANGUAGES, Language

WARM_UP_SECONDS = 0.15
BUSY_PROCESSES = 2

DEALT = "-dealt"
"""Marks a peer that does an easier job, since it has no competing consumers."""

UNBOUNDED = "brokerd-unbounded"
"""The default queue. Nothing holds its producers back, so they take time from the consumers."""

MIXED_SIZES = [
    MIB if n == 0 else 64 * KIB if n % 16 == 0 else 4 * KIB if n % 4 == 0 else 64 for n in range(64)
]
"""48 of 64 B, 12 of 4 KiB, 3 of 64 KiB and one of 1 MiB."""

LEAST_SHARE = Metric("least_share", "least share, %", 100)
BUSY_RATE = Metric("busy_rate", "busy processes' rate, %", 100)
BUSY_TIME = Metric("busy_time", "busy processes' CPU time, %", 100)
LOAD = Metric("cores", "CPU, ms/s", 1e3)


def crowd(
    producers: int,
    consumers: int,
    language: Language,
    name: str,
    trial: Trial,
    size: int = 64,
    **job: object,
) -> Figures:
    tally = Tally(trial.directory, consumers + producers)
    language.start_crowd(trial, name.removesuffix(DEALT), producers, consumers, size, **job)
    trial.wait_until(tally.is_ready)
    time.sleep(WARM_UP_SECONDS)

    def window(sample_memory: Callable[[], object]) -> Figures:
        opened, before = time.monotonic(), tally.read()
        while (left := opened + trial.seconds - time.monotonic()) > MEMORY_INTERVAL_SECONDS:
            time.sleep(MEMORY_INTERVAL_SECONDS)
            sample_memory()
        time.sleep(max(0, left))
        counts, seconds = tally.since(before), time.monotonic() - opened
        taken, sent = counts[:consumers], counts[consumers:]
        trial.check()
        if not any(taken):
            raise TrialError("no message arrived in the window")
        least_share = min(min(side) / (mean(side) or 1) for side in (taken, sent))
        return {"rate": sum(taken) / seconds, "least_share": least_share}

    return trial.account(window)


def mixed(language: Language, name: str, trial: Trial) -> Figures:
    job = {"sizes": MIXED_SIZES, "depth": len(MIXED_SIZES)}
    return trial.measure(language.start_pair(trial, name, "stream", max(MIXED_SIZES), **job))


def beside_busy(interval: float | None, language: Language, name: str, trial: Trial) -> Figures:
    trial.confine(BUSY_PROCESSES)
    tally = Tally(trial.directory, BUSY_PROCESSES)
    for slot in range(BUSY_PROCESSES):
        busy = trial.start(sys.executable, "-m", "workers.busy", trial.directory, str(slot))
        trial.bystanders.add(busy.pid)
    trial.wait_until(tally.is_ready)

    def watch(wait: Callable[[], Figures | None]) -> Figures:
        opened, before, cpu = time.monotonic(), tally.read(), cpu_seconds(trial.bystanders)
        figures = wait() or {}
        steps, cpu = sum(tally.since(before)), cpu_seconds(trial.bystanders) - cpu
        seconds = time.monotonic() - opened
        return figures | {"busy_rate": steps / seconds, "busy_time": cpu / seconds / BUSY_PROCESSES}

    alone = watch(partial(time.sleep, trial.seconds / 2))
    timer = language.start_pair(trial, name, "round-trip", interval=interval)
    trial.read(timer)
    figures = trial.account(lambda _: watch(partial(trial.read, timer)))
    return figures | {"busy_rate": figures["busy_rate"] / alone["busy_rate"]}


def one_core(language: Language, name: str, trial: Trial) -> Figures:
    trial.confine(1)
    return trial.measure(language.start_pair(trial, name, "round-trip"))


def trickle(language: Language, name: str, trial: Trial) -> Figures:
    trial.seconds *= 2
    return trial.measure(language.start_pair(trial, name, "round-trip", interval=1 / 100))


def first_gibibyte(language: Language, name: str, trial: Trial) -> Figures:
    start = language.bursts(trial, "brokerd" if name.startswith("brokerd") else name, MIB, 1024)
    if name == "brokerd-warm":
        earlier = start()
        trial.read(earlier)
        trial.read(earlier)
        trial.end(earlier)
    return trial.measure(start())


def no_worse(metric: Metric, peers: Sequence[str], subject: str = "brokerd") -> Target:
    if metric.rises:
        return Target(metric, peers, at_least=1, subject=subject)
    return Target(metric, peers, at_most=1, subject=subject)


def cases(language: Language) -> list[Case]:
    def case(
        name: str,
        title: str,
        run: Callable[[Language, str, Trial], Figures],
        names: Sequence[str],
        metrics: Sequence[Metric],
        targets: Sequence[Target],
    ) -> Case:
        contenders: dict[str, Contender] = {name: partial(run, language, name) for name in names}
        title = f"{language.name.title()}, {title}"
        name = f"real-{language.name}-{name}"
        return Case(language.name, name, title, contenders, [*metrics, CPU, MEMORY], targets)

    def crowd_case(producers: int, consumers: int) -> Case:
        competing, dealing = language.competing, language.dealing
        if consumers == 1:
            ours, targets = ["brokerd"], [no_worse(RATE, [*competing, *dealing])]
        else:
            ours = ["brokerd", UNBOUNDED, "brokerd-batches"]
            dealing = [name + DEALT for name in dealing]
            targets = [no_worse(RATE, competing), no_worse(RATE, dealing)]
            targets.append(no_worse(RATE, competing, UNBOUNDED))
        targets += [Target(RATE, competing, subject=name) for name in language.relayed]
        return case(
            f"{producers}-to-{consumers}",
            f"64 B, {producers} to {consumers}",
            partial(crowd, producers, consumers),
            [*ours, *language.relayed, *competing, *dealing],
            [RATE, LEAST_SHARE],
            targets,
        )

    quick, roomy = language.quick, language.roomy
    pingers, speed = ["brokerd", *language.relayed, *quick], bandwidth(MIB)

    def beside_quick(*metrics: Metric) -> list[Target]:
        relayed = [Target(it, quick, subject=name) for name in language.relayed for it in metrics]
        return [no_worse(metric, quick) for metric in metrics] + relayed

    prompt = beside_quick(P50, P99)
    arenas = ["brokerd-cold", "brokerd-warm"]
    return [
        crowd_case(8, 1),
        crowd_case(1, 8),
        crowd_case(8, 8),
        case(
            "mixed",
            "a stream of 64 B to 1 MiB",
            mixed,
            ["brokerd", *roomy],
            [RATE],
            [no_worse(RATE, roomy)],
        ),
        case(
            "busy",
            "round trips beside two busy processes",
            partial(beside_busy, None),
            pingers,
            [P50, P99, RATE, BUSY_RATE, BUSY_TIME],
            prompt,
        ),
        # Only at a fixed pace does every contender have the same work to take time for.
        case(
            "busy-paced",
            "1,000 round trips a second beside two busy processes",
            partial(beside_busy, 1 / 1000),
            pingers,
            [P50, P99, BUSY_RATE, BUSY_TIME],
            [*prompt, Target(BUSY_TIME, quick, at_least=1)],
        ),
        case("one-core", "round trips on one core", one_core, pingers, [P50, P99], prompt),
        case(
            "trickle",
            "100 round trips a second",
            trickle,
            pingers,
            [P50, P99, LOAD],
            beside_quick(P50, LOAD),
        ),
        case(
            "first-gib",
            "a new client's first 1 GiB",
            first_gibibyte,
            [*arenas, *roomy],
            [speed],
            [no_worse(speed, roomy, arena) for arena in arenas],
        ),
    ]


CASES = [case for language in LANGUAGES for case in cases(language)]
