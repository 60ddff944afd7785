import queue

import brokerd
import numpy as np
import pytest
from brokerd.compat import (
    MemoryFullError,
    SharedBufferError,
    SharedMemoryMgr,
    SharedQueue,
    SharedQueueError,
)
from support import MIB, assert_drains, finish

pytestmark = pytest.mark.usefixtures("daemon")

BOUNDED = {
    "memsize": lambda: SharedQueue(memsize=MIB, pagesize=1024),
    "manager": lambda: SharedQueue(mem_mgr=SharedMemoryMgr(MIB, 1024)),
}


def produce(q):
    for number in range(20):
        q.put({"image": np.full(300_000, number, np.uint8)})


def answer_and_free(inbox, outbox):
    buffer = inbox.get()
    outbox.put((buffer.get(), buffer.free()))


@pytest.mark.parametrize("bound", BOUNDED)
def test_more_than_the_bound_passes_through(bound, context, start):
    q = BOUNDED[bound]()
    producer = start(produce, q, context=context)
    assert [q.get()["image"][-1] for _ in range(20)] == list(range(20))
    finish(producer)


@pytest.mark.parametrize("bound", BOUNDED)
def test_timeouts_hold_and_an_oversized_item_fails_at_once(bound):
    q = BOUNDED[bound]()
    with pytest.raises(SharedQueueError):
        q.put(bytes(2 * MIB))
    q.put(bytes(700_000))
    with pytest.raises(queue.Full):
        q.put(bytes(700_000), timeout=0.01)
    assert q.get() == bytes(700_000)
    with pytest.raises(queue.Empty):
        q.get(block=False)
    q.put_nowait(bytes(700_000))
    q.release()
    with pytest.raises(ValueError, match="released"):
        q.get()
    del q
    assert_drains()


def test_queues_and_buffers_share_a_managers_bytes():
    manager = SharedMemoryMgr(capacity=4096, pagesize=1024)
    first, second = SharedQueue(1, manager), SharedQueue(0, manager)
    first.put(bytes(2000))
    with pytest.raises(queue.Full):
        first.put_nowait(b"over maxsize")
    buffer = manager.malloc(1025, wait=False)
    with pytest.raises(queue.Full):
        second.put_nowait(b"1")
    with pytest.raises(MemoryFullError):
        manager.malloc(1, wait=False)
    first.get()
    buffer.free()
    second.put_nowait(bytes(4096))


def test_a_buffer():
    buffer = SharedMemoryMgr(4096, 1024).malloc(10)
    assert (buffer.get(), buffer.size(), buffer.capacity()) == (None, 0, 1024)
    buffer.put(b"hello")
    assert (buffer.get(), buffer.get(1, 2), buffer.get(-2)) == (b"hello", b"el", b"lo")
    for data, override in [(b"again", False), (bytes(1025), True)]:
        with pytest.raises(SharedBufferError):
            buffer.put(data, override)
    buffer.put("é", override=True)
    assert buffer.size() == 2
    assert (buffer.free(), buffer.free(), buffer.capacity()) == (True, False, 0)
    with pytest.raises(SharedBufferError, match="freed"):
        buffer.put(b"late")


def test_a_buffer_travels_and_is_freed_once(context, start):
    manager, inbox, outbox = SharedMemoryMgr(1024, 1024), SharedQueue(), brokerd.Queue()
    buffer = manager.malloc(1024)
    buffer.put(b"hello")
    inbox.put(buffer)
    worker = start(answer_and_free, inbox, outbox, context=context)
    manager.malloc(1024)
    assert outbox.get() == (b"hello", True) and not buffer.free()
    finish(worker)
