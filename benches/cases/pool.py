"""`Pool`, `Executor` and the joblib backend, with only an import or a setting changed."""

from functools import partial

from harness.model import CPU, MEMORY, P50, P99, Case, Contender, Metric, Target
from harness.processes import Figures
from harness.trial import Trial

from .python import STANDARD, prepare
from .tasks import SLOW_P50, TASKS
from .tasks import STANDARD as EXECUTOR

LOKY = "loky"
MODULES = {"joblib_arrays": "joblib", "scikit_learn": "sklearn", "dask": "dask"}

ARRAYS = Metric("rate", "MiB/s", 4)
SLOW_CPU = Metric("cpu", "CPU, ms/array", 1e3)


def run(pattern: str, count: int, is_ours: bool, trial: Trial) -> Figures:
    prepare("brokerd", trial)
    if pattern in MODULES:
        trial.tools.require(MODULES[pattern])
    if is_ours:
        trial.start_brokerd("4GiB")
    # loky would leave its files in /dev/shm when it is killed.
    trial.environment["JOBLIB_TEMP_FOLDER"] = f"/dev/shm/{trial.prefix}joblib"
    return trial.measure(trial.start_python("pool", pattern=pattern, count=count, is_ours=is_ours))


def beside(peer: str, pattern: str, count: int = 0) -> dict[str, Contender]:
    return {name: partial(run, pattern, count, name != peer) for name in ("brokerd", peer)}


CASES = [
    Case(
        "python",
        "pool-imap",
        "imap_unordered of 10,000 empty tasks, in chunks of 1",
        beside(STANDARD, "imap", 10_000),
        [TASKS, CPU, MEMORY],
        [Target(TASKS, STANDARD, at_least=5)],
    ),
    Case(
        "python",
        "pool-apply",
        "apply of an empty task",
        beside(STANDARD, "apply"),
        [P50, P99, CPU, MEMORY],
        [Target(P50, STANDARD, at_most=1 / 8)],
    ),
    Case(
        "python",
        "pool-arrays",
        "map over 16 arrays of 4 MiB, in and out",
        beside(STANDARD, "arrays", 16),
        [ARRAYS, SLOW_CPU, MEMORY],
        [Target(ARRAYS, STANDARD, at_least=10)],
    ),
    Case(
        "python",
        "pool-executor",
        "10,000 empty tasks, submitted to an executor and then collected",
        beside(EXECUTOR, "executor", 10_000),
        [TASKS, CPU, MEMORY],
        [Target(TASKS, EXECUTOR, at_least=10)],
    ),
    Case(
        "python",
        "pool-joblib",
        "joblib, 32 tasks that each return an array of 4 MiB",
        beside(LOKY, "joblib_arrays", 32),
        [ARRAYS, SLOW_CPU, MEMORY],
        [Target(ARRAYS, LOKY, at_least=5)],
    ),
    Case(
        "python",
        "pool-scikit-learn",
        "scikit-learn: a logistic regression on 20,000 x 100 values, cross-validated in 6 folds",
        beside(LOKY, "scikit_learn", 6),
        [SLOW_P50, MEMORY],
        [Target(SLOW_P50, LOKY)],
    ),
    Case(
        "python",
        "pool-dask",
        "Dask on an executor: sums and reductions of a 2,048 x 2,048 array in 16 chunks",
        beside(EXECUTOR, "dask", 4),
        [SLOW_P50, MEMORY],
        [Target(SLOW_P50, EXECUTOR)],
    ),
]
