"""The joblib backend."""

import functools
import multiprocessing
import os
import signal
import time
from multiprocessing import resource_sharer

import brokerd
import brokerd.multiprocessing
import numpy as np
import pytest
from support import DEADLINE, MIB, in_arena, is_running, place_in_arena, wait_until

joblib = pytest.importorskip("joblib")

import brokerd.joblib  # noqa: E402
from joblib import Parallel, delayed  # noqa: E402


@pytest.fixture(autouse=True)
def backend(daemon):
    with joblib.parallel_config("brokerd", n_jobs=2):
        yield
    brokerd.joblib._end_idle_pool()


def workers():
    return {worker["pid"] for worker in brokerd.scheduler_info()["workers"] if worker["slots"]}


def test_tasks_are_batched_and_workers_reused():
    parallel = Parallel()
    assert parallel(delayed(lambda it: it * it)(n) for n in range(5000)) == [
        n * n for n in range(5000)
    ]
    assert parallel.n_dispatched_batches < 2500
    wait_until(lambda: len(workers()) == 2)
    pids = workers()
    assert set(Parallel(batch_size=7)(delayed(os.getpid)() for _ in range(50))) <= pids
    assert Parallel(1)([delayed(os.getpid)()]) == [os.getpid()]
    assert Parallel()([delayed(lambda: lambda: 3)()])[0]() == 3


def test_results_can_be_generators_side_by_side():
    gate = brokerd.Queue()
    calls = [delayed(gate.get)(), delayed(str)("second")]
    unordered = Parallel(return_as="generator_unordered")(calls)
    ordered = Parallel(return_as="generator")(delayed(abs)(-n) for n in range(50))
    assert next(unordered) == "second" and list(ordered) == list(range(50))
    gate.put("first")
    assert list(unordered) == ["first"]


def test_a_failure_a_timeout_or_a_dropped_generator_aborts_the_running_tasks():
    begun = brokerd.Queue()

    def stay():
        begun.put(os.getpid())
        time.sleep(3600)

    def fail():
        raise KeyError(begun.get())

    with Parallel() as parallel:
        with pytest.raises(KeyError) as caught:
            parallel([delayed(stay)(), delayed(fail)()])
        assert "in fail" in str(caught.value.__cause__) and not is_running(caught.value.args[0])
        with pytest.raises(KeyError):
            parallel(delayed(stay)() if n < 2 else fail() for n in range(3))
        assert parallel([delayed(abs)(-1)]) == [1]
    begun.purge()
    results = Parallel(return_as="generator")([delayed(stay)()])
    pid = begun.get(timeout=DEADLINE)
    with pytest.warns(UserWarning, match="cancelled"):
        results.close()
    assert not is_running(pid)
    with pytest.raises(multiprocessing.TimeoutError):
        Parallel(timeout=0.05)([delayed(time.sleep)(3600)])


def test_an_initializer_sets_the_workers_up():
    for value in "ab":
        with joblib.parallel_config(
            "brokerd", initializer=lambda it: os.environ.update(X=it), initargs=[value]
        ):
            assert Parallel(2)([delayed(os.getenv)("X")]) == [value]


def test_an_initializer_and_its_arguments_may_be_closures():
    setup = functools.partial(lambda make: os.environ.update(X=make()))
    with joblib.parallel_config("brokerd", initializer=setup, initargs=[lambda: "made"]):
        assert Parallel(2, timeout=DEADLINE)([delayed(os.getenv)("X")]) == ["made"]


def test_tasks_take_a_manager_s_proxies_and_a_pipe_s_ends():
    with multiprocessing.Manager() as manager:
        seen = manager.list()
        Parallel(timeout=DEADLINE)(delayed(seen.append)(n) for n in range(3))
        assert sorted(seen) == [0, 1, 2]
    reader, writer = brokerd.multiprocessing.Pipe(False)
    Parallel(timeout=DEADLINE)([delayed(writer.send)("word")])
    assert reader.poll(DEADLINE) and reader.recv() == "word"
    resource_sharer.stop(DEADLINE)


def test_workers_use_the_daemon_that_the_program_has_connected_to(daemon, monkeypatch):
    monkeypatch.delenv("BROKERD_SOCKET")
    [status] = Parallel(timeout=DEADLINE)([delayed(brokerd.status)()])
    assert status["pid"] == daemon.process.pid


def test_shared_memory_outlives_a_worker_that_has_opened_it(programs):
    output = programs.run("""
        from multiprocessing.shared_memory import SharedMemory
        import brokerd.joblib
        from joblib import Parallel, delayed

        def mark(memory):
            memory.buf[0] += 1

        memory = SharedMemory(create=True, size=1)
        # Another number of jobs needs other workers.
        for jobs in [2, 3]:
            Parallel(jobs, "brokerd")([delayed(mark)(memory)])
        print(memory.buf[0])
        memory.unlink()
    """)
    assert output == "2"


