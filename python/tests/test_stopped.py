"""With the daemon stopped, timeouts and Ctrl-C still work, and nothing is lost or done twice."""

import asyncio
import contextlib
import multiprocessing
import os
import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import brokerd
import pytest
from brokerd import aio, compat
from support import DEADLINE, assert_drains, finish, wait_until

BRIEF = 0.02


def stop(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    stat = Path(f"/proc/{daemon.process.pid}/stat")
    wait_until(lambda: stat.read_text().rpartition(")")[2].split()[0] == "T")


@contextlib.contextmanager
def stopped(daemon):
    stop(daemon)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def timed_operations(q, ref):
    """Each with the exception that it ends in."""
    return [
        (queue.Empty, q.get_nowait),
        (queue.Empty, lambda: q.get(timeout=BRIEF)),
        (queue.Empty, lambda: q.claim(BRIEF)),
        (queue.Empty, lambda: q.get_many(2, timeout=BRIEF)),
        (queue.Empty, lambda: brokerd.get_any([q, q], timeout=BRIEF)),
        (queue.Full, lambda: q.put_nowait("late")),
        (queue.Full, lambda: q.put(bytes(100_000), timeout=BRIEF)),
        (queue.Full, lambda: q.put_many([bytes(500)] * 2000, timeout=BRIEF)),
        (queue.Full, lambda: q.loan(100_000, timeout=BRIEF).__enter__()),
        (queue.Full, lambda: brokerd.put(bytes(100_000), timeout=BRIEF)),
        (TimeoutError, lambda: q.join(BRIEF)),
        (TimeoutError, lambda: brokerd.get(ref, BRIEF)),
        (brokerd.DeadlineExceeded, lambda: brokerd.call("nobody", 1, timeout=BRIEF)),
        (brokerd.DeadlineExceeded, lambda: next(brokerd.stream("nobody", 1, timeout=BRIEF))),
    ]


def assert_all_end(q, ref):
    operations = timed_operations(q, ref)
    with ThreadPoolExecutor(len(operations) + 1) as threads:
        ready = threads.submit(brokerd.wait, [ref], timeout=BRIEF)
        for kind, outcome in [(kind, threads.submit(run)) for kind, run in operations]:
            assert isinstance(outcome.exception(DEADLINE), kind)
        assert ready.result(DEADLINE) == ([], [ref])


def filled(name):
    """A queue with two items, on which this process has no credit."""
    q = brokerd.Queue(name=name)
    q.put_many(["a", "b"])
    return q


def test_timed_operations_end_and_lose_nothing(daemon):
    q, ref = filled("q"), brokerd.put(7)
    with stopped(daemon):
        assert_all_end(q, ref)
    assert (q.qsize(), q.get_many(9), brokerd.get(ref)) == (2, ["a", "b"], 7)
    del ref
    assert_drains()


def test_a_managers_timed_operations_end(daemon):
    manager = compat.SharedMemoryMgr(1 << 20)
    q = compat.SharedQueue(mem_mgr=manager)
    operations = [
        (queue.Full, lambda: q.put_nowait(b"late")),
        (queue.Full, lambda: q.put(b"late", timeout=BRIEF)),
        (compat.MemoryFullError, lambda: manager.malloc(1, wait=False)),
        (compat.MemoryFullError, lambda: manager.malloc(1, timeout=BRIEF)),
    ]
    with ThreadPoolExecutor(len(operations)) as threads, stopped(daemon):
        for kind, outcome in [(kind, threads.submit(run)) for kind, run in operations]:
            assert isinstance(outcome.exception(DEADLINE), kind)
    assert q.empty()
    manager.malloc(1 << 20, timeout=DEADLINE)


@pytest.mark.parametrize("is_connected", [False, True])
def test_a_first_use_ends_in_time(daemon, start, is_connected):
    q, ref, barrier = filled("q"), brokerd.put(7), multiprocessing.get_context("fork").Barrier(2)

    def child():
        if is_connected:
            brokerd.status()
        barrier.wait(DEADLINE)
        barrier.wait(DEADLINE)
        assert_all_end(q, ref)

    process = start(child)
    barrier.wait(DEADLINE)
    with stopped(daemon):
        barrier.wait(DEADLINE)
        finish(process)
    assert q.get_many(9) == ["a", "b"]


def test_coroutines_end_and_the_loop_runs_meanwhile(daemon):
    q, ref = aio.Queue.wrap(filled("q")), brokerd.put(7)

    async def main():
        waits = [
            (queue.Empty, q.get(timeout=BRIEF)),
            (queue.Empty, aio.get_any([q], timeout=BRIEF)),
            (queue.Full, q.put("late", timeout=BRIEF)),
            (queue.Full, q.put_many([bytes(500)] * 2000, timeout=BRIEF)),
            (TimeoutError, q.join(BRIEF)),
            (TimeoutError, aio.get(ref, BRIEF)),
            (brokerd.DeadlineExceeded, aio.call("nobody", 1, timeout=BRIEF)),
        ]
        outcomes = asyncio.gather(*[wait for _, wait in waits], return_exceptions=True)
        turns = 0
        while not outcomes.done():
            turns += 1
            await asyncio.sleep(0.01)
        assert [type(it) for it in outcomes.result()] == [kind for kind, _ in waits]
        return turns

    with stopped(daemon):
        wait_until(lambda: asyncio.run(asyncio.wait_for(main(), DEADLINE)) > 5)
    assert (q.qsize(), q.sync.get_many(9)) == (2, ["a", "b"])


@pytest.mark.parametrize(
    "wait",
    [
        lambda q: q.get(),
        lambda q: q.qsize(),
        lambda q: q.producer(),
        lambda q: q.put_many([bytes(500)] * 2000),
        lambda q: brokerd.Queue(name="other"),
        lambda q: brokerd.connect(os.environ["BROKERD_SOCKET"]),
    ],
    ids=["get", "qsize", "producer", "full ring", "open", "connect"],
)
def test_ctrl_c_ends_any_wait(daemon, wait):
    q = filled("q")
    with stopped(daemon), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.15, signal.raise_signal, [signal.SIGINT]).start()
        wait(q)
    assert (q.get(), q.get()) == ("a", "b")
    wait_until(lambda: q.info()["producers"] == 0)


def test_an_item_with_a_queue_in_it_is_unpickled_and_passed_on_in_time(daemon):
    outer, inner, unused = brokerd.Queue(), brokerd.Queue(), brokerd.Queue()
    inner.put("inside")
    outer.put(inner)
    del inner
    message = outer.get_message()
    with stopped(daemon):
        arrived = message.item
        with pytest.raises(queue.Full):
            unused.put(arrived, timeout=BRIEF)
    outer.put(arrived)
    del message, arrived
    assert outer.get().get() == "inside"
    assert_drains()
