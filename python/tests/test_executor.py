"""The executor: CPython's own tests of its process pool, and what those leave out."""

import os
import queue
import shutil
import subprocess
import sys
import time
from concurrent import futures
from pathlib import Path

import brokerd
import cloudpickle
import numpy as np
import pytest
from support import DEADLINE, MIB, assert_drains, in_arena, wait_until

pytestmark = pytest.mark.usefixtures("daemon")

SUITE = """
    import concurrent.futures, importlib, sys, types, unittest
    import brokerd

    class Executor(brokerd.Executor):
        # Some tests look at the standard pool's private parts.
        _broken = property(lambda self: self._pool.broken)
        _executor_manager_thread = property(lambda self: self._pool.manager)
        _call_queue = types.SimpleNamespace(join_thread=lambda: None)

    concurrent.futures.ProcessPoolExecutor = Executor

    # These replace the standard pool's private parts, or start a program that uses that pool.
    NOT_OURS = ["gh105829", "python_finalization_error", "interpreter_shutdown", "gh83386"]

    def flatten(suite):
        return [suite] if isinstance(suite, unittest.TestCase) else sum(map(flatten, suite), [])

    if __name__ == "__main__":
        from test import support
        support.use_resources = []
        package = "test.test_concurrent_futures"
        method, *parts = sys.argv[1:]
        modules = [importlib.import_module(f"{package}.test_{part}") for part in parts]
        tests = flatten(map(unittest.defaultTestLoader.loadTestsFromModule, modules))
        tests = [it for it in tests if getattr(it, "ctx", None) == method]
        tests = [it for it in tests if not any(name in it.id() for name in NOT_OURS)]
        result = unittest.TextTestRunner().run(unittest.TestSuite(tests))
        print(result.wasSuccessful(), result.testsRun - len(result.skipped))
"""


@pytest.fixture(scope="module")
def python():
    """An interpreter that has its test suite, which some distributions leave out."""
    probe = "import sys, test.test_concurrent_futures.util; assert sys.version_info >= (3, 11)"
    others = (shutil.which("python3", path=directory) for directory in os.get_exec_path())
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    from_pyenv = sorted(pyenv.glob("versions/3.??.*/bin/python3"))
    for python in filter(None, [sys.executable, *others, *from_pyenv]):
        if subprocess.run([python, "-c", probe], capture_output=True).returncode == 0:
            return python
    pytest.skip("no Python here has CPython's tests")


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("method", "parts", "at_least"),
    [
        ("fork", "process_pool shutdown deadlock init wait as_completed", 40),
        ("spawn", "process_pool init", 15),
    ],
)
def test_cpythons_executor_tests_pass(python, method, parts, at_least, programs, tmp_path):
    for package in [brokerd, cloudpickle]:
        (tmp_path / package.__name__).symlink_to(Path(package.__file__).parent)
    suite = programs.start(SUITE, method, *parts.split(), python=python)
    output, report = suite.communicate()
    passed, count = output.split()[-2:] or (None, 0)
    assert passed == "True" and int(count) >= at_least, report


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


def test_the_daemon_s_death_breaks_the_pool(daemon):
    with brokerd.Executor(1) as executor:
        future = executor.submit(time.sleep, 3600)
        daemon.kill()
        with pytest.raises(futures.BrokenExecutor):
            future.result()


def test_the_interpreter_finishes_the_work_and_then_takes_no_more(programs):
    source = """
        import atexit, brokerd, time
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
