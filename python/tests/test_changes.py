"""Changing queues that are in use, and a topic's history."""

import queue

import brokerd
import pytest
from brokerd import aio

pytestmark = pytest.mark.usefixtures("daemon")


def test_a_queue_is_updated_paused_and_reopened():
    jobs = brokerd.Queue(1, ttl=3600)
    jobs.update(maxsize=2, max_attempts=1, ttl=0)
    jobs.put_many([1, 2], timeout=0)
    assert jobs.full() and (jobs.maxsize, jobs.info()["ttl_us"]) == (2, None)
    jobs.pause()
    with pytest.raises(queue.Empty):
        jobs.get_nowait()
    jobs.resume()
    jobs.shutdown()
    jobs.claim().retry()
    jobs.reopen()
    assert jobs.requeue() == 1 and jobs.get_many(2) == [2, 1]
    with pytest.raises(ValueError, match="max_attempts"):
        jobs.update(max_attempts=0)


def test_a_late_subscriber_gets_the_history():
    brokerd.Topic("prices", history=2).publish_many([3, 4, 5])
    assert brokerd.Topic("prices").subscribe().get_many(10) == [4, 5]
    assert aio.Topic("prices", history=2).subscribe(1).get_nowait() == 5
    with pytest.raises(ValueError, match="history of 2, not 3"):
        brokerd.Topic("prices", history=3)
