"""Requests that join a running batch."""

import asyncio
import gc
import itertools
import sys
import threading
import time
import weakref
from functools import partial

import brokerd
import pytest
from support import DEADLINE, wait_until
from test_calls import info, serving

pytestmark = pytest.mark.usefixtures("daemon")

ENDLESS = 10**12
BATCHES = itertools.count()


def steps(requests, forever=False):
    """Counts up to each request. `None` stands between the steps."""
    counts, batch = {index: (0, n) for index, n in enumerate(requests)}, next(BATCHES)
    while counts or forever:
        for index, (done, n) in list(counts.items()):
            call = brokerd.current_calls()[index]
            yield index, (done, index, batch, call.request_id)
            counts[index] = done + 1, n
            if done + 1 == n:
                call.end()
                del counts[index]
        yield None
        # It never looks at `cancelled`: a new call takes over the index.
        counts |= {index: (0, n) for index, n in brokerd.admit().items()}


def plain(requests, forever=False):
    for pair in steps(requests, forever):
        if pair is None:
            time.sleep(0.001)
        else:
            yield pair


async def asynchronous(requests, forever=False):
    for pair in steps(requests, forever):
        if pair is None:
            await asyncio.sleep(0.001)
        else:
            yield pair


both = pytest.mark.parametrize("handler", [plain, asynchronous])


def endless(**options):
    """A stream that has begun, and that has room for longer than a test takes."""
    stream = brokerd.stream("s", ENDLESS, max_items=10_000, **options)
    return stream, next(stream)[2]


@both
def test_requests_take_the_free_places_of_a_running_batch(handler):
    with serving(handler, batch_size=3):
        long, batch = endless()
        # While another holds the first free place, a call must take the second.
        holder, _ = endless()
        streams = {1: brokerd.stream("s", 1, request_id=1)}
        assert streams[1].poll(DEADLINE)
        holder.cancel()
        streams |= {n: brokerd.stream("s", n, request_id=n) for n in range(2, 9)}
        places = set()
        for n, stream in streams.items():
            responses = list(stream)
            places.add(place := responses[0][1])
            assert responses == [(done, place, batch, str(n)) for done in range(n)]
        assert places == {1, 2}
        assert [it[0] for it in itertools.islice(long, 20)] == list(range(1, 21))


@both
def test_a_cancelled_call_frees_its_place_in_a_full_batch(handler):
    with serving(handler, batch_size=2):
        (_first, batch), (second, _) = endless(), endless()
        third = brokerd.stream("s", 2, request_id="third")
        wait_until(lambda: info()["backlog"] == 1)
        assert not third.poll(0.02)
        second.cancel()
        assert list(third) == [(0, 1, batch, "third"), (1, 1, batch, "third")]


def test_a_place_is_free_although_nothing_was_yielded_for_its_cancelled_call():
    def handler(_):
        yield 0, "begun"
        while not (new := brokerd.admit()):
            time.sleep(0.001)
        yield 0, new

    with serving(handler, batch_size=1):
        first, second = brokerd.stream("s", "first"), brokerd.stream("s", "second")
        next(first)
        wait_until(lambda: info()["backlog"] == 1)
        first.cancel()
        assert list(second) == [{0: "second"}]


@both
def test_an_unread_call_that_has_ended_leaves_its_place_and_loses_nothing(handler):
    with serving(handler, batch_size=2):
        _long, batch = endless()
        unread = brokerd.stream("s", 10, max_items=2)
        assert brokerd.call("s", 1)[1:3] == (1, batch)
        assert [it[0] for it in unread] == list(range(10))


def test_an_async_batch_is_cancelled_with_the_last_call_that_it_has_admitted():
    closed = threading.Event()

    async def handler(_):
        try:
            yield 0, "begun"
            while not brokerd.admit():
                await asyncio.sleep(0.001)
            yield 1, "admitted"
            await asyncio.Event().wait()
        finally:
            closed.set()

    with serving(handler, batch_size=2):
        first = brokerd.stream("s", None)
        next(first)
        second = brokerd.stream("s", None)
        assert next(second) == "admitted"
        first.cancel()
        assert not closed.wait(0.05)
        second.cancel()
        assert closed.wait(DEADLINE)


@both
def test_a_generator_that_polls_for_ever_makes_way_for_paused_calls_and_a_drain(handler):

    server = brokerd.Server("s", partial(handler, forever=True), batch_size=2)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    long, batch = endless()
    unread = brokerd.stream("s", 5, max_items=1)
    assert brokerd.call("s", 1)[2] == batch
    long.cancel()
    assert [it[0] for it in unread] == list(range(5))
    assert len({brokerd.call("s", 1)[2] for _ in range(3)}) == 1
    server.drain(10 * DEADLINE)
    thread.join(DEADLINE)
    assert not thread.is_alive()


@pytest.mark.parametrize("is_async", [False, True])
def test_a_generator_that_runs_for_ever_keeps_nothing_of_its_past_calls(is_async):
    generators = []

    def pairs(requests):
        generators.append(None)
        new = dict(enumerate(requests))
        while True:
            yield None
            for index in new:
                yield index, len(brokerd.current_calls())
                brokerd.current_calls()[index].end()
            new = brokerd.admit()

    def handler(requests):
        for pair in pairs(requests):
            yield from [pair] if pair else time.sleep(0) or []

    async def async_handler(requests):
        for pair in pairs(requests):
            if pair:
                yield pair

    def blocks_after(rounds):
        for _ in range(rounds):
            streams = [brokerd.stream("s", None) for _ in range(20)]
            assert all(max(stream) <= 4 for stream in streams)
        gc.collect()
        return sys.getallocatedblocks()

    with serving(async_handler if is_async else handler, batch_size=4):
        before = blocks_after(5)
        assert blocks_after(50) - before < 300
    assert len(generators) == 1


def test_a_running_batch_drops_the_state_of_expired_sequences():
    class State:
        pass

    states = weakref.WeakSet()

    def handler(_):
        yield 0, "begun"
        while not brokerd.current_calls()[0].cancelled:
            for index in brokerd.admit():
                brokerd.current_calls()[index].state["it"] = State()
                states.add(brokerd.current_calls()[index].state["it"])
                yield index, len(states)
                brokerd.current_calls()[index].end()
            time.sleep(0.001)

    with serving(handler, batch_size=2, sequence_idle=0.01), brokerd.stream("s", None) as first:
        next(first)
        for name in "abc":
            brokerd.call("s", None, sequence_id=name, sequence_start=True)
        # The last call to have the place is still there.
        wait_until(lambda: len(states) == 1)


def refuse():
    raise KeyError("unreadable")


class Unreadable:
    def __reduce__(self):
        return refuse, ()


@both
def test_a_request_that_cannot_be_read_fails_alone(handler):
    with serving(handler, batch_size=2):
        _long, batch = endless()
        with pytest.raises(KeyError, match="unreadable"):
            brokerd.call("s", Unreadable())
        assert brokerd.call("s", 1)[1:3] == (1, batch)


def test_only_a_generator_of_batches_can_admit():
    async def in_a_thread(_):
        yield 0, await asyncio.to_thread(brokerd.admit)

    def unbatched(_):
        yield brokerd.admit()

    with pytest.raises(RuntimeError, match="only in a generator"):
        brokerd.admit()
    for handler, size in [(lambda _: [brokerd.admit()], 2), (in_a_thread, 2), (unbatched, None)]:
        with serving(handler, batch_size=size), pytest.raises(RuntimeError, match="only in a gen"):
            brokerd.call("s", None)
