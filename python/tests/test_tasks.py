"""Remote functions, their types and their workers."""

import asyncio
import functools
import os
import signal
import subprocess
import sys
import threading
import time
import traceback

import brokerd
import brokerd.aio
import numpy as np
import pytest
from brokerd import get, remote
from support import DEADLINE, MIB, ROOT, assert_drains, die, in_arena, is_running, wait_until

pytestmark = pytest.mark.usefixtures("daemon")


@pytest.fixture
def pool(daemon):
    with brokerd.Workers(2) as pool:
        yield pool


def identity(value):
    return value


def test_arguments_arrive_as_values_and_results_as_views(pool):
    @remote
    def look(first, nested, *, scale=2, last=None):
        kinds = type(nested[0]).__name__, in_arena(first), first.flags.writeable
        return first * scale + last, kinds

    ones = brokerd.put(np.ones(MIB))
    total, kinds = get(look.remote(ones, [ones], last=remote(identity).remote(5)))
    assert kinds == ("Ref", True, False)
    assert total[0] == 7 and in_arena(total) and not total.flags.writeable
    assert look(np.ones(1), [0], last=1)[0] == [3]
    with pytest.raises(TypeError, match=r"look\(\): missing a required argument: 'nested'"):
        look.remote(1)
    del ones, total
    assert_drains()


def test_several_results_aliases_and_closures(pool):
    offset = 10
    shift = remote(lambda x: x + offset)
    split = remote(num_returns=2)(lambda x: (x, shift.remote(x)))
    assert get(split.remote(1)) == [1, 11]
    triple = remote(num_returns=3)(lambda n: range(n))
    assert get(triple.remote(3)) == [0, 1, 2]
    with pytest.raises(ValueError, match="must return 3 values, but returned 2"):
        get(triple.remote(2))


def test_long_chains_of_tasks_and_of_aliases(pool):
    @remote
    def count_down(n):
        return count_down.remote(n - 1) if n else "zero"

    step, ref = remote(lambda x: x + 1), 0
    for _ in range(1500):
        ref = step.remote(ref)
    assert get([ref, count_down.remote(1500)]) == [1500, "zero"]


@pytest.mark.parametrize("size", [1, 2])
def test_tasks_that_wait_for_tasks_do_not_deadlock(size):
    @remote
    def fib(n):
        if n < 2:
            return n, {os.getpid()}, threading.active_count()
        (a, some, x), (b, others, y) = get([fib.remote(n - 1), fib.remote(n - 2)])
        return a + b, some | others, max(x, y)

    with brokerd.Workers(size) as pool:
        value, pids, threads = get(fib.remote(12), timeout=DEADLINE)
        assert value == 144 and pids <= set(pool.pids) and threads < 100


def test_a_deep_recursion_ends_or_says_that_it_is_too_deep():
    recurse = remote(lambda n: get(recurse.remote(n - 1), None if n % 2 else 3600) + 1 if n else 0)
    with brokerd.Workers(1):
        assert get(recurse.remote(1023), timeout=DEADLINE) == 1023
        with pytest.raises(ValueError, match="limit of 1024 tasks, which all wait"):
            get(recurse.remote(1024), timeout=DEADLINE)
        assert get(recurse.remote(3), timeout=DEADLINE) == 3
        assert_drains()


def test_more_tasks_than_a_worker_has_threads_can_wait_for_something_else():
    unwrap = remote(lambda box: get(box[0]))
    with brokerd.Workers(1):
        promise = brokerd.Promise()
        refs = [unwrap.remote([promise.ref]) for _ in range(1100)]
        wait_until(lambda: brokerd.scheduler_info()["running"] == 1024)
        promise.fulfil(1)
        assert sum(get(refs, timeout=DEADLINE)) == 1100


