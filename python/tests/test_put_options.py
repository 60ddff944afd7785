"""What a put says about its batch and its priority."""

import asyncio
import queue
import threading
import warnings

import brokerd
import pytest
from brokerd import aio
from support import wait_until

pytestmark = pytest.mark.usefixtures("daemon")


def test_a_long_batch_that_fails_says_how_many_went_in():
    q = brokerd.Queue(70_000)

    def shut_when_full():
        wait_until(q.full)
        q.shutdown()

    threading.Thread(target=shut_when_full).start()
    with pytest.raises(brokerd.ShutDown, match="the first 70000 ") as failure:
        q.put_many([b""] * 80_000)
    assert failure.value.count == q.qsize() == 70_000


def test_a_long_batch_that_times_out_says_how_many_went_in():
    q = brokerd.Queue(70_000)
    sent = 0
    # On a busy machine, the time may also run out before the room does.
    while sent < 70_000:
        with pytest.raises(queue.Full) as failure:
            q.put_many([b""] * (80_000 - sent), block=False)
        sent += failure.value.count
        assert sent == q.qsize() <= 70_000


@pytest.mark.parametrize("order", ["fifo", "shuffle"])
def test_a_priority_that_is_ignored_draws_a_warning(order):
    q = brokerd.Queue(order=order)
    with pytest.warns(RuntimeWarning, match='order="priority"') as caught:
        q.put(1, priority=1)
        q.put_many([2], priority=-1)
        with q.loan(1, priority=1):
            pass

        async def put():
            await aio.Queue.wrap(q).put(3, priority=1)

        asyncio.run(put())
    assert [warning.filename for warning in caught] == [__file__] * 4
    assert q.qsize() == 4


def test_a_priority_that_may_count_draws_none():
    with warnings.catch_warnings(action="error"):
        brokerd.Queue(order="priority").put(1, priority=1)
        brokerd.Topic("t").publish(1, priority=1)
        brokerd.Queue().put(1, priority=0)
