"""`Pool`: CPython's own tests of it, and what those leave out."""

import contextlib
import functools
import gc
import itertools
import multiprocessing.pool
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import brokerd
import numpy as np
import pytest
from brokerd.multiprocessing import pool as module
from brokerd.multiprocessing.pool import Pool
from support import DEADLINE, MIB, assert_drains, die, in_arena, is_running, wait_until

pytestmark = pytest.mark.usefixtures("daemon")

SUITE = """
    import multiprocessing, os, sys, unittest, cpython_runner
    from test import _test_multiprocessing as cpython
    from test.support import script_helper
    from brokerd.multiprocessing import pool

    class Pool(pool.Pool):
        # One test calls this private method, to start at once the workers that are missing.
        def _repopulate_pool(self):
            pass

    def run_on_ours(flag, source, run=script_helper.assert_python_ok):
        source = source.replace("multiprocessing import", "brokerd.multiprocessing.pool import")
        return run(flag, source, PYTHONPATH=os.path.dirname(__file__))

    multiprocessing.Pool, script_helper.assert_python_ok = Pool, run_on_ours

    class Ours(cpython.ProcessesMixin):
        Pool = Pool

    class Calls(cpython._TestPool, Ours, unittest.TestCase): pass
    class Errors(cpython._TestPoolWorkerErrors, Ours, unittest.TestCase): pass
    class Lifetimes(cpython._TestPoolWorkerLifetime, Ours, unittest.TestCase): pass

    class Initializers(cpython.TestInitializers):
        test_manager_initializer = None

    if __name__ == "__main__":
        multiprocessing.set_start_method(sys.argv.pop(), force=True)
        cpython_runner.run(cpython_runner.load(sys.modules[__name__]))
"""


@pytest.mark.timeout(300)
def test_cpythons_pool_tests_pass(python_with_tests, programs):
    # They mostly sleep, so they run side by side.
    methods = ["fork", "spawn", "forkserver"]
    for suite in [programs.start(SUITE, method, python=python_with_tests) for method in methods]:
        output, report = suite.communicate()
        passed, count = output.split()[-2:] or (None, 0)
        assert passed == "True" and int(count) >= 30, report


@pytest.fixture
def pool():
    with Pool(2) as pool:
        yield pool


def test_it_has_the_standard_module_s_names_and_types(pool):
    assert set(multiprocessing.pool.__all__) <= set(module.__all__)
    assert isinstance(pool, multiprocessing.pool.Pool)
    assert isinstance(pool.apply_async(abs, [1]), module.AsyncResult)
    assert isinstance(pool.map_async(abs, [1]), module.MapResult)
    assert isinstance(pool.imap_unordered(abs, [1]), module.IMapUnorderedIterator)
    worker = pool.apply(lambda: multiprocessing.current_process().name)
    assert worker.startswith("ForkPoolWorker-") and repr(pool).endswith("state=RUN pool_size=2>")


def double(array):
    was_in_place = in_arena(array)
    array *= 2
    return array, was_in_place


def test_arrays_are_read_in_place_and_writable_both_ways():
    original = np.ones(MIB)
    with Pool(2) as pool:
        results = [pool.apply(double, [original]), *pool.imap(double, [original])]
        results += pool.map(double, [original.copy() for _ in range(4)], 2)
        results.append(pool.apply_async(lambda it: double(it), [original]).get(DEADLINE))
    for doubled, was_in_place in results:
        doubled += 1
        assert (original[0], doubled[-1]) == (1, 3) and was_in_place and in_arena(doubled)
    del results, doubled
    assert_drains()


@pytest.mark.arena("16MiB")
def test_chunks_of_arguments_and_results_may_exceed_the_arena(pool):
    sizes = [1] + [MIB] * 40
    arrays = pool.map(lambda size: np.full(size, 7, np.uint8), sizes, len(sizes))
    assert pool.map(np.sum, arrays, len(sizes)) == [7 * size for size in sizes]
    assert pool.apply(np.ones, [4 * MIB]).sum() == 4 * MIB


