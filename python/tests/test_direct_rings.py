"""Small items that go past the daemon behave as any others do."""

import asyncio
import signal
import threading
from queue import Empty, Full

import brokerd
import pytest
from support import DEADLINE, finish, wait_until

pytestmark = pytest.mark.usefixtures("daemon")


def earn_direct_ring(q, daemon):
    for number in range(100):
        q.put(number)
        assert q.get() == number
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        for item in [b"raw", "text", {"a": [1.5, None]}] * 500:
            q.put(item)
            assert q.get() == item
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    return q


def test_counts_bounds_and_order_are_exact(daemon):
    q = earn_direct_ring(brokerd.Queue(3), daemon)
    for item in "abc":
        q.put_nowait(item)
    assert (q.qsize(), q.full()) == (3, True)
    with pytest.raises(Full):
        q.put("d", timeout=0.01)
    assert q.get() == "a"
    q.put(bytes(10_000))
    assert [q.get(), q.get(), len(q.get())] == ["b", "c", 10_000]
    with pytest.raises(Empty):
        q.get_nowait()


def test_what_went_through_a_direct_ring_is_waited_for_by_join(daemon):
    q = earn_direct_ring(brokerd.JoinableQueue(), daemon)
    for _ in range(1600):
        q.task_done()
    q.join()
    with pytest.raises(ValueError, match="too many times"):
        q.task_done()


def test_a_signal_interrupts_a_wait_at_a_direct_ring(daemon):
    q = earn_direct_ring(brokerd.Queue(), daemon)

    def interrupt():
        wait_until(lambda: q.info()["waiting_consumers"] == 1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        q.get()
    q.put("works")
    assert q.get() == "works"


def test_a_coroutine_waits_on_a_queue_that_had_a_direct_ring(daemon):
    q = earn_direct_ring(brokerd.Queue(name="q"), daemon)

    async def receive():
        getting = asyncio.ensure_future(brokerd.aio.Queue(name="q").get())
        await asyncio.sleep(0)
        q.put("item")
        return await asyncio.wait_for(getting, DEADLINE)

    assert asyncio.run(receive()) == "item"


def double_all(source, target):
    for number in source:
        target.put(2 * number)


def test_children_join_in(daemon, start, context):
    source, target = (earn_direct_ring(brokerd.Queue(8), daemon) for _ in range(2))
    children = [start(double_all, source, target, context=context) for _ in range(2)]
    feeder = threading.Thread(target=lambda: [source.put(number) for number in range(5000)])
    feeder.start()
    assert sorted(target.get(timeout=DEADLINE) for _ in range(5000)) == list(range(0, 10_000, 2))
    feeder.join()
    source.shutdown()
    finish(*children)