def test_a_task_with_many_waits_needs_few_threads_and_lends_a_slot_for_each():
    @remote
    async def gather(box):
        waits = [asyncio.create_task(brokerd.aio.get(box[0])) for _ in range(1000)]
        await asyncio.sleep(0)
        return threading.active_count(), sum(await asyncio.gather(*waits))

    meet = remote(lambda queue: queue.get(timeout=DEADLINE))
    with brokerd.Workers(1):
        promise, queue = brokerd.Promise(), brokerd.Queue()
        gathered, others = gather.remote([promise.ref]), [meet.remote(queue) for _ in range(5)]
        wait_until(lambda: brokerd.scheduler_info()["running"] == 6)
        promise.fulfil(1)
        threads, total = get(gathered, timeout=DEADLINE)
        assert threads < 20 and total == 1000
        queue.put_many(range(5))
        assert sorted(get(others, timeout=DEADLINE)) == list(range(5))


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("how", ["get", "wait", "aio"])
def test_running_tasks_that_wait_for_each_other_fail(pool, how, length):
    @remote
    def wait_for(box):
        if how == "aio":
            return asyncio.run(brokerd.aio.get(box[0]))
        if how == "wait":
            brokerd.wait(box * 2)
        return get(box[0])

    promise = brokerd.Promise()
    last = promise.ref
    for _ in range(length):
        last = wait_for.remote([last])
    promise.fulfil(last if length == 1 else remote(identity).remote(last))
    with pytest.raises(ValueError, match="cycle"):
        get(last, timeout=DEADLINE)
    del promise, last
    assert_drains()


def test_a_wait_that_something_else_can_end_is_no_cycle(pool):
    own, other, gate = brokerd.Promise(), brokerd.Promise(), brokerd.Promise()
    either = remote(lambda refs: get(brokerd.wait(refs)[0])).remote([own.ref, other.ref])
    own.fulfil(either)
    wait_until(lambda: sum(it["slots"] for it in brokerd.scheduler_info()["workers"]) == 3)
    # Once this one has failed, the daemon has searched.
    stuck = remote(lambda box: get(box[0])).remote([gate.ref])
    gate.fulfil(stuck)
    assert brokerd.wait([stuck], timeout=DEADLINE)[0]
    other.fulfil("other")
    assert get(either, timeout=DEADLINE) == ["other"]


def test_a_waiting_task_is_not_buried_under_one_that_waits_for_it():
    unwrap = remote(lambda box: get(box[0]))
    with brokerd.Workers(1):
        promise = brokerd.Promise()
        second = unwrap.remote([unwrap.remote([promise.ref])])
        wait_until(lambda: brokerd.scheduler_info()["running"] == 2)
        awaited, info = [promise.ref.handle], brokerd.scheduler_info
        wait_until(lambda: awaited in [task["waits_for"] for task in info()["tasks"]])
        promise.fulfil("free")
        assert get(second, timeout=DEADLINE) == "free"


def test_types_are_checked_at_each_stage(pool):
    @remote
    def join(words: "list[str]", *more: int, times: float = 1) -> str:
        return "".join(words) or 0

    assert get(join.remote(["a", "b"], 1, 2, times=3)) == "ab"
    with pytest.raises(
        TypeError, match=r"join\(\): argument 1 .* list\[str\], not list\[int \| str"
    ):
        join.remote(["a"] * 1000 + [1])
    with pytest.raises(TypeError, match="argument 3 must be int, not str"):
        join.remote([], 1, "2")
    late = join.remote([], times=brokerd.put("often"))
    with pytest.raises(TypeError, match="argument 'times' must be float, not str"):
        get(late)
    with pytest.raises(TypeError, match="return value 1 must be str, not int"):
        get(join.remote([]))


def test_a_returned_reference_is_checked_once_it_resolves(pool):
    @remote
    def unbox(box) -> list[int]:
        return box[0]

    @remote
    def delegate(value) -> brokerd.Ref[int] | None:
        return remote(identity).remote(value)

    @remote(num_returns=2)
    def pair(value) -> tuple[int, str]:
        return 1, brokerd.put(value)

    promise = brokerd.Promise()
    late = unbox.remote([promise.ref])
    assert get(unbox.remote([brokerd.put([1])])) == [1]
    promise.fulfil(["one"])
    with pytest.raises(TypeError, match=r"unbox\(\): return value 1 .*\[int\], not list\[str\]"):
        get(late)
    assert get([delegate.remote(1), delegate.remote(None), *pair.remote("a")]) == [1, None, 1, "a"]
    for wrong in [delegate.remote("1"), pair.remote(2)[1]]:
        with pytest.raises(TypeError, match="return value"):
            get(wrong)
    del promise, late, wrong
    assert_drains()


