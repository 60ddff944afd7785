import asyncio
import contextlib
import threading

import brokerd
import pytest
from brokerd import aio
from support import DEADLINE, MIB, assert_drains, wait_until

pytestmark = pytest.mark.usefixtures("daemon")


def against(handler, **options):
    """Runs the decorated coroutine at once, beside a task that serves "s"."""

    async def main(scenario):
        server = asyncio.create_task(aio.serve("s", handler, **options))
        await asyncio.wait_for(scenario(), DEADLINE)
        server.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await server

    return lambda scenario: asyncio.run(main(scenario))


async def count_to(n):
    for i in range(n):
        yield i
    if n == 3:
        raise KeyError(n)


def test_streams_and_errors():
    @against(count_to)
    async def _():
        unread = aio.stream("s", 10**9)
        assert [i async for i in aio.stream("s", 1000)] == list(range(1000))
        assert await aio.call("s", 1) == 0
        seen = []
        with pytest.raises(KeyError):
            async for i in aio.stream("s", 3):
                seen.append(i)
        assert seen == [0, 1, 2]
        unread.cancel()
        with pytest.raises(brokerd.Cancelled):
            await anext(unread)


def test_a_plain_handler_does_not_block_the_loop_and_large_requests_wait_for_memory():
    @against(len)
    async def _():
        assert await asyncio.gather(*(aio.call("s", bytes(MIB)) for _ in range(300))) == [MIB] * 300
        assert [size async for size in aio.stream("s", bytes(200 * MIB))] == [200 * MIB]


def test_a_handler_serves_exactly_as_many_at_once_as_it_asks_to():
    running, most, barrier = set(), [], asyncio.Barrier(4)

    async def handler(n):
        running.add(n)
        most.append(len(running))
        await barrier.wait()
        running.remove(n)
        return brokerd.current_call().request_id

    @against(handler, concurrency=4)
    async def _():
        calls = (aio.call("s", n, request_id=n) for n in range(20))
        assert await asyncio.gather(*calls) == [str(n) for n in range(20)]
        assert max(most) == 4


def test_cancelling_a_task_cancels_the_handler_in_the_middle_of_its_wait():
    events = asyncio.Queue()

    async def handler(request):
        try:
            events.put_nowait("begun")
            await asyncio.Event().wait()
            yield
        finally:
            events.put_nowait("closed")

    @against(handler)
    async def _():
        for _ in range(2):
            task = asyncio.create_task(aio.call("s", bytes(MIB)))
            assert await events.get() == "begun"
            task.cancel()
            assert await events.get() == "closed"

    assert_drains()


def test_a_channel_drains_through_a_handler_of_batches():
    heard = []

    async def handler(requests):
        return [count_to(n) if n else len(requests) for n in requests]

    async def callback(result, error):
        heard.append((error.request_id, "error") if error else result[:2])

    @against(handler, batch_size=3, batch_delay=DEADLINE)
    async def _():
        async with aio.Channel(callback) as channel:
            for n in (0, 1, 3):
                await channel.send("s", n, request_id=n)
        by_request = sorted(heard, key=lambda pair: pair[0])
        assert by_request == [(0, 3), (1, 0), (3, 0), (3, 1), (3, 2), (3, "error")]


def test_a_stream_that_is_cancelled_within_its_batch_never_starts():
    begun, started = threading.Event(), []

    def respond(request):
        started.append(request)
        yield request

    def handler(requests):
        begun.set()
        wait_until(lambda: brokerd.current_calls()[0].cancelled)
        return [respond(request) for request in requests]

    @against(handler, batch_size=2, batch_delay=DEADLINE)
    async def _():
        dropped, kept = aio.stream("s", "dropped"), aio.stream("s", "kept")
        await asyncio.to_thread(begun.wait, DEADLINE)
        dropped.cancel()
        assert [response async for response in kept] == ["kept"]
        assert started == ["kept"]


def test_only_the_asyncio_channel_takes_an_async_callback():
    async def callback(result, error):
        pass

    with pytest.raises(TypeError, match=r"use brokerd\.aio\.Channel"):
        brokerd.Channel(callback)
