import multiprocessing.queues
import pickle
import queue
import random

import brokerd
import numpy as np
import pytest
from brokerd.compat import (
    MemoryFullError,
    SharedBufferError,
    SharedMemoryError,
    SharedMemoryMgr,
    SharedQueue,
    SharedQueueError,
)
from support import DEADLINE, MIB, assert_drains, die, finish, in_arena, live_bytes, wait_until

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


class PicklingQueue(multiprocessing.queues.Queue):
    """Uses a manager as PaddlePaddle's queue does: only buffers go through the standard one."""

    def __init__(self, manager):
        super().__init__(ctx=multiprocessing.get_context("fork"))
        self.manager = manager

    def put(self, item):
        pickled = pickle.dumps(item)
        buffer = self.manager.malloc(len(pickled))
        buffer.put(pickled)
        super().put(buffer)

    def get(self):
        buffer = super().get(timeout=DEADLINE)
        assert buffer.owner() is self.manager
        item = pickle.loads(buffer.get())
        assert buffer.free()
        return item


def is_free(manager, size):
    try:
        return manager.malloc(size, wait=False).free()
    except MemoryFullError:
        return False


def test_buffers_pass_through_a_standard_queue(start):
    q = PicklingQueue(SharedMemoryMgr(MIB, 1024))
    producers = [start(produce, q) for _ in range(3)]
    assert sorted(q.get()["image"][-1] for _ in range(60)) == sorted([*range(20)] * 3)
    finish(*producers)
    finish(start(q.put, "from a sender that has exited"))
    assert q.get() == "from a sender that has exited"
    assert is_free(q.manager, MIB)


@pytest.mark.parametrize("end", ["release", "drop"])
def test_a_buffer_lives_until_its_manager_ends(end):
    manager = SharedMemoryMgr(4 * MIB)
    buffer = manager.malloc(MIB)
    buffer.put(bytes(MIB))
    pickled = pickle.dumps(buffer)
    del buffer
    assert pickle.loads(pickled).get() == bytes(MIB)
    if end == "release":
        manager.release()
        manager.release()
        assert pickle.loads(pickled).capacity() == 0
        with pytest.raises(SharedMemoryError, match="released"):
            manager.malloc(1)
    else:
        del manager
    wait_until(lambda: live_bytes() < MIB)


def test_a_release_ends_the_wait_for_memory(start):
    def wait():
        with pytest.raises(SharedMemoryError, match="released"):
            manager.malloc(1)

    manager = SharedMemoryMgr(1024, 1024)
    q = SharedQueue(mem_mgr=manager)
    q.put(b"kept")
    waiter = start(wait)
    manager.release()
    finish(waiter)
    assert q.get() == b"kept"


def test_freed_buffers_leave_nothing_behind():
    manager, chance = SharedMemoryMgr(), random.Random(0)
    buffers = [manager.malloc(1) for _ in range(20)]
    for _ in range(200):
        buffers.pop(chance.randrange(20)).free()
        buffers.append(manager.malloc(1))
    assert brokerd.status()["queues"] < 60
    assert all(buffer.capacity() for buffer in buffers)


@pytest.mark.arena("16MiB")
def test_no_copy_gives_a_view_that_does_not_change():
    buffer = SharedMemoryMgr().malloc(10 * MIB)
    buffer.put(np.ones(10 * MIB // 8))
    view = buffer.get(8, no_copy=True)
    assert in_arena(np.frombuffer(view)) and view.readonly
    buffer.put(b"other", override=True)
    assert type(buffer.get()) is bytes
    buffer.resize(6)
    assert buffer.get(no_copy=True) == b"other\0"
    assert buffer.free() and (np.frombuffer(view) == 1).all()


def test_capacity_comes_back_from_a_get_a_failed_put_and_a_released_queue():
    manager = SharedMemoryMgr(MIB, 1024)
    q = SharedQueue(1, manager)
    q.put(np.zeros(300_000, np.uint8))
    kept = q.get()
    assert in_arena(kept) and kept.flags.writeable and is_free(manager, MIB)
    q.put(kept)
    with pytest.raises(queue.Full) as failure:
        q.put_nowait(kept)
    assert not is_free(manager, MIB)
    q.release()
    assert is_free(manager, MIB), failure


class Fatal:
    def __reduce__(self):
        return die, ()


def test_capacity_comes_back_from_a_process_that_is_killed_half_way(start):
    manager = SharedMemoryMgr(2048, 1024)
    q = SharedQueue(1, manager)
    q.put(Fatal())
    producer = start(q.put, b"waits behind the first")
    wait_until(lambda: not is_free(manager, 1024))
    producer.kill()
    producer.join()
    manager.malloc(1024, timeout=DEADLINE).free()
    start(q.get).join()
    manager.malloc(2048, timeout=DEADLINE)


def test_rivals_never_get_the_same_room(start):
    def work():
        for _ in range(25):
            buffer = manager.malloc(2048, timeout=DEADLINE)
            assert inside.acquire(False)
            buffer.put(b"mine")
            inside.release()
            buffer.free()

    manager, inside = SharedMemoryMgr(3072, 1024), multiprocessing.get_context("fork").Lock()
    finish(*[start(work) for _ in range(4)])