@pytest.mark.arena("16MiB", "--spill-size", "0")
def test_a_result_that_can_neither_fit_nor_spill_is_an_error(pool):
    with pytest.raises(brokerd.TooLarge):
        pool.apply(np.ones, [4 * MIB])


@pytest.mark.arena("16MiB", "--spill-size", "0")
def test_a_worker_can_join_while_the_program_waits_for_memory():
    def start_late():
        wait_until(lambda: brokerd.status()["arena"]["waiting"] > 0)

    def submit_all(submit):
        return [submit(np.ones(2 * MIB, np.uint8)) for _ in range(12)]

    with ThreadPoolExecutor(1) as threads, Pool(1, start_late) as pool:
        results = threads.submit(submit_all, lambda it: pool.apply_async(len, [it]))
        assert [it.get(DEADLINE) for it in results.result(DEADLINE)] == [2 * MIB] * 12


def test_imap_reads_only_so_far_ahead():
    numbers, gate = itertools.count(), brokerd.Queue()
    with Pool(1, gate.get) as pool:
        results = pool.imap(abs, numbers)
        wait_until(lambda: len(pool._dispatcher.pending) > 2048)
        assert repr(numbers) == "count(2048)"
        gate.put("open")
        assert list(itertools.islice(results, 5000)) == list(range(5000))


def test_one_imap_can_feed_another_and_close_lets_both_finish(pool):
    results = pool.imap(str, pool.imap(functools.partial(pow, exp=2), range(3000)))
    pool.close()
    pool.join()
    assert list(results) == [str(it**2) for it in range(3000)]


def test_imap_gives_a_partial_its_item_in_the_right_place(pool):
    cases = {functools.partial(str.format, "{}{}", "a"): "ab"}
    if hasattr(functools, "Placeholder"):
        cases[functools.partial(str.format, "{}{}", functools.Placeholder, "a")] = "ba"
    assert {it: pool.imap(it, "b").next(DEADLINE) for it in cases} == cases


def spoil_and_die(attempts, array, deaths):
    array += 1
    attempts.put(os.getpid())
    if attempts.qsize() <= deaths:
        die()
    return array[0]


def test_a_killed_worker_s_task_is_retried_with_its_arguments_unspoilt(context):
    attempts = brokerd.Queue()
    with Pool(1, context=context) as pool:
        assert pool.apply(spoil_and_die, [attempts, np.zeros(MIB), 2]) == 1
    assert len(set(attempts.get_many(9))) == 3


def fatal_for_7(number):
    return die() if number == 7 else number


def test_a_task_that_kills_three_workers_fails_alone(pool):
    attempts = brokerd.Queue()
    with pytest.raises(brokerd.WorkerLost, match="attempt 3 of 3"):
        pool.apply(spoil_and_die, [attempts, np.zeros(1), 9])
    assert attempts.qsize() == 3
    results = pool.imap(fatal_for_7, range(300))
    assert list(itertools.islice(results, 7)) == list(range(7))
    with pytest.raises(brokerd.WorkerLost):
        next(results)
    assert list(results) == list(range(8, 300))
    with pytest.raises(brokerd.WorkerLost):
        pool.map(fatal_for_7, range(20))
    last = pool.apply_async(os._exit, [0])
    pool.close()
    pool.join()
    assert not last.successful()