def test_a_reference_of_the_declared_type_needs_no_further_task(pool):
    @remote
    def count_down(n) -> str:
        return count_down.remote(n - 1) if n else "zero"

    assert get(count_down.remote(0)) == "zero" == get(count_down.remote(9))
    assert brokerd.scheduler_info()["totals"]["submitted"] == 11


def test_explicit_types_may_be_variadic(pool):
    echo = remote(arg_types=[str, int, ...], return_types=[str, int])(lambda *args: args)
    assert get(echo.remote("a", 1)) == ["a", 1]
    with pytest.raises(TypeError, match="argument 4 must be int, not None"):
        echo.remote("a", 1, 2, None)
    spread = remote(return_types=[int, ...], num_returns=3)(identity)
    with pytest.raises(TypeError, match="return value 3 must be int, not str"):
        get(spread.remote([1, 2, "3"]))


def test_an_exception_keeps_its_type_and_traceback_and_passes_on(pool):
    class Odd(Exception):
        def __init__(self, code, lock):
            super().__init__(f"code {code}")
            self.code, self.lock = code, lock

    @remote
    def explode(_):
        raise Odd(7, threading.Lock())

    with pytest.raises(Odd, match="code 7") as caught:
        get(remote(identity).remote(explode.remote(np.ones(MIB))))
    assert caught.value.code == 7
    assert "in explode" in "".join(traceback.format_exception(caught.value))
    with pytest.raises(TypeError, match="pickle"):
        get(remote(lambda: threading.Lock()).remote())
    del caught
    assert_drains()


def test_the_traceback_of_a_function_sent_by_value_shows_its_source(pool):
    with pytest.raises(ZeroDivisionError) as caught:
        get(remote(lambda divisor: 1 / divisor).remote(0))
    assert __file__ in str(caught.value.__cause__) and "1 / divisor" in str(caught.value.__cause__)


def test_a_group_keeps_members_that_pickle_cannot_rebuild(pool):
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(first + second)

    @remote
    def fail():
        raise ExceptionGroup("two", [KeyError("k"), ExceptionGroup("one", [Odd("a", "b")])])

    with pytest.raises(ExceptionGroup, match="two") as caught:
        get(fail.remote())
    first, [second] = caught.value.exceptions[0], caught.value.exceptions[1].exceptions
    assert (type(first), type(second), str(second)) == (KeyError, Odd, "ab")


def test_a_refused_submission_leaves_no_live_bytes(pool):
    @remote
    def count(items: list) -> int:
        return len(items)

    for wrong in ("no list", [threading.Lock()]):
        with pytest.raises(TypeError):
            count.remote(wrong)
        assert_drains()
    assert get(count.remote([1])) == 1


def test_partials_and_methods_are_functions_too(pool):
    class Cell:
        def __init__(self, value: "int") -> None:
            self.value = value

        @remote
        def plus(self, other):
            return self.value + other

    def size(scale, values: "np.ndarray"):
        return scale * values.size

    cell = get(remote(lambda: Cell(1)).remote())
    assert cell.plus(2) == get(Cell.plus.remote(cell, 2)) == 3
    with pytest.raises(TypeError, match="ndarray, not str"):
        remote(functools.partial(size, 2)).remote("text")


def test_a_parameter_that_wants_a_reference_is_told_why_it_has_none(pool):
    with pytest.raises(TypeError, match="arrives as its value"):
        get(remote(lambda ref: ref, arg_types=[brokerd.Ref[int]]).remote(brokerd.put(1)))


@pytest.mark.arena("16MiB")
def test_an_exception_too_large_to_store_spares_its_worker(pool):
    @remote
    def explode():
        raise ValueError(np.zeros(16 * MIB, np.uint8))

    pids = pool.pids
    with pytest.raises(brokerd.TaskError, match="explode raised a ValueError too large to store"):
        get(explode.remote())
    assert pool.pids == pids


