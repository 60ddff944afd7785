"""The interface of multiprocessing.Queue."""

import copy
import gc
import inspect
import multiprocessing
import pickle
import queue
import socket
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import brokerd
import pytest
from support import DEADLINE, MIB, Daemon, assert_drains, finish, live_bytes, wait_until

pytestmark = pytest.mark.usefixtures("daemon")


def double(inbox, outbox):
    for number in iter(inbox.get, None):
        outbox.put(2 * number)


def answer_through_message(holder):
    holder.inbox.get()["reply_to"].put("answered")


def forward_one(inbox, outbox):
    outbox.put(inbox.get())


def put_on_named(name):
    brokerd.Queue(name=name).put("from the worker")


def work_off(tasks):
    for _ in iter(tasks.get, None):
        tasks.task_done()


class Counting(brokerd.Queue):
    def __init__(self, label):
        super().__init__(3, ctx=multiprocessing.get_context())
        self.label = label

    def put(self, obj, block=True, timeout=None):
        super().put((self.label, obj), block, timeout)


def test_workers_share_queues(context, start):
    inbox, outbox = brokerd.Queue(4), brokerd.Queue()
    workers = [start(double, inbox, outbox, context=context) for _ in range(2)]
    for number in [*range(500), None, None]:
        inbox.put(number)
    finish(*workers)
    assert outbox.qsize() == 500
    assert sorted(outbox.get() for _ in range(500)) == list(range(0, 1000, 2))


def test_a_queue_travels_inside_an_object_and_a_message(context, start):
    inbox, replies = brokerd.Queue(), brokerd.Queue()
    inbox.put({"reply_to": replies})
    finish(start(answer_through_message, types.SimpleNamespace(inbox=inbox), context=context))
    assert replies.get_nowait() == "answered"


def test_a_queue_lives_on_its_way_to_a_child(context, start):
    inbox, outbox = brokerd.Queue(), brokerd.Queue()
    inbox.put("kept")
    worker = start(forward_one, inbox, outbox, context=context)
    inbox.close()
    finish(worker)
    assert outbox.get_nowait() == "kept"


class Gate:
    """Holds up a child's start, as a slow import does, until the queue "gate" has an item."""

    def __reduce__(self):
        return pass_gate, ()


def pass_gate():
    brokerd.Queue(name="gate").get()


def take_some(_gate, inbox, count):
    for _ in range(count):
        inbox.get()


@pytest.mark.arena("16MiB", "--spill-size", "0")
def test_a_full_arena_waits_for_a_child_that_is_slow_to_start(start, one_thread):
    q, item = brokerd.Queue(), bytes(4 * MIB)
    worker = start(take_some, Gate(), q, 2, context=multiprocessing.get_context("spawn"))
    q.put_many([item] * 2)
    # Longer than the daemon takes to call it a deadlock.
    with pytest.raises(queue.Full):
        q.put(item, timeout=5)
    brokerd.Queue(name="gate").put(None)
    finish(worker)
    with pytest.raises(brokerd.ArenaFull, match="no other process"):
        for _ in range(3):
            q.put(item, timeout=DEADLINE)


def test_a_message_keeps_its_queue_alive_and_no_longer():
    outer, inner = brokerd.Queue(), brokerd.Queue()
    inner.put(bytes(MIB))
    outer.put([inner])
    del inner
    (inner,) = outer.get()
    assert inner.qsize() == 1 and live_bytes() >= MIB
    del inner
    assert_drains()


def test_a_pickle_alone_keeps_nothing_alive():
    q = brokerd.Queue()
    pickled = pickle.dumps(q)
    pickle.loads(pickled).put(1)
    assert q.get() == 1
    del q
    with pytest.raises(brokerd.NotFound, match="keep it open in the sender"):
        pickle.loads(pickled)


def test_workers_use_the_daemon_that_the_parent_chose(context, start, monkeypatch):
    monkeypatch.delenv("BROKERD_SOCKET")
    finish(start(put_on_named, "chosen", context=context))
    assert brokerd.Queue(name="chosen").get_nowait() == "from the worker"


def test_queues_stay_on_the_daemon_that_they_came_from(default_socket):
    first = brokerd.Queue(name="jobs")
    other = Daemon(default_socket.with_name("other.sock"), "16MiB")
    try:
        brokerd.connect(other.socket)
        second = brokerd.Queue(name="jobs")
        second.put(first)
        second.get().put("on the first")
        assert (first.qsize(), second.qsize()) == (1, 0)
    finally:
        other.kill()


