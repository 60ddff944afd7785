import asyncio
import gc
import os
import queue
import random
import threading

import brokerd
import numpy as np
import pytest
from brokerd import aio
from support import DEADLINE, MIB, finish, in_arena, place_in_arena

pytestmark = pytest.mark.usefixtures("daemon")


def in_a_loop(test):
    async def limited(*args):
        async with asyncio.timeout(DEADLINE):
            await test(*args)

    return lambda daemon, start: asyncio.run(limited(daemon, start))


@in_a_loop
async def test_tasks_exchange_items_without_a_thread(daemon, start):
    q, threads = aio.Queue(2), set(threading.enumerate())

    async def consume():
        return [item async for item in q]

    consumers = asyncio.gather(consume(), consume())
    for number in range(200):
        await q.put(number)
    await q.put_many(range(200, 300))
    q.shutdown()
    first, second = await consumers
    assert sorted(first + second) == list(range(300))
    assert set(threading.enumerate()) <= threads


@in_a_loop
async def test_cancelling_a_get_loses_nothing(daemon, start):
    q, got, cancelled = aio.Queue(4), [], 0
    producer = start(lambda: [q.sync.put(number) for number in range(500)])
    while len(got) < 500:
        task = asyncio.create_task(random.choice([q.get, lambda: q.get_many(1)])())
        for _ in range(random.randrange(6)):
            await asyncio.sleep(0)
        task.cancel()
        try:
            got.extend(np.ravel(await task))
        except asyncio.CancelledError:
            if asyncio.current_task().cancelling():
                raise
            cancelled += 1
    finish(producer)
    assert got == list(range(500)) and cancelled > 0


@in_a_loop
async def test_an_item_that_reached_a_cancelled_get_stays_queued(daemon, start):
    q = aio.Queue()
    task = asyncio.create_task(q.get())
    await asyncio.sleep(0)
    q.put_nowait("item")
    assert q.qsize() == 1
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and q.get_nowait() == "item"


@in_a_loop
async def test_timeouts(daemon, start):
    q = aio.JoinableQueue(1)
    with pytest.raises(queue.Empty):
        await q.get(timeout=0.01)
    await q.put(1)
    with pytest.raises(queue.Full):
        await q.put(2, timeout=0.01)
    await q.get()
    with pytest.raises(TimeoutError):
        await q.join(0.01)
    q.task_done()
    await q.join()


@in_a_loop
async def test_claims_and_loans(daemon, start):
    q = aio.Queue()
    async with q.loan(MIB, np.uint8) as array:
        array[:] = 3
    with pytest.raises(KeyError):
        async with q.claim() as item:
            assert in_arena(item) and place_in_arena(item) == place_in_arena(array)
            raise KeyError
    claim = await q.claim()
    assert claim.attempt == 2 and claim.item.all()
    claim.ack()
    await q.join()


@in_a_loop
async def test_topics_and_several_queues(daemon, start):
    topic, idle = aio.Topic("events"), aio.Queue()
    async with topic.subscribe() as subscription:
        waiting = asyncio.create_task(aio.get_any([idle, subscription]))
        await topic.publish("event")
        assert await waiting == (subscription, "event")


@in_a_loop
async def test_a_blocked_thread_and_a_loop_share_the_connection(daemon, start):
    ping, pong = brokerd.Queue(), aio.Queue()
    echo = asyncio.create_task(asyncio.to_thread(lambda: [pong.sync.put(n) for n in ping]))
    try:
        for number in range(200):
            await aio.Queue.wrap(ping).put(number)
            assert await pong.get() == number
    finally:
        ping.shutdown()
    await echo


@in_a_loop
async def test_a_dead_daemon_ends_the_wait(daemon, start):
    task = asyncio.create_task(aio.Queue().get())
    await asyncio.sleep(0)
    daemon.kill()
    with pytest.raises(brokerd.Disconnected):
        await task


def test_loops_leave_no_descriptors():
    q = aio.Queue()

    def count_after_a_loop():
        with pytest.raises(queue.Empty):
            asyncio.run(q.get(timeout=0.05))
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    # The client makes its own descriptors on first use, and those of earlier tests may yet close.
    brokerd._connection.client().fileno()
    first, *later = (count_after_a_loop() for _ in range(3))
    assert max(later) <= first
