"""What the daemon itself costs: idle, under many subscribers, a long backlog or many clients."""

import time
from functools import partial
from subprocess import Popen

from harness.model import CPU, MEMORY, MIB, P50, P99, Case, Metric, Target
from harness.processes import Figures, cpu_seconds, descendants, resident_bytes
from harness.trial import Trial

from .rust import CLAIMS, ROUND_TRIP, STREAM, depth, workers

FLAT = 1.25
"""How much dearer an operation may be, at ten times the load, and still count as flat."""

SETTLE_SECONDS = 0.2
BUDGETS = ("64MiB", "1TiB")

FIRST_ANSWER = Metric("first_answer", "first answer, ms", 1e3)
IDLE_CPU = Metric("idle_cpu", "CPU, ms/s", 1e3)
RESIDENT = Metric("resident", "resident MiB", 1 / MIB)
COPIES = Metric("copies", "memory / payload")
COST = Metric("cost", "ns/message", 1e9)
BOOKKEEPING = Metric("bookkeeping", "bookkeeping, B/message")


def cold_start(trial: Trial, budget: str | None = None) -> tuple[Popen[bytes], float]:
    """Starts the daemon, and returns it with the seconds until its first answer."""
    probe = workers(trial, trial.socket)(role="probe")
    trial.read(probe)
    started = time.monotonic()
    daemon = trial.start_brokerd(budget)
    return daemon, trial.read(probe)["clock"] - started


def idle(budget: str, trial: Trial) -> Figures:
    daemon, first_answer = cold_start(trial, budget)
    time.sleep(SETTLE_SECONDS)
    both = [daemon.pid, *descendants(root=daemon.pid)]
    before = cpu_seconds(both)
    time.sleep(trial.seconds)
    cpu = cpu_seconds(both) - before
    trial.check()
    return {
        "first_answer": first_answer,
        "idle_cpu": cpu / trial.seconds,
        "resident": sum(map(resident_bytes, both)),
    }


def fan_out(count: int, trial: Trial) -> Figures:
    size = 16 * MIB
    trial.start_brokerd()
    start = workers(trial, trial.socket, size=size)
    subscribers = [start(role="subscribe") for _ in range(count)]
    for subscriber in subscribers:
        trial.read(subscriber)
    start(role="publish")
    for subscriber in subscribers:
        trial.read(subscriber)
    memory = trial.memory()
    return {"memory": memory, "copies": memory / (size * depth(size))}


def backlog(count: int, trial: Trial) -> Figures:
    size = 64
    # The journal's pages are not a message's bookkeeping.
    daemon = trial.start_brokerd(supervised=False)
    start = workers(trial, trial.socket, size=size)
    probe = start(role="probe")
    trial.read(probe)
    trial.read(probe)
    empty = resident_bytes(daemon.pid)
    figures = trial.measure(start(role="churn", count=count))
    bookkeeping = (resident_bytes(daemon.pid) - empty) / count - size
    return figures | {"cost": 1 / figures["rate"], "bookkeeping": bookkeeping}


def beside_idle_clients(roles: tuple[str, str], count: int, trial: Trial) -> Figures:
    # One process maps the arena once for each client, so the budget must be modest.
    trial.start_brokerd("4GiB")
    start = workers(trial, trial.socket, CLAIMS)
    trial.read(start(role="idle", count=count))
    start(role=roles[0])
    figures = trial.measure(start(role=roles[1]))
    return figures | {"cost": 1 / figures["rate"]}


def idle_clients(name: str, title: str, roles: tuple[str, str], *metrics: Metric) -> Case:
    return Case(
        "rust",
        f"daemon-clients-{name}",
        f"{title} beside idle clients",
        {f"{n}-clients": partial(beside_idle_clients, roles, n) for n in (100, 1000)},
        [*metrics, CPU, MEMORY],
        [Target(metrics[0], "100-clients", at_most=FLAT, subject="1000-clients")],
    )


CASES = [
    Case(
        "rust",
        "daemon-idle",
        "a new daemon with one quiet client, by budget",
        {budget: partial(idle, budget) for budget in BUDGETS},
        [FIRST_ANSWER, IDLE_CPU, RESIDENT],
        [
            Target(metric, at_most=bound, subject=budget)
            for metric, bound in [(FIRST_ANSWER, 50), (IDLE_CPU, 0), (RESIDENT, 10)]
            for budget in BUDGETS
        ],
    ),
    Case(
        "rust",
        "daemon-fan-out",
        "subscribers that each read and hold the same eight 16 MiB frames",
        {"1-subscriber": partial(fan_out, 1), "8-subscribers": partial(fan_out, 8)},
        [MEMORY, COPIES],
        [Target(COPIES, at_most=1.1, subject="8-subscribers")],
    ),
    Case(
        "rust",
        "daemon-backlog",
        "a put and a get of 64 B on a long queue",
        {"100k-queued": partial(backlog, 100_000), "1m-queued": partial(backlog, 1_000_000)},
        [COST, BOOKKEEPING, CPU, MEMORY],
        [
            Target(COST, "100k-queued", at_most=FLAT, subject="1m-queued"),
            Target(BOOKKEEPING, at_most=200, subject="100k-queued"),
            Target(BOOKKEEPING, at_most=200, subject="1m-queued"),
        ],
    ),
    idle_clients("stream", "a stream of 64 B claims", STREAM, COST),
    idle_clients("round-trip", "64 B claims there and back", ROUND_TRIP, P50, P99),
]
