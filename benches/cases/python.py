"""Streams, round trips and the first message between two Python processes."""

import time
from functools import partial
from statistics import median
from subprocess import Popen

from harness.model import (
    CPU,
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
from harness.processes import Figures
from harness.trial import Trial

from .rust import BLOCKING, POLLING, depth

STANDARD, PIPE = "multiprocessing", "multiprocessing.Pipe"
JOINABLE = "multiprocessing-joinable"
MODULES = {
    "brokerd": "brokerd",
    "brokerd-batches": "brokerd",
    "brokerd-unbounded": "brokerd",
    "brokerd-ack": "brokerd",
    "brokerd-asyncio": "brokerd",
    "brokerd-joinable": "brokerd",
    "brokerd-priority": "brokerd",
    STANDARD: "multiprocessing",
    JOINABLE: "multiprocessing",
    PIPE: "multiprocessing",
    "faster-fifo": "faster_fifo",
    "pyzmq": "zmq",
    "torch": "torch.multiprocessing",
    BLOCKING: "iceoryx2",
    POLLING: "iceoryx2",
}
FOR_BYTES = ["brokerd", STANDARD, "faster-fifo", "pyzmq", BLOCKING, POLLING]
FOR_ARRAYS = ["brokerd", STANDARD, "faster-fifo", "pyzmq", "torch", BLOCKING]

FIRST_MESSAGE = Metric("first_message", "first message, ms", 1e3)


def prepare(name: str, trial: Trial) -> None:
    trial.tools.require(MODULES[name].partition(".")[0])
    # Nothing here computes, so the libraries' thread pools would only be noise.
    trial.environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def start(trial: Trial, module: str, channel: str, size: int = 64, **job: object) -> Popen[bytes]:
    """Starts a worker that uses `workers/channels.py`."""
    usual = {"depth": depth(size), "sizes": [], "interval": None, "producers": 1, "consumers": 1}
    return trial.start_python(
        module, channel=channel, size=size, prefix=trial.prefix, **usual | job
    )


def pairs(names: list[str], pattern: str, size: int, suffix: str = "") -> dict[str, Contender]:
    def run(name: str, trial: Trial) -> Figures:
        prepare(name, trial)
        if name == "brokerd":
            trial.start_brokerd()
        return trial.measure(start(trial, "pair", name + suffix, size, pattern=pattern))

    return {name: partial(run, name) for name in names}


def puts(mebibytes: int) -> Case:
    size = mebibytes * MIB
    speed = bandwidth(size)

    def copy_once(trial: Trial) -> Figures:
        return trial.measure(trial.start_python("copy_once", size=size))

    target = Target(speed, STANDARD, at_least=20)
    if mebibytes == 1:
        near_a_copy = Target(speed, "copy-once", at_least=0.7)
        target = Target(speed, STANDARD, at_least=25, otherwise=near_a_copy)
    return Case(
        "python",
        f"python-put-{mebibytes}mib",
        f"a stream of {mebibytes} MiB arrays by put",
        {**pairs(FOR_ARRAYS, "stream", size), "copy-once": copy_once},
        [speed, CPU, MEMORY],
        [target],
    )


def loans(mebibytes: int) -> Case:
    size = mebibytes * MIB
    speed = bandwidth(size)
    return Case(
        "python",
        f"python-loan-{mebibytes}mib",
        f"a stream of {mebibytes} MiB arrays written in place",
        pairs(["brokerd", BLOCKING, POLLING], "stream", size, "-loan"),
        [speed, CPU, MEMORY],
        [Target(speed, BLOCKING, at_least=0.9)],
    )


def first_message(name: str, trial: Trial) -> Figures:
    prepare(name, trial)
    # A plain file in the user's place keeps Python from trying the machine's daemon.
    (trial.directory / "brokerd").mkdir()
    (trial.directory / "brokerd" / "brokerd.sock").touch()
    del trial.environment["BROKERD_SOCKET"]
    times: list[float] = []
    while sum(times) < trial.seconds:
        started = time.monotonic()
        program = trial.start(trial.tools.python, "-m", "workers.first_message", MODULES[name])
        times.append(trial.read(program)["clock"] - started)
        memory = trial.memory()
        trial.end_processes()
    return {"first_message": median(times), "memory": memory}


CASES = [
    Case(
        "python",
        "python-64b",
        "a stream of 64 B",
        pairs(FOR_BYTES, "stream", 64),
        [RATE, CPU, MEMORY],
        [Target(RATE, "pyzmq", at_least=2)],
    ),
    puts(1),
    puts(16),
    loans(1),
    loans(16),
    Case(
        "python",
        "python-round-trip",
        "64 B there and back",
        pairs(FOR_BYTES, "round-trip", 64),
        [P50, P99, CPU, MEMORY],
        [Target(P50, STANDARD, at_most=1 / 8)],
    ),
    Case(
        "python",
        "python-start",
        "from starting the interpreter to a child's first message, private daemon included",
        {
            name: partial(first_message, name)
            for name in ("brokerd", STANDARD, "faster-fifo", "torch")
        },
        [FIRST_MESSAGE, MEMORY],
        [Target(FIRST_MESSAGE, STANDARD, at_most=2.5)],
    ),
]
