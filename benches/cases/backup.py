"""A backup and a restore of 1 GiB, beside copying a file of that size."""

import os
import subprocess
from functools import partial
from pathlib import Path
from time import perf_counter

from harness.model import MIB, Case, Metric, Target
from harness.processes import Figures
from harness.trial import Trial

SIZE = 1024 * MIB
SPEED = Metric("rate", "GB/s", 1e-9)


def run(trial: Trial, *command: str | Path, stdin: bytes | None = None) -> None:
    subprocess.run(
        command, input=stdin, env=trial.environment, stdout=subprocess.DEVNULL, check=True
    )


def timed(trial: Trial, *commands: list[str | Path]) -> Figures:
    os.sync()
    started = perf_counter()
    for command in commands:
        run(trial, *command)
    return {"rate": SIZE / (perf_counter() - started)}


def copy(trial: Trial, *, syncs: bool) -> Figures:
    source, target = trial.directory / "source", trial.directory / "target"
    source.write_bytes(os.urandom(MIB) * (SIZE // MIB))
    sync: list[list[str | Path]] = [["sync", target]] if syncs else []
    return timed(trial, ["cp", "--reflink=never", source, target], *sync)


def ours(verb: str, trial: Trial) -> Figures:
    brokerctl, item, file = (
        trial.tools.brokerctl,
        trial.directory / "item",
        trial.directory / "file",
    )
    trial.environment["BROKERD_STATE_DIR"] = str(trial.directory / "state")
    trial.start_brokerd()
    item.write_bytes(os.urandom(MIB))
    run(trial, brokerctl, "queue", "create", "q", "--durable")
    run(trial, brokerctl, "put", "q", *[item] * (SIZE // MIB))
    if verb == "restore":
        run(trial, brokerctl, "backup", file)
        run(trial, brokerctl, "queue", "delete", "q")
    return timed(trial, [brokerctl, verb, file])


CASES = [
    Case(
        "rust",
        "backup",
        "a durable queue of 1 GiB, in messages of 1 MiB, to a file and back",
        {
            "backup": partial(ours, "backup"),
            "restore": partial(ours, "restore"),
            "cp": partial(copy, syncs=False),
            "cp-and-sync": partial(copy, syncs=True),
        },
        [SPEED],
        [
            Target(SPEED, peer, at_least=0.5, subject=verb)
            for verb in ("backup", "restore")
            for peer in ("cp", "cp-and-sync")
        ],
    )
]