def test_a_map_is_right_while_workers_are_killed():
    deaths = brokerd.Queue()
    deaths.put_many(range(2))

    def square(number):
        # In the middle of a chunk, when some of its results have been sent.
        if number in (30, 170) and not deaths.empty():
            deaths.get()
            die()
        return np.full(MIB // 16, number**2)

    with Pool(1) as pool:
        assert [it[-1] for it in pool.map(square, range(200))] == [it**2 for it in range(200)]
    assert deaths.empty()


def test_a_death_is_seen_although_the_worker_s_child_lives(pool):
    gate = brokerd.Queue()

    def leave_a_child():
        if os.fork() == 0:
            gate.get()
            os._exit(0)
        die()

    with pytest.raises(brokerd.WorkerLost):
        pool.apply(leave_a_child)
    gate.put_many(range(3))


def test_an_initializer_that_always_fails_fails_the_tasks(capfd):
    with Pool(2, lambda: 1 / 0) as pool, pytest.raises(brokerd.WorkerLost, match="as they start"):
        pool.map(abs, range(9))
    assert "ZeroDivisionError" in capfd.readouterr().err


def test_a_failed_start_leaves_no_worker():
    class Context(type(multiprocessing.get_context("fork"))):
        def Process(self, **options):
            if len(multiprocessing.active_children()) == 2:
                raise OSError("no more")
            return super().Process(**options)

    with pytest.raises(OSError, match="no more"):
        Pool(3, context=Context())
    assert multiprocessing.active_children() == []


def test_each_worker_runs_the_initializer_and_at_most_so_many_tasks():
    started = brokerd.Queue()
    with Pool(2, lambda: started.put(os.getpid()), maxtasksperchild=2) as pool:
        pids = pool.map(lambda _: os.getpid(), range(12), 1)
    assert max(map(pids.count, pids)) == 2 and set(pids) <= set(started.get_many(99))


def answer_on_a_new_queue(questions):
    answers = brokerd.Queue()
    answers.put(questions.get() + 1)
    return answers


def test_a_task_takes_and_returns_a_queue():
    with Pool(1, maxtasksperchild=1) as pool:
        questions = brokerd.Queue()
        questions.put_many([1, 2])
        first = pool.apply(answer_on_a_new_queue, [questions])
        [second] = pool.map(lambda _: answer_on_a_new_queue(questions), [None])
    assert (first.get(timeout=DEADLINE), second.get(timeout=DEADLINE)) == (2, 3)


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


def test_what_does_not_unpickle_fails_its_own_task(pool):
    pids = [process.pid for process in pool._pool]
    for function, args in [(id, [Unreadable()]), (Unreadable, [])]:
        with pytest.raises(ValueError, match="no number"):
            pool.apply(function, args)
        with pytest.raises(ValueError, match="no number"):
            pool.apply_async(function, args).get(DEADLINE)
    with pytest.raises(RuntimeError, match="StopIteration"):
        pool.map(next, [iter(())])
    with pytest.raises(TypeError, match="lock"):
        pool.map(lambda _, lock=threading.Lock(): None, [1])  # noqa: B008
    assert [process.pid for process in pool._pool] == pids and all(map(is_running, pids))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_callback_may_wait_for_the_pool_or_raise(pool):
    seen = []
    pool.apply_async(abs, [1], callback=lambda _: 1 / 0).wait(DEADLINE)
    result = pool.apply_async(abs, [-2], callback=lambda it: seen.extend(pool.map(str, [it])))
    assert result.get(DEADLINE) == 2 and seen == ["2"]


def test_all_callbacks_run_in_one_thread_that_is_not_the_caller_s(pool):
    threads = []

    def note(_):
        threads.append(threading.current_thread())

    pool.apply_async(abs, [1], callback=note)
    # These two fail before any worker has them.
    pool.apply_async(id, [threading.Lock()], error_callback=note)
    pool.map_async(id, [threading.Lock()], error_callback=note)
    pool.close()
    wait_until(lambda: len(threads) == 3)
    assert len(set(threads)) == 1 and threading.current_thread() not in threads


@pytest.mark.parametrize("ender", ["program", "callback", "exception"])
def test_no_callback_runs_once_terminate_has_returned(ender):
    seen, begun, all_due = [], threading.Event(), threading.Event()

    def first(value):
        begun.set()
        all_due.wait(DEADLINE)
        if ender == "callback":
            pool.terminate()
        wait_until(lambda: not is_running(worker))
        seen.append(value)

    with contextlib.suppress(KeyboardInterrupt), Pool(1) as pool:
        pool.apply_async(abs, [0], callback=first)
        later = [pool.apply_async(abs, [it], callback=seen.append) for it in range(1, 9)]
        worker = pool.apply_async(os.getpid).get(DEADLINE)
        assert begun.wait(DEADLINE)
        all_due.set()
        if ender == "callback":
            later[-1].wait(DEADLINE)
        elif ender == "exception":
            raise KeyboardInterrupt
    assert seen == (list(range(9)) if ender == "program" else [0])
    assert {it.successful() for it in later} == {ender == "program"}


def test_threads_share_it(pool):
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda it: pool.apply(abs, [-it]), range(400))) == list(range(400))


