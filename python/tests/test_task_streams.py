"""Generators, async functions, retries and forced cancels."""

import asyncio
import itertools
import os
import re
import warnings

import brokerd
import numpy as np
import pytest
from brokerd import Workers, remote
from support import DEADLINE, assert_drains, die, is_running, wait_until

pytestmark = pytest.mark.usefixtures("daemon")


def get(refs):
    return brokerd.get(refs, timeout=DEADLINE)


def count(limit):
    yield from range(limit)
    raise KeyError(limit)


async def count_async(limit):
    for number in range(limit):
        yield number
    raise KeyError(limit)


@remote
class Counter:
    count = staticmethod(count)


@remote
class AsyncCounter:
    count = staticmethod(count_async)


@pytest.mark.parametrize(
    "start",
    [
        lambda: remote(count),
        lambda: remote(count_async),
        lambda: Counter.remote().count,
        lambda: AsyncCounter.remote().count,
    ],
)
def test_a_generator_streams_references_and_its_error_is_the_last(start):
    with Workers(1):
        *refs, last = start().remote(40)
        assert get(refs) == [*range(40)]
        with pytest.raises(KeyError):
            get(last)


def test_a_stream_and_its_references_can_be_awaited():
    @remote
    async def double(refs):
        return 2 * await refs[0]

    @remote
    def arrays():
        yield from (np.full(1000, number) for number in range(3))

    async def main():
        return [int((await double.remote([ref]))[0]) async for ref in arrays.remote()]

    with Workers(1):
        assert asyncio.run(main()) == [0, 2, 4]
    assert_drains()


def test_a_generator_waits_for_its_reader_and_stops_when_that_goes():
    @remote
    def endless(made):
        try:
            for number in itertools.count():
                made.put(number)
                yield number
        finally:
            made.shutdown()

    made = brokerd.Queue()
    with Workers(1):
        stream = endless.remote(made)
        assert get(next(stream)) == 0
        # The one worker takes this only once the generator waits.
        assert get(remote(abs).remote(-1)) == 1
        assert made.qsize() == 16
        del stream
        wait_until(lambda: made.is_shutdown)


def test_a_generator_that_is_tried_again_repeats_nothing(tmp_path):
    @remote
    def fragile():
        for number in range(10):
            if number == 5 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                die()
            yield number

    with Workers(1):
        assert get(list(fragile.remote())) == [*range(10)]
        (tmp_path / "died").unlink()
        *refs, last = fragile.options(max_attempts=1).remote()
        assert get(refs) == [*range(5)]
        with pytest.raises(brokerd.WorkerLost):
            get(last)


def test_a_generator_of_sets_goes_on_in_another_worker(tmp_path):
    @remote
    def fragile():
        yield set("abcdefghij")
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            die()
        yield "rest"

    with Workers(1):
        assert get(list(fragile.remote())) == [set("abcdefghij"), "rest"]


@pytest.mark.parametrize("second", ["ba", "bac", "abxd", "ab", ""])
def test_attempts_that_differ_are_not_joined(second):
    @remote
    def shuffled(attempts, go):
        is_first = attempts.get()
        yield from (np.full(1000, ord(it)) for it in ("abc" if is_first else second))
        if is_first:
            go.get()
            die()

    attempts, go = brokerd.Queue(), brokerd.Queue()
    attempts.put_many([True, False])
    with Workers(1):
        stream = shuffled.remote(attempts, go)
        assert [chr(get(next(stream))[0]) for _ in "abc"] == [*"abc"]
        go.put(None)
        [last] = stream
        with pytest.raises(brokerd.WorkerLost, match="did not begin with the 3 values"):
            get(last)


@pytest.mark.parametrize(
    ("retried", "runs"), [(True, 3), ([LookupError], 3), ([OSError], 1), (False, 1)]
)
def test_only_the_chosen_exceptions_are_retried(retried, runs):
    @remote(retry_exceptions=retried)
    def flaky(attempts):
        attempts.put(1)
        raise KeyError

    attempts = brokerd.Queue()
    with Workers(1), pytest.raises(KeyError):
        get(flaky.remote(attempts))
    assert attempts.qsize() == runs


def test_a_task_may_have_no_result():
    done = brokerd.Queue()
    with Workers(1):
        assert remote(done.put, num_returns=0).remote("ran") is None
    assert done.get_nowait() == "ran"


def test_a_forced_cancel_ends_a_worker_that_keeps_the_gil():
    @remote
    def stuck(begun):
        begun.put(os.getpid())
        re.match(r"(a+)+b", "a" * 99)

    begun = brokerd.Queue()
    with Workers(1):
        task, behind = stuck.remote(begun), remote(abs, max_attempts=1).remote(-1)
        pid = begun.get(timeout=DEADLINE)
        brokerd.cancel(task, force=True)
        with pytest.raises(brokerd.Cancelled):
            get(task)
        wait_until(lambda: not is_running(pid))
        assert get(behind) == 1 and begun.empty()


@pytest.mark.arena("16MiB")
def test_an_endless_generator_that_is_in_the_way_runs_only_so_far_ahead():
    @remote
    class Source:
        def frames(self, warned):
            warnings.showwarning = lambda *_: warned.put(made)
            made = 0
            while made := made + 1:
                yield bytes(1 << 17)

        def ping(self):
            return 1

    source, warned = Source.remote(), brokerd.Queue()
    stream, behind = source.frames.remote(warned), source.ping.remote()
    assert 16 < warned.get(timeout=DEADLINE) <= 64
    stream.close()
    assert get(behind) == 1