def test_an_async_function_is_awaited(pool):
    async def later():
        return 1

    assert get(remote(later).remote()) == 1


def test_a_killed_worker_is_replaced_and_its_task_retried(pool):
    @remote
    def fragile(attempts, survives, _):
        attempts.put(b"")
        if attempts.qsize() < survives:
            os.kill(os.getpid(), signal.SIGKILL)
        return attempts.qsize()

    assert get(fragile.remote(brokerd.Queue(), 2, np.ones(MIB))) == 2
    attempts = brokerd.Queue()
    with pytest.raises(brokerd.WorkerLost, match="fragile"):
        get(fragile.remote(attempts, 99, np.ones(MIB)))
    assert attempts.qsize() == 3
    with pytest.raises(brokerd.WorkerLost, match="attempt 1 of 1"):
        get(remote(die).options(max_attempts=1).remote())
    wait_until(lambda: len(brokerd.scheduler_info()["workers"]) == 2)
    assert_drains()


def test_cancelling_interrupts_a_task_and_fails_its_dependents():
    sleep = remote(lambda _: time.sleep(3600))
    with brokerd.Workers(1) as pool:
        running, queued = sleep.remote(np.ones(MIB)), sleep.remote(np.ones(MIB))
        waiting, pids = sleep.remote(running), pool.pids
        wait_until(lambda: running.info()["state"] == "running")
        info = brokerd.scheduler_info()
        assert (info["waiting"], info["queued"], info["running"]) == (1, 1, 1)
        waits = {task["handle"]: task["waits_for"] for task in info["tasks"]}
        assert waits[waiting.handle] == [running.handle]
        assert brokerd.cancel(queued) and brokerd.cancel(running)
        for ref in [running, queued, waiting]:
            assert ref.info()["state"] == "failed"
            with pytest.raises(brokerd.Cancelled):
                get(ref)
        assert [get(remote(os.getpid).remote(), timeout=DEADLINE)] == pids
        assert_drains()


@pytest.mark.parametrize("busy_with", ["code", "get", "queue", "sleep"])
def test_cancelling_reaches_a_task_in_an_extra_thread(busy_with):
    @remote
    def busy(news, box):
        news.put("begun")
        while busy_with == "code":
            pass
        if busy_with == "queue":
            brokerd.Queue().get()
        get(box[0]) if busy_with == "get" else time.sleep(3600)

    with brokerd.Workers(1) as pool:
        news, never = brokerd.Queue(), brokerd.Promise()
        remote(lambda box: get(box[0])).remote([never.ref])
        task = busy.remote(news, [never.ref])
        assert news.get(timeout=DEADLINE) == "begun" and brokerd.cancel(task)
        assert get(remote(identity).remote("goes on"), timeout=DEADLINE) == "goes on"
        if busy_with != "sleep":
            wait_until(lambda: len(brokerd.scheduler_info()["tasks"]) == 1)
            wait_until(lambda: brokerd.scheduler_info()["workers"][0]["slots"] == 2)
        pool.terminate()