def test_terminate_fails_what_is_not_ready_even_if_workers_ignore_it():
    begun, errors = brokerd.Queue(), []

    def stay():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        begun.put(os.getpid())
        time.sleep(3600)

    with ThreadPoolExecutor(1) as threads, Pool(1) as pool:
        waiting = threads.submit(pool.apply, stay)
        pid = begun.get(timeout=DEADLINE)
        queued = pool.map_async(abs, range(9), error_callback=errors.append)
        endless = pool.imap(abs, itertools.count())
    assert not is_running(pid) and errors == []
    for get in [waiting.result, queued.get, endless.next]:
        with pytest.raises(brokerd.WorkerLost, match="terminated"):
            get(DEADLINE)


@pytest.mark.filterwarnings("ignore:unclosed running")
def test_a_pool_lives_while_a_result_needs_it():
    results = Pool(1).imap(abs, [-1, -2])
    gc.collect()
    assert list(results) == [1, 2]
    wait_until(lambda: not multiprocessing.active_children())


def test_the_daemon_s_death_fails_the_tasks(daemon, pool):
    result = pool.apply_async(time.sleep, [3600])
    daemon.kill()
    with pytest.raises(brokerd.Disconnected):
        result.get(DEADLINE)


@pytest.mark.parametrize(
    "use",
    [
        "Pool(1).map(nap, [0])",
        "next(Pool(1).imap(nap, [0]))",
        "brokerd.Executor(1).submit(nap, 0).result(3600)",
    ],
)
def test_a_signal_that_goes_to_another_thread_ends_a_wait(programs, use):
    source = """
        import os, signal, sys, threading, time, brokerd
        from brokerd.multiprocessing import Pool
        def nap(_):
            os.write(1, b"napping\\n")
            time.sleep(3600)
        def take_the_signal():
            os.read(0, 1)
            signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        if __name__ == "__main__":
            signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
            threading.Thread(target=take_the_signal).start()
            exec(sys.argv[1])
    """
    program = programs.start(source, use, PYTHONWARNINGS="ignore")
    assert program.stdout.readline() == "napping\n"
    assert programs.output_of(program) == ""


@pytest.mark.parametrize("use", ["pool.apply(nap, [0])", "with pool: pool.map(nap, range(99))"])
def test_ctrl_c_ends_it_at_once_with_one_traceback(programs, use):
    source = """
        import multiprocessing, os, sys, time
        from brokerd.multiprocessing.pool import Pool
        def nap(_):
            os.write(1, b"%d\\n" % os.getpid())
            time.sleep(3600)
        if __name__ == "__main__":
            pool = Pool(2)
            # A fork server's child cannot be shielded until it has started.
            if multiprocessing.get_start_method() == "forkserver":
                pool._dispatcher.supervisor.started.wait()
            exec(sys.argv[1])
    """
    program = programs.start(source, use)
    worker = int(program.stdout.readline())
    os.killpg(program.pid, signal.SIGINT)
    _, errors = program.communicate(timeout=DEADLINE)
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")
    assert not is_running(worker)