def test_many_threads_share_a_handle():
    q = brokerd.Queue(16)

    def produce(thread):
        for number in range(500):
            q.put((thread, number))

    with ThreadPoolExecutor(8) as pool:
        consumers = [pool.submit(lambda: [q.get() for _ in range(500)]) for _ in range(4)]
        list(pool.map(produce, range(4)))
        got = [item for consumer in consumers for item in consumer.result()]
    assert sorted(got) == [(thread, number) for thread in range(4) for number in range(500)]


def test_bounds_and_timeouts():
    q = brokerd.Queue(2)
    assert (q.empty(), q.full(), q.maxsize) == (True, False, 2)
    for arguments in [(False,), (False, 60), (True, 0.01), (True, -1), (None,)]:
        with pytest.raises(queue.Empty):
            q.get(*arguments)
    q.put_nowait(1)
    q.put(obj=2, block=True, timeout=float("inf"))
    assert (q.empty(), q.full(), q.qsize()) == (False, True, 2)
    for arguments in [(False,), (True, 0.01)]:
        with pytest.raises(queue.Full):
            q.put(3, *arguments)
    with pytest.raises(ValueError, match="timeout"):
        q.get(timeout=float("nan"))
    assert [q.get(timeout=1e30), q.get_nowait()] == [1, 2]
    assert brokerd.Queue(-1).maxsize == 0


def test_close_affects_only_that_handle():
    q = brokerd.Queue()
    other = copy.copy(q)
    with pytest.raises(AssertionError, match="not closed"):
        q.join_thread()
    q.put(1)
    q.close()
    q.close()
    q.join_thread()
    q.cancel_join_thread()
    for call in [q.get, lambda: q.put(2), lambda: pickle.dumps(q)]:
        with pytest.raises(ValueError, match="is closed"):
            call()
    assert q.qsize() == 1
    assert other.get() == 1


def test_put_serializes_before_it_returns():
    q, item = brokerd.Queue(1), [1]
    with pytest.raises(TypeError, match="pickle"):
        q.put(threading.Lock())
    q.put(item)
    item.append(2)
    assert q.get() == [1]


def test_join_waits_for_task_done(context, start):
    tasks = brokerd.JoinableQueue()
    tasks.put_many(range(20))
    tasks.get()
    worker = start(work_off, tasks, context=context)
    wait_until(tasks.empty)
    with pytest.raises(TimeoutError):
        tasks.join(timeout=0.01)
    tasks.task_done()
    tasks.join()
    with pytest.raises(ValueError, match=r"task_done\(\) called too many times"):
        tasks.task_done()
    tasks.put(None)
    finish(worker)


def test_join_works_after_close(start):
    tasks, done = brokerd.JoinableQueue(), brokerd.Queue()
    tasks.put(1)
    start(lambda: (done.put(tasks.get()), tasks.task_done()))
    tasks.close()
    tasks.join(DEADLINE)
    assert done.get_nowait() == 1


def test_connections_and_sockets_travel(start):
    q = brokerd.Queue()
    worker = start(lambda: (q.get().send("by pipe"), q.get()["socket"].send(b"by socket")))
    ours, theirs = multiprocessing.Pipe()
    near, far = socket.socketpair()
    with ours, theirs, near, far:
        q.put(theirs)
        q.put({"socket": far})
        finish(worker)
        assert (ours.recv(), near.recv(100)) == ("by pipe", b"by socket")


def test_a_subclass_keeps_its_methods_and_attributes():
    carrier = brokerd.Queue[Counting]()
    carrier.put(Counting("label"))
    q = carrier.get()
    q.put_nowait(1)
    assert (type(q), q.maxsize, q.get()) == (Counting, 3, ("label", 1))


def test_dropping_a_queue_frees_its_backlog_without_the_collector():
    gc.disable()
    try:
        brokerd.Queue().put([bytearray(MIB)])
        assert_drains()
    finally:
        gc.enable()


def test_settings_are_kept_unless_they_are_given():
    defaults = inspect.signature(brokerd.Queue.__init__).parameters
    assert (defaults["order"].default, defaults["max_attempts"].default) == ("fifo", 5)
    brokerd.Queue(3, name="jobs", order="priority", max_attempts=2)
    assert brokerd.Queue(name="jobs").info()["order"] == "priority"
    for field, value in [("order", "fifo"), ("max_attempts", 5)]:
        with pytest.raises(ValueError, match=field):
            brokerd.Queue(name="jobs", **{field: value})


@pytest.mark.parametrize(
    "field, value",
    [("order", "lifo"), ("max_bytes", -1), ("max_attempts", 0), ("ttl", -1), ("name", "")],
)
def test_a_bad_setting_is_named(field, value):
    with pytest.raises(ValueError, match=field):
        brokerd.Queue(**{field: value})
