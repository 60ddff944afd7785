"""Streams between two C processes, beside the same between two Rust ones."""

from harness.model import CPU, MEMORY, MIB, RATE, Case, Metric, Target, bandwidth
from harness.processes import Figures
from harness.trial import Trial

from . import rust


def beside_rust(way: str, title: str, transport: str, size: int, speed: Metric) -> Case:
    def run(trial: Trial) -> Figures:
        trial.start_brokerd()
        job = (way, str(size), str(rust.depth(size)), str(trial.seconds))
        trial.start(trial.tools.c_worker, "produce", *job)
        return trial.measure(trial.start(trial.tools.c_worker, "consume", *job))

    contenders = {"brokerd": run, "rust": rust.pair(rust.STREAM, transport, size)}
    targets = [Target(speed, "rust", at_least=0.9)]
    return Case("c", f"c-{way}", title, contenders, [speed, CPU, MEMORY], targets)


CASES = [
    beside_rust("claims", "a stream of 64 B in C, each acknowledged", rust.CLAIMS, 64, RATE),
    beside_rust("loans", "a stream of 1 MiB loans in C", "brokerd-loan", MIB, bandwidth(MIB)),
]