@pytest.mark.parametrize("in_extra_thread", [False, True])
def test_a_cancelled_task_first_finishes_its_import(in_extra_thread, tmp_path, monkeypatch):
    source = """if True:
        import brokerd, time
        brokerd.Queue(name="news").put("importing")
        brokerd.Queue(name="go on").get()
        for _ in range(50):
            time.sleep(0.002)
    """
    (tmp_path / "slow_module.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    @remote
    def begin():
        __import__("slow_module")
        brokerd.Queue().get()

    with brokerd.Workers(1) as pool:
        never = brokerd.Promise()
        others = [remote(lambda box: get(box[0])).remote([never.ref])] if in_extra_thread else []
        task = begin.remote()
        assert brokerd.Queue(name="news").get(timeout=DEADLINE) and brokerd.cancel(task)
        brokerd.Queue(name="go on").put(None)
        wait_until(lambda: len(brokerd.scheduler_info()["tasks"]) == len(others))
        assert get(remote(lambda: "slow_module" in sys.modules).remote(), timeout=DEADLINE)
        pool.terminate()


def test_a_cancellation_whose_signal_is_missed_is_repeated():
    @remote
    def miss_one(news):
        signals = [brokerd._tasks.worker._INTERRUPT]
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        news.put("begun")
        signal.sigwait(signals)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
        time.sleep(3600)

    with brokerd.Workers(1) as pool:
        task = miss_one.remote(news := brokerd.Queue())
        assert news.get(timeout=DEADLINE) and brokerd.cancel(task)
        assert [get(remote(os.getpid).remote(), timeout=DEADLINE)] == pool.pids


def test_terminating_a_pool_ends_its_workers_and_fails_its_tasks():
    with brokerd.Workers(1) as pool:
        refs, pids = [remote(time.sleep).remote(3600) for _ in range(2)], pool.pids
        pool.terminate()
    assert not any(map(is_running, pids))
    for ref in refs:
        with pytest.raises(brokerd.WorkerLost, match="pool"):
            get(ref, timeout=DEADLINE)
    with pytest.raises(ValueError, match="at least 1"):
        brokerd.Workers(0)


def test_a_pool_whose_workers_cannot_start_says_so(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(brokerd.WorkerLost, match="die as they start"):
        brokerd.Workers(1)


def test_a_script_needs_no_daemon_no_pool_and_no_guard(programs, monkeypatch):
    monkeypatch.delenv("BROKERD_SOCKET")
    source = """
        import brokerd, dataclasses
        @dataclasses.dataclass
        class Point:
            x: int
        @brokerd.remote
        def move(point: Point) -> Point:
            return Point(point.x + 1)
        print(brokerd.get(move.remote(move.remote(Point(0)))) == Point(2))
    """
    assert programs.run(source) == "True"


@pytest.mark.parametrize("kind", ["Workers", "Executor"])
def test_workers_end_with_their_killed_owner_even_without_the_gil(programs, kind):
    source = """
        import brokerd, os, re, sys
        def spin():
            print(os.getpid(), flush=True)
            re.match("(a*)*b", "a" * 99)
        if __name__ == "__main__":
            pool = getattr(brokerd, sys.argv[1])(1)
            pool.submit(spin) if sys.argv[1] == "Executor" else brokerd.remote(spin).remote()
            input()
    """
    owner = programs.start(source, kind)
    worker = int(owner.stdout.readline())
    owner.kill()
    wait_until(lambda: not is_running(worker))
    wait_until(lambda: not brokerd.scheduler_info()["tasks"])


def test_a_module_s_worker_serves_by_name(tmp_path, monkeypatch):
    (tmp_path / "sums.py").write_text(
        "import brokerd, os\n"
        "@brokerd.remote\n"
        "def add(a: int, b: int):\n"
        "    return a + b, os.getpid()\n"
    )
    command = [sys.executable, "-m", "brokerd", "worker"]
    with subprocess.Popen([*command, "sums"], cwd=tmp_path) as worker:
        try:
            by_name = remote("sums.add")
            wait_until(lambda: brokerd.scheduler_info()["workers"])
            assert get(by_name.remote(1, brokerd.put(2))) == [3, worker.pid]
            with pytest.raises(TypeError, match="must be int, not str"):
                get(by_name.remote(1, "2"))
            monkeypatch.syspath_prepend(tmp_path)
            assert get(__import__("sums").add.remote(3, b=4)) == (7, worker.pid)
        finally:
            worker.kill()
    with pytest.raises(brokerd.NotFound, match=r"no worker .*sums\.add"):
        get(by_name.remote(1, 2), timeout=DEADLINE)
    missing = subprocess.run([*command, "no_such_module"], capture_output=True, text=True)
    assert missing.returncode == 2 and "cannot import 'no_such_module'" in missing.stderr


def test_the_matrix_example_agrees_with_numpy(programs):
    assert "agrees with NumPy" in programs.run((ROOT / "examples/matrix_product.py").read_text())
