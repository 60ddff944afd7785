"""Programs that use a pool of two workers. Each runs unchanged on ours and on its peer."""

import importlib
from typing import Any

import numpy as np

from . import timing

WORKERS = 2

ARRAY_BYTES = 4 << 20


def echo(value: Any) -> Any:
    return value


def make_array(value: int) -> Any:
    return np.full(ARRAY_BYTES, value, np.uint8)


def check(got: object, wanted: object) -> None:
    if got != wanted:
        raise ValueError(f"got {got!r} for {wanted!r}")


def open_pool(is_ours: bool) -> Any:
    package = "brokerd.multiprocessing" if is_ours else "multiprocessing"
    return importlib.import_module(package).Pool(WORKERS)


def open_executor(is_ours: bool) -> Any:
    if is_ours:
        return importlib.import_module("brokerd").Executor(WORKERS)
    return importlib.import_module("concurrent.futures").ProcessPoolExecutor(WORKERS)


def choose_backend(is_ours: bool) -> Any:
    import joblib

    if is_ours:
        importlib.import_module("brokerd.joblib")
    return joblib.parallel_config("brokerd" if is_ours else "loky", n_jobs=WORKERS)


def imap(is_ours: bool, count: int) -> None:
    pool, total = open_pool(is_ours), sum(range(count))
    timing.rate(lambda _: check(sum(pool.imap_unordered(echo, range(count))), total), each=count)


def apply(is_ours: bool, _count: int) -> None:
    pool = open_pool(is_ours)
    timing.latency(lambda sequence: check(pool.apply(echo, (sequence,)), sequence))


def arrays(is_ours: bool, count: int) -> None:
    pool, sent = open_pool(is_ours), [make_array(it) for it in range(count)]
    wanted = list(range(count))
    timing.rate(lambda _: check([it[-1] for it in pool.map(echo, sent)], wanted), each=count)


def executor(is_ours: bool, count: int) -> None:
    submit, wanted = open_executor(is_ours).submit, list(range(count))

    def step(_: int) -> None:
        futures = [submit(echo, it) for it in wanted]
        check([it.result() for it in futures], wanted)

    timing.rate(step, each=count)


def joblib_arrays(is_ours: bool, count: int) -> None:
    from joblib import Parallel, delayed

    def step(_: int) -> None:
        results = Parallel()(delayed(make_array)(it) for it in range(count))
        check([it[-1] for it in results], list(range(count)))

    with choose_backend(is_ours):
        timing.rate(step, warm_up=3, each=count)


def scikit_learn(is_ours: bool, count: int) -> None:
    from sklearn.datasets import make_classification
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_score

    data = make_classification(20_000, 100, random_state=0)
    wanted = list(cross_val_score(LogisticRegression(), *data, cv=count))

    def step(_: int) -> None:
        check(list(cross_val_score(LogisticRegression(), *data, cv=count, n_jobs=WORKERS)), wanted)

    with choose_backend(is_ours):
        timing.latency(step, warm_up=4)


def dask(is_ours: bool, count: int) -> None:
    import dask.array

    numbers = dask.array.random.default_rng(0).random((512 * count,) * 2, chunks=512)
    graph = ((numbers + numbers.T) - numbers.mean(axis=0)).std(axis=1)
    wanted, pool = graph.compute(scheduler="synchronous"), open_executor(is_ours)
    timing.latency(lambda _: check(np.array_equal(graph.compute(scheduler=pool), wanted), True))


def main() -> None:
    job = timing.job()
    patterns = [imap, apply, arrays, executor, joblib_arrays, scikit_learn, dask]
    {it.__name__: it for it in patterns}[job.pattern](job.is_ours, job.count)


if __name__ == "__main__":
    main()
