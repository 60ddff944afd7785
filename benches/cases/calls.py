"""Calls between two Python processes, beside gRPC on a Unix socket."""

from functools import partial

from harness.model import CPU, MEMORY, P50, P99, RATE, Case, Contender, Metric, Target
from harness.processes import Figures
from harness.trial import Trial

STEP_SECONDS = 0.01
"""How long the model of a running batch takes for a step, in which it sleeps."""

STEPS_P50, STEPS_P99 = (Metric(key, f"{key}, steps", 1 / STEP_SECONDS) for key in ("p50", "p99"))


def run(peer: str, pattern: str, trial: Trial) -> Figures:
    trial.tools.require(peer)
    if peer == "brokerd":
        trial.start_brokerd()
    trial.start_python("calls", peer=peer, role="serve")
    return trial.measure(trial.start_python("calls", peer=peer, role=pattern))


def join(trial: Trial) -> Figures:
    trial.start_brokerd()
    trial.start_python("calls", peer="brokerd", role="batch", step=STEP_SECONDS)
    return trial.measure(trial.start_python("calls", peer="brokerd", role="join"))


def contenders(pattern: str) -> dict[str, Contender]:
    return {peer: partial(run, peer, pattern) for peer in ("brokerd", "grpc")}


CASES = [
    Case(
        "python",
        "python-call",
        "a call with 64 B each way",
        contenders("unary"),
        [P50, P99, CPU, MEMORY],
        [Target(P50, "grpc", at_most=1 / 10)],
    ),
    Case(
        "python",
        "python-responses",
        "a stream of 64 B responses from a generator",
        contenders("stream"),
        [RATE, CPU, MEMORY],
        [Target(RATE, "grpc", at_least=20)],
    ),
    Case(
        "python",
        "python-join",
        "the first response to a short request that joins a running batch",
        {"brokerd": join},
        [STEPS_P99, STEPS_P50],
        [Target(STEPS_P99, at_most=3)],
    ),
]
