"""Short jobs from the shell, beside GNU parallel and xargs."""

import os
import shlex
import shutil
import subprocess
import time
from functools import partial

from harness.model import Case, Metric, Target
from harness.processes import Figures
from harness.tools import MissingError
from harness.trial import GRACE_SECONDS, Trial, TrialError

COUNT = 2000
JOBS = Metric("rate", "jobs/s")


def pipeline(runner: str, jobs: int, trial: Trial) -> str:
    """A line of shell that runs `echo` for each line of its standard input."""
    if runner == "brokerd":
        trial.start_brokerd()
        ctl = shlex.quote(str(trial.tools.brokerctl))
        return f"{ctl} put jobs --lines && {ctl} work jobs --all -j {jobs} -- echo {{}}"
    if runner == "xargs":
        return f"xargs -n 1 -P {jobs} echo"
    if not shutil.which("parallel"):
        raise MissingError("GNU parallel is not installed")
    return f"parallel --plain -j {jobs} echo {{}}"


def run(runner: str, jobs: int, trial: Trial) -> Figures:
    script = pipeline(runner, jobs, trial)
    lines = [str(number) for number in range(COUNT)]
    source, output = trial.directory / "input", trial.directory / "output"
    source.write_text("\n".join(lines) + "\n")
    # Parallel keeps files in the home directory, and starts each job through the caller's shell.
    environment = trial.environment | {"HOME": str(trial.directory), "PARALLEL_SHELL": "/bin/sh"}
    with source.open() as stdin, output.open("w") as stdout:
        started = time.monotonic()
        try:
            ended = subprocess.run(
                ["sh", "-c", script],
                stdin=stdin,
                stdout=stdout,
                stderr=subprocess.PIPE,
                env=environment,
                timeout=4 * GRACE_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired as error:
            raise TrialError(str(error)) from None
        seconds = time.monotonic() - started
    if ended.returncode or sorted(output.read_text().split()) != sorted(lines):
        raise TrialError(
            f"wrong output, with status {ended.returncode}: {os.fsdecode(ended.stderr)}"
        )
    return {"rate": COUNT / seconds}


CASES = [
    Case(
        "rust",
        f"work-j{jobs}",
        f"{COUNT:,} runs of `echo`, {jobs} at a time",
        {runner: partial(run, runner, jobs) for runner in ("brokerd", "parallel", "xargs")},
        [JOBS],
        [Target(JOBS, "parallel", at_least=1.5), Target(JOBS, "xargs")],
    )
    for jobs in (1, 4)
]