def test_idle_workers_end():
    [pid] = Parallel(idle_worker_timeout=0.01)([delayed(os.getpid)()])
    wait_until(lambda: not is_running(pid))


def test_a_killed_worker_s_batch_is_retried():
    deaths = brokerd.Queue()
    deaths.put(None)

    def risky(number):
        if number == 5 and not deaths.empty():
            deaths.get()
            os.kill(os.getpid(), signal.SIGKILL)
        return number

    assert Parallel(batch_size=4)(delayed(risky)(n) for n in range(20)) == list(range(20))
    assert deaths.empty()


def test_nested_calls_use_threads_unless_they_ask_for_processes():
    def inner(**options):
        return os.getpid(), Parallel(2, **options)(delayed(os.getpid)() for _ in range(2))

    (outer, threads), (parent, processes) = Parallel()(
        [delayed(inner)(), delayed(inner)(backend="brokerd")]
    )
    assert threads == [outer] * 2 and not {parent, os.getpid()} & set(processes)


def test_inner_threads_are_limited(monkeypatch):
    def limits():
        import numpy  # noqa: F401
        import threadpoolctl

        found = {library["num_threads"] for library in threadpoolctl.threadpool_info()}
        return os.environ["OMP_NUM_THREADS"], found

    for name in brokerd.joblib.Backend.MAX_NUM_THREADS_VARS:
        monkeypatch.delenv(name, raising=False)
    share = max(1, joblib.cpu_count() // 2)
    assert Parallel()([delayed(limits)()]) == [(str(share), {share})]
    with joblib.parallel_config("brokerd", inner_max_num_threads=share + 1):
        assert Parallel(2)([delayed(os.getenv)("OMP_NUM_THREADS")]) == [str(share + 1)]


def test_arrays_are_shared_mapped_or_read_in_place(tmp_path):
    def look(box, out, number):
        out[number] = box["table"][0]
        return place_in_arena(box["table"]), np.ones(MIB, np.uint8)

    table, out = np.ones(MIB), np.memmap(tmp_path / "out", np.float64, "w+", shape=8)
    with Parallel(batch_size=1) as parallel:
        for value in [1, 2]:
            table[0] = value
            results = parallel(delayed(look)({"table": table}, out, n) for n in range(8))
            assert out.tolist() == [value] * 8
            # The first task has a copy of its own.
            assert len({place for place, _ in results[1:]} - {None}) == 1
            assert all(in_arena(array) and array.flags.writeable for _, array in results)


def test_a_call_sees_changes_to_an_array_that_an_unfinished_one_shares():
    table = np.zeros(MIB)
    earlier = Parallel(return_as="generator", batch_size=1)([delayed(np.max)(table)] * 3)
    table[0] = 1
    assert Parallel(timeout=DEADLINE)([delayed(np.max)(table)]) == [1]
    assert list(earlier) == [0] * 3


@pytest.mark.arena("16MiB")
def test_a_batch_may_exceed_the_arena():
    def last(array):
        array += 1
        return int(array[-1])

    arrays = (np.full(2 * MIB, n, np.uint8) for n in range(40))
    parallel = Parallel(batch_size=10, pre_dispatch="all", timeout=DEADLINE)
    assert parallel(map(delayed(last), arrays)) == list(range(1, 41))
    arrays = (np.ones(size, np.uint8) for size in [1, 32 * MIB] * 2)
    assert parallel(map(delayed(last), arrays)) == [2] * 4


@pytest.mark.arena("16MiB", "--spill-size", "0")
def test_an_argument_that_can_neither_fit_nor_spill_is_an_error():
    with pytest.raises(brokerd.TooLarge):
        Parallel(batch_size=10)(delayed(len)(bytes(size)) for size in [1, 32 * MIB] * 2)


def test_ctrl_c_while_a_batch_is_pickled_does_not_hold_up_the_next_call(programs):
    output = programs.run("""
        import signal
        import brokerd.joblib
        from joblib import Parallel, delayed

        class Slow:
            def __reduce__(self):
                signal.raise_signal(signal.SIGINT)

        try:
            Parallel(2, "brokerd")([delayed(id)(Slow())])
        except KeyboardInterrupt:
            print(Parallel(2, "brokerd")([delayed(abs)(-1)]))
    """)
    assert output == "[1]"


def test_scikit_learn_s_cross_validation_gives_the_same_scores():
    pytest.importorskip("sklearn")
    from sklearn.datasets import make_classification
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import cross_validate

    data = make_classification(1500, 100, random_state=0)
    forest = RandomForestClassifier(4, max_depth=4, random_state=0, n_jobs=2)
    ours = cross_validate(forest, *data, cv=4, n_jobs=2, return_estimator=True)
    assert workers()
    with joblib.parallel_config("sequential"):
        expected = cross_validate(forest, *data, cv=4, return_estimator=True)
    assert np.array_equal(ours["test_score"], expected["test_score"])
    for got, wanted in zip(ours["estimator"], expected["estimator"], strict=True):
        assert np.array_equal(got.feature_importances_, wanted.feature_importances_)
