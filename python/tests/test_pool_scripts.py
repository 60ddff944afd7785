"""`Pool` and `Executor` in notebooks, daemonic processes and Dask, and with awkward exceptions."""

import subprocess
import sys
import textwrap

import brokerd
import numpy as np
import pytest
from brokerd.multiprocessing.pool import Pool
from support import DEADLINE, finish

pytestmark = pytest.mark.usefixtures("daemon")

# It has no file for a spawned worker to import, and no guard.
NOTEBOOK = """
    import dataclasses, functools, multiprocessing, sys, threading, brokerd
    from brokerd.multiprocessing.pool import Pool

    context, folder = multiprocessing.get_context(sys.argv[1]), sys.argv[2]
    model = None
    def load(name):
        global model
        model = name
    def helper(): return "old"
    def first(): return helper(), model
    @dataclasses.dataclass
    class Point:
        x: int
        def size(self): return self.x

    pool = Pool(1, load, ["m"], context=context)
    executor = brokerd.Executor(1, context, load, ["m"])
    def run(function, *args):
        results = [pool.apply(function, args), executor.submit(function, *args).result()]
        results += pool.starmap(function, [args])
        assert results[0] == results[1] == results[2], results
        return results[0]

    assert run(first) == ("old", "m") and run(Point.size, Point(2)) == 2
    assert run(lambda: (first(), model)) == (("old", "m"), "m")

    RATE = 3
    def second(): return RATE, model
    assert run(second) == (3, "m")
    RATE = 4
    assert run(second) == (4, "m")

    def helper(): return "new"
    assert run(first) == run(functools.partial(first)) == ("new", "m")
    def first(): return "edited"
    assert run(first) == "edited"

    @dataclasses.dataclass
    class Point:
        x: int
        def size(self): return -self.x
    import operator
    assert run(operator.methodcaller("size"), Point(2)) == -2 and run(Point, 5) == Point(5)

    class Late(Exception): pass
    def fail(): raise Late
    assert type(executor.submit(fail).exception()) is Late

    open(folder + "/late_module.py", "w").write("def seven(): return 7")
    sys.path.append(folder)
    import late_module
    assert run(late_module.seven) == 7

    lock = threading.Lock()
    def locked(): return lock.locked()
    assert "lock" in str(executor.submit(locked).exception()) and run(abs, -1) == 1
    pool.terminate(), executor.shutdown()
"""


def test_calls_run_the_notebook_s_present_code(context, tmp_path):
    command = [sys.executable, "-c", textwrap.dedent(NOTEBOOK), context.get_start_method()]
    done = subprocess.run([*command, tmp_path], capture_output=True, text=True, timeout=DEADLINE)
    assert (done.returncode, done.stderr) == (0, "")


INITIALIZER = """
    import dataclasses, functools, multiprocessing, sys, brokerd
    from brokerd.multiprocessing.pool import Pool

    @dataclasses.dataclass
    class Settings:
        rate: int

    model = None
    def load(settings, scale, starts):
        global model
        model = settings, scale(settings.rate)
        with starts.get_lock():
            starts.value += 1
    def look(): return model

    context = multiprocessing.get_context(sys.argv[1])
    starts = context.Value("i")
    setup = functools.partial(load, Settings(2)), (lambda it: it * 10, starts)
    with Pool(1, *setup, context=context) as pool, brokerd.Executor(1, context, *setup) as executor:
        assert pool.apply(look) == executor.submit(look).result() == (Settings(2), 20)
    assert starts.value == 2
"""


def test_an_initializer_s_parts_and_arguments_may_be_the_notebook_s_own(context):
    command = [sys.executable, "-c", textwrap.dedent(INITIALIZER), context.get_start_method()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    assert (done.returncode, done.stderr) == (0, "")


SCRIPT = """
    import multiprocessing, sys, threading
    from brokerd.multiprocessing.pool import Pool

    lock, calls, model = threading.Lock(), [], None
    def load():
        global model
        model = "loaded"
    def count(_):
        with lock:
            calls.append(None)
        return len(calls)

    if __name__ == "__main__":
        step = 10
        def guarded(number): return number * step, count(None), model
        with Pool(1, load, context=multiprocessing.get_context(sys.argv[1])) as pool:
            print(pool.map(count, "ab"), pool.apply(lambda: count(None)), pool.map(guarded, [2]))
"""


def test_a_script_s_functions_keep_the_worker_s_globals(context, programs):
    assert programs.run(SCRIPT, context.get_start_method()) == "[1, 2] 3 [(20, 4, 'loaded')]"


class Rejected(Exception):
    def __init__(self, row, why):
        super().__init__(f"row {row}: {why}")
        self.row, self.source = row, (it for it in why)


def check(row):
    if row == 1:
        raise Rejected(row, "no price")
    return row


class TwoPart(Exception):
    def __init__(self, first, second):
        super().__init__(first + second)


def test_an_exception_that_does_not_unpickle_fails_only_its_own_call():
    with Pool(1) as pool, brokerd.Executor(1) as executor:
        for run in [
            lambda function, *args: pool.apply(function, args),
            lambda function, *args: executor.submit(function, *args).result(DEADLINE),
        ]:
            with pytest.raises(Rejected, match="row 1: no price") as caught:
                run(check, 1)
            assert caught.value.row == 1 and "in check" in str(caught.value.__cause__)
            # As a result or an argument it is an object like any other.
            for call in [(TwoPart, "a", "b"), (str, TwoPart("a", "b"))]:
                with pytest.raises(TypeError, match="second"):
                    run(*call)
            assert run(check, 3) == 3


def test_both_work_from_a_daemonic_process(start):
    def use_both():
        with Pool(1) as pool, brokerd.Executor(1) as executor:
            assert pool.apply(abs, [-1]) == executor.submit(abs, -1).result() == 1

    finish(start(use_both))
    with Pool(1) as outer:
        outer.apply(use_both)


def test_both_work_under_gevent(programs):
    pytest.importorskip("gevent")
    source = """
        from gevent import monkey; monkey.patch_all()
        import brokerd
        from brokerd.multiprocessing.pool import Pool
        if __name__ == "__main__":
            with Pool(2) as pool:
                print(pool.apply(abs, [-1]), pool.map(abs, [-2]), *pool.imap(abs, [-3]))
            with brokerd.Executor(2) as executor:
                print(executor.submit(abs, -4).result())
    """
    assert programs.run(source) == "1 [2] 3\n4"


def test_dask_computes_the_same_on_an_executor():
    array = pytest.importorskip("dask.array")
    numbers = array.from_array(np.random.default_rng(0).random((600, 600)), chunks=200)
    graph = (numbers * numbers.T - numbers.mean(axis=0)).map_blocks(lambda it: it * 2).sum(axis=1)
    expected = graph.compute(scheduler="synchronous")
    with brokerd.Executor(2) as executor:
        assert np.array_equal(graph.compute(scheduler=executor), expected)
        assert np.array_equal(graph.compute(scheduler="processes", pool=executor), expected)
