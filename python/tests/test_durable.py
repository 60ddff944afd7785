"""Durable queues, with a daemon that is killed and started again."""

import asyncio
import itertools
import resource

import brokerd
import brokerd.aio
import numpy as np
import pytest
from support import DEADLINE, Daemon, wait_until
from test_stopped import stopped


@pytest.fixture
def keeper(default_socket, tmp_path):
    daemon = Daemon(default_socket.with_name("test.sock"), "64MiB", "--state-dir", tmp_path)
    brokerd.connect(daemon.socket)
    yield daemon
    brokerd.disconnect()
    daemon.kill()


def test_items_outlast_the_daemon(keeper):
    jobs = brokerd.Queue(8, name="jobs", durable=True)
    jobs.put({"frame": np.arange(10_000)})
    with jobs.loan((2, 300), np.float32) as array:
        array[:] = 7
    asyncio.run(brokerd.aio.Queue(name="jobs", durable=True).put_many(["a", b"b"]))
    keeper.kill()
    keeper.start()
    brokerd.connect(keeper.socket)

    jobs = brokerd.Queue(name="jobs")
    assert (jobs.maxsize, jobs.qsize()) == (8, 4)
    assert np.array_equal(jobs.get()["frame"], np.arange(10_000))
    assert np.array_equal(jobs.get(), np.full((2, 300), 7))
    assert jobs.get_many(2) == ["a", b"b"]


def test_a_queue_in_use_becomes_durable_with_its_items(keeper):
    jobs = brokerd.Queue(name="jobs")
    jobs.put_many(["first", np.arange(10_000)])
    jobs.make_durable()
    keeper.kill()
    keeper.start()
    brokerd.connect(keeper.socket)

    jobs = brokerd.Queue(name="jobs", durable=True)
    assert jobs.get_nowait() == "first"
    assert np.array_equal(jobs.get_nowait(), np.arange(10_000))


def test_producers_outlast_a_slow_daemon_and_put_nothing_twice(keeper):
    jobs = brokerd.Queue(name="jobs", durable=True)
    # With so many, some are in the middle of a sync when the daemon stops.
    sources = [lambda it=it: zip(itertools.repeat(it), itertools.count()) for it in range(8)]
    with brokerd.Producers(jobs, sources) as producers:
        wait_until(lambda: jobs.qsize() > 100)
        # That is long enough for a put with a short timeout to give up.
        with stopped(keeper), pytest.raises(TimeoutError, match="still running"):
            producers.join(2)
        enough = jobs.qsize() + 100
        wait_until(lambda: jobs.qsize() > enough)
    producers.join(DEADLINE)
    items = list(jobs)
    for source in range(8):
        numbers = [number for it, number in items if it == source]
        assert numbers == list(range(len(numbers)))


def test_producers_use_a_subclass_s_put(keeper):
    class Doubling(brokerd.Queue):
        def put(self, item, **options):
            super().put(2 * item, **options)

    jobs = Doubling(name="jobs", durable=True)
    with brokerd.Producers(jobs, [lambda: [1]]):
        assert jobs.get(timeout=DEADLINE) == 2


def test_what_cannot_be_kept_raises(keeper):
    with pytest.raises(ValueError, match="only a named queue"):
        brokerd.Queue(durable=True)
    jobs = brokerd.Queue(name="jobs", durable=True)
    with pytest.raises(ValueError, match="references"):
        jobs.put([brokerd.put(1)])
    resource.prlimit(keeper.process.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))
    with pytest.raises(brokerd.StorageError, match="jobs"):
        jobs.put(bytes(100_000))
    assert jobs.empty()


def test_a_daemon_without_a_state_directory_says_so(daemon):
    with pytest.raises(ValueError, match="--state-dir"):
        brokerd.Queue(name="jobs", durable=True)
