"""The executor: CPython's own tests of its process pool, and what those leave out."""

import gc
import os
import queue
import signal
import time
import weakref
from concurrent import futures

import brokerd
import numpy as np
import pytest
from support import DEADLINE, MIB, assert_drains, in_arena, wait_until

pytestmark = pytest.mark.usefixtures("daemon")

SUITE = """
    import concurrent.futures, os, sys, types, cpython_runner
    from concurrent.futures import BrokenExecutor
    from test import support
    from test.support import script_helper
    import brokerd

    class Executor(brokerd.Executor):
        # Some tests look at the standard pool's private parts.
        _broken = property(lambda self: isinstance(self._pool.failure, BrokenExecutor))
        _executor_manager_thread = property(lambda self: self._pool.collector)
        _call_queue = types.SimpleNamespace(join_thread=lambda: None)

    def run_on_ours(flag, source, run=script_helper.assert_python_ok):
        source = source.replace("concurrent.futures import Executor", "brokerd import Executor")
        return run(flag, source, PYTHONPATH=os.path.dirname(__file__))

    concurrent.futures.ProcessPoolExecutor, script_helper.assert_python_ok = Executor, run_on_ours

    # These replace the standard pool's private parts.
    NOT_OURS = ["gh105829", "python_finalization_error"]

    if __name__ == "__main__":
        support.use_resources = []
        from test import test_concurrent_futures as cpython
        tests = cpython_runner.load(cpython)
        tests = [it for it in tests if getattr(it, "ctx", None) == sys.argv[1]]
        tests = [it for it in tests if not any(name in it.id() for name in NOT_OURS)]
        cpython_runner.run(tests, may_skip=True)
"""


@pytest.mark.timeout(300)
def test_cpythons_executor_tests_pass(python_with_tests, programs):
    # They mostly sleep, so they run side by side.
    methods = ["fork", "spawn", "forkserver"]
    for suite in [programs.start(SUITE, method, python=python_with_tests) for method in methods]:
        output, report = suite.communicate()
        passed, count = output.split()[-2:] or (None, 0)
        assert passed == "True" and int(count) >= 50, report


def double(array: str) -> str:
    was_in_place = in_arena(array)
    array *= 2
    return array, was_in_place


def test_arguments_and_results_are_writable_and_annotations_unchecked():
    with brokerd.Executor(2) as executor:
        original = np.ones(MIB)
        doubled, was_in_place = executor.submit(double, original).result()
        doubled += 1
        assert (original[0], doubled[0]) == (1, 3) and was_in_place and in_arena(doubled)
        assert executor.submit(lambda: "lambdas too").result() == "lambdas too"
    del doubled
    assert_drains()


@pytest.mark.arena("16MiB")
def test_a_map_over_more_than_the_arena_holds():
    with brokerd.Executor(2) as executor:
        results = executor.map(np.negative, (np.full(MIB // 8, it) for it in range(50)))
        assert [result[0] for result in results] == list(range(0, -50, -1))


@pytest.mark.arena("16MiB")
def test_a_callback_can_submit_while_the_arena_is_full():
    count, followers = 60, queue.SimpleQueue()
    with brokerd.Executor(2) as executor:
        for _ in range(count):
            future = executor.submit(np.negative, np.ones(MIB, np.int8))
            future.add_done_callback(lambda _: followers.put(executor.submit(abs, -1)))
        assert sum(followers.get(timeout=DEADLINE).result(DEADLINE) for _ in range(count)) == count


def test_a_future_can_be_cancelled_until_it_has_begun():
    gate, ran = brokerd.Queue(), brokerd.Queue()
    with brokerd.Executor(1) as executor:
        list(executor.map(abs, range(200)))
        first, second = executor.submit(gate.get), executor.submit(ran.put, b"")
        wait_until(first.running)
        assert not first.cancel() and not second.running() and second.cancel()
        gate.put("open")
        assert futures.wait([first, second]).done == {first, second}
    assert ran.empty() and isinstance(first, futures.Future)


def test_a_map_times_out_while_the_daemon_is_stopped_and_is_cancelled_afterwards(daemon):
    gate = brokerd.Queue()
    with brokerd.Executor(1) as executor:
        wait_until(executor.submit(gate.get).running)
        results = executor.map(time.sleep, [3600] * 200, timeout=0.1)
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(TimeoutError):
                next(results)
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        wait_until(lambda: len(executor._pool.pending) == 1)
        gate.put("open")


def test_several_threads_can_wait_for_one_future():
    gate = brokerd.Queue()
    with brokerd.Executor(1) as executor, futures.ThreadPoolExecutor(4) as threads:
        future = executor.submit(gate.get)
        waits = [threads.submit(future.result, timeout) for timeout in [None, DEADLINE] * 2]
        for timeout in [-1, 0, 0.05]:
            with pytest.raises(TimeoutError):
                future.result(timeout)
        gate.put("open")
        assert [wait.result(DEADLINE) for wait in waits] == ["open"] * 4


@pytest.mark.parametrize(
    ("how", "number"), [("terminate", signal.SIGTERM), ("kill", signal.SIGKILL)]
)
def test_ending_the_workers_breaks_running_calls_and_cancels_the_others(how, number):
    executor = brokerd.Executor(2)
    calls = [executor.submit(time.sleep, 3600) for _ in range(5)]
    wait_until(lambda: calls[0].running() and calls[1].running())
    processes = executor._processes.values()
    # Or the pool, which the first death breaks, could end the second worker in its own way.
    with executor._pool._lock:
        getattr(executor, f"{how}_workers")()
    for call in calls[:2]:
        assert isinstance(call.exception(DEADLINE), futures.BrokenExecutor)
    assert all(call.cancelled() for call in calls[2:])
    executor.shutdown()
    assert [process.exitcode for process in processes] == [-number] * 2
    with pytest.raises(RuntimeError):
        executor.submit(abs, 1)
    getattr(executor, f"{how}_workers")()


def test_a_broken_executor_is_freed():
    def break_one():
        with brokerd.Executor(1) as executor, pytest.raises(futures.BrokenExecutor):
            executor.submit(os._exit, 1).result(DEADLINE)
        return weakref.ref(executor)

    executor = break_one()
    wait_until(lambda: gc.collect() >= 0 and executor() is None)


def test_the_daemon_s_death_breaks_the_pool(daemon):
    with brokerd.Executor(1) as executor:
        future = executor.submit(time.sleep, 3600)
        daemon.kill()
        with pytest.raises(futures.BrokenExecutor):
            future.result()


def test_the_interpreter_finishes_the_work_and_then_takes_no_more(programs):
    source = """
        import atexit, brokerd, time
        if __name__ == "__main__":
            executor = brokerd.Executor(1)
            executor.submit(time.sleep, 0.1)
            executor.submit(print, "done", flush=True)

            @atexit.register
            def late():
                try:
                    executor.submit(print)
                except RuntimeError as error:
                    print(error)
    """
    assert programs.run(source) == "done\ncannot schedule new futures after interpreter shutdown"
