"""Calls and tasks between daemons, each of which stands for a machine, through their bridges."""

from functools import partial

from harness.model import CPU, MEMORY, P50, P99, Case, Metric, Target
from harness.processes import Figures
from harness.trial import Trial

from .python import prepare
from .rust import workers

DIRECT, ONE, THREE = "async-nats", "1 daemon", "3 daemons"

TASKS = Metric("rate", "tasks/s")

MODULE = "workers.naps"
WORKERS_PER_DAEMON = 2


def start_machine(trial: Trial, name: str, server: str | None, route: str) -> None:
    """Processes that start after this use its daemon."""
    trial.socket = trial.directory / f"{name}.sock"
    trial.environment["BROKERD_SOCKET"] = str(trial.socket)
    trial.start_brokerd()
    if server is not None:
        config = trial.directory / f"{name}.toml"
        config.write_text(f'socket = "{trial.socket}"\nnats.servers = ["{server}"]\n{route}\n')
        trial.start(trial.tools.bridge, "--config", config)


def bridged_call(trial: Trial) -> Figures:
    server = trial.start_nats()
    start_machine(trial, "far", server, 'offer = [{ service = "echo" }]')
    workers(trial, trial.socket)(role="serve")
    start_machine(trial, "near", server, 'use = [{ service = "echo" }]')
    return trial.measure(workers(trial, trial.socket)(role="call"))


def bare_request(trial: Trial) -> Figures:
    start = workers(trial, trial.start_nats(), "jetstream")
    start(role="serve")
    return trial.measure(start(role="call"))


def tasks(daemons: int, trial: Trial) -> Figures:
    prepare("brokerd", trial)
    server = trial.start_nats() if daemons > 1 else None
    for number, role in enumerate(["offer"] * (daemons - 1) + ["use"]):
        route = f'{role} = [{{ tasks = "{MODULE}", pickle = true }}]'
        start_machine(trial, f"machine{number}", server, route)
        for _ in range(WORKERS_PER_DAEMON):
            trial.start(trial.tools.python, "-m", "brokerd", "worker", MODULE)
    total = daemons * WORKERS_PER_DAEMON
    return trial.measure(trial.start_python("machines", workers=total))


CASES = [
    Case(
        "rust",
        "machines-call",
        "a call with 64 B each way, to another daemon",
        {"brokerd": bridged_call, DIRECT: bare_request},
        [P50, P99, CPU, MEMORY],
        [Target(P50, DIRECT, at_most=1.5)],
    ),
    Case(
        "python",
        "machines-tasks",
        "tasks that sleep for 10 ms, on two workers for each daemon",
        {THREE: partial(tasks, 3), ONE: partial(tasks, 1)},
        [TASKS, CPU, MEMORY],
        [Target(TASKS, ONE, at_least=2.7, subject=THREE)],
    ),
]
