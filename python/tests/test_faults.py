"""Signals, forks, deaths and consumers that never let go."""

import asyncio
import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import brokerd
import brokerd.aio
import numpy as np
import pytest
from support import DEADLINE, MIB, assert_drains, finish, in_arena, live_bytes, wait_until

pytestmark = pytest.mark.usefixtures("daemon")


def is_asleep(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "S"


@pytest.mark.arena("16MiB")
@pytest.mark.parametrize(
    "wait",
    [
        "empty.get()",
        "empty.claim()",
        "empty.get_many(5, exact=True)",
        "brokerd.get_any([empty])",
        "full.put(1)",
        "full.put_many([1, 2])",
        "full.join()",
        "empty.put(bytes(10 << 20))",
        "threading.Thread(target=empty.claim, daemon=True).start(); full.join()",
    ],
)
def test_ctrl_c_interrupts_a_wait(wait, programs):
    source = f"""
        import threading, brokerd
        empty, full = brokerd.Queue(name="empty"), brokerd.Queue(1, name="full")
        full.put(bytes(10 << 20))
        try:
            print("waiting")
            {wait}
        except KeyboardInterrupt:
            full.get()
            full.put("works")
            print(full.get(), full.qsize(), empty.qsize())
    """
    program = programs.start(source)
    assert program.stdout.readline() == "waiting\n"
    wait_until(lambda: is_asleep(program.pid))
    program.send_signal(signal.SIGINT)
    assert programs.output_of(program) == "works 0 0"


def test_an_interrupted_get_leaves_the_item_that_came_with_the_signal(programs):
    q = brokerd.Queue(name="jobs")
    source = """
        import brokerd
        q = brokerd.Queue(name="jobs")
        try:
            q.get()
        except KeyboardInterrupt:
            print(q.get_nowait())
    """
    program = programs.start(source)
    wait_until(lambda: q.info()["waiting_consumers"] == 1 and is_asleep(program.pid))
    program.send_signal(signal.SIGSTOP)
    os.waitpid(program.pid, os.WUNTRACED)
    q.put("item")
    program.send_signal(signal.SIGINT)
    program.send_signal(signal.SIGCONT)
    assert programs.output_of(program) == "item"


def test_a_handler_that_returns_does_not_end_the_wait():
    q = brokerd.Queue()
    previous = signal.signal(signal.SIGUSR1, lambda *_: q.put("from the handler"))
    try:
        threading.Timer(0.01, signal.raise_signal, [signal.SIGUSR1]).start()
        assert q.get(timeout=DEADLINE) == "from the handler"
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_program_exits_cleanly_while_its_threads_use_a_queue(programs):
    source = """
        import threading, time, brokerd

        class Slow:
            def __reduce__(self):
                time.sleep(0.001)
                return time.sleep, (0.001,)

        def churn():
            while True:
                busy.put(Slow())
                busy.get()
                started.set()

        busy, started = brokerd.Queue(), threading.Event()
        for target in [churn, churn, brokerd.Queue().get]:
            threading.Thread(target=target, daemon=True).start()
        started.wait()
    """
    programs.run(source)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_while_other_threads_are_inside_the_client(start):
    busy, results = brokerd.Queue(8), brokerd.Queue()

    def produce():
        with pytest.raises(brokerd.ShutDown):
            while True:
                busy.put(np.ones(100_000))
                brokerd.Queue().qsize()

    with ThreadPoolExecutor(2) as pool:
        threads = [pool.submit(produce), pool.submit(lambda: all(a.all() for a in busy))]
        try:
            for number in range(20):
                finish(start(lambda n: results.put((n, busy.get().all())), number))
        finally:
            busy.shutdown()
        assert [thread.result() for thread in threads] == [None, True]
    assert results.get_many(99) == [(number, True) for number in range(20)]


def test_a_childs_exit_frees_nothing_of_its_parents(start):
    q = brokerd.Queue()
    q.put_many([np.full(MIB, 7, np.uint8), "job"])
    held = {"array": q.get(), "claim": q.claim()}

    def scribble_and_drop():
        held["array"][:] = 0
        held.clear()
        q.close()
        brokerd.disconnect()

    finish(start(scribble_and_drop))
    wait_until(lambda: brokerd.status()["clients"] == 1)
    q.put(np.zeros(MIB, np.uint8))
    assert (held["array"] == 7).all() and live_bytes() >= 2 * MIB
    assert (q.qsize(), q.info()["in_flight"]) == (1, 1)
    held["claim"].ack()


def test_a_childs_view_outlives_its_parents(start):
    q, go = brokerd.Queue(), brokerd.Queue()
    q.put(np.full(MIB, 7, np.uint8))
    held = [q.get()]
    child = start(lambda: (go.get(), go.put(bool((held[0] == 7).all()))))
    held.clear()
    for _ in range(5):
        q.put(np.zeros(MIB, np.uint8))
        q.get()
    go.put("look")
    finish(child)
    assert go.get() is True
    assert_drains()


def test_a_parents_death_is_noticed_while_its_child_lives(programs):
    q = brokerd.Queue(name="jobs")
    q.put("job")
    source = """
        import os, sys, brokerd
        claim = brokerd.Queue(name="jobs").claim()
        if os.fork() == 0:
            print("forked")
        print(sys.stdin.readline(), end="")
    """
    parent = programs.start(source)
    assert parent.stdout.readline() == "forked\n"
    parent.kill()
    assert q.claim(DEADLINE).attempt == 2
    assert parent.communicate("the child lives")[0] == "the child lives"


def produce_numbered(q, count, size):
    for number in range(count):
        q.put(np.full(size, number % 256, np.uint8))
    q.shutdown()


@pytest.mark.arena("16MiB")
@pytest.mark.parametrize("size", [20_000, MIB, 9 * MIB])
def test_a_consumer_that_keeps_everything_finishes(size, start):
    def resources():
        mappings = Path("/proc/self/maps").read_text().count("memfd:")
        return len(os.listdir("/proc/self/fd")), mappings

    q, count = brokerd.Queue(), 100 * MIB // size
    producer = start(produce_numbered, q, count, size)
    gc.collect()  # Earlier tests' connections would otherwise go in mid-count.
    before, kept = resources(), list(q)
    assert all(now <= then for now, then in zip(resources(), before, strict=True))
    finish(producer)
    assert [array[-1] for array in kept] == [number % 256 for number in range(count)]
    assert all(array.flags.writeable for array in kept)


@pytest.mark.arena("16MiB")
def test_many_consumers_that_keep_everything_finish(start):
    q, counts, done = brokerd.Queue(), brokerd.Queue(), brokerd.Queue()

    def keep():
        kept = []
        while True:
            try:
                with q.claim() as array:
                    kept.append(array)
            except brokerd.ShutDown:
                counts.put(len(kept))
                return list(done)

    consumers = [start(keep) for _ in range(8)]
    wait_until(lambda: q.info()["waiting_consumers"] == 8)
    finish(start(produce_numbered, q, 100, MIB))
    assert sum(counts.get_many(8, exact=True)) == 100
    done.shutdown()
    finish(*consumers)


@pytest.mark.arena("16MiB")
def test_a_backlog_does_not_make_a_tidy_consumer_copy(start):
    q = brokerd.Queue()
    start(produce_numbered, q, 50, MIB)
    wait_until(lambda: brokerd.status()["arena"]["waiting"] == 1)
    assert all(in_arena(array) for array in q)


class Later:
    pass


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_an_item_that_fails_to_unpickle_raises_and_is_freed():
    q = brokerd.Queue()
    q.put_many([(np.ones(MIB), Unreadable()), "next"])
    with pytest.raises(ValueError, match="not a number") as kept:
        q.get()
    assert q.get() == "next"
    assert_drains()
    assert kept.tb is not None


@pytest.mark.parametrize("size", [1, MIB])
@pytest.mark.parametrize(
    "get",
    [
        lambda q: q.get(),
        lambda q: q.get_many(2),
        lambda q: q.get_message().item,
        lambda q: brokerd.get_any([q]),
        lambda q: asyncio.run(brokerd.aio.Queue.wrap(q).get()),
    ],
)
def test_an_item_whose_class_is_missing_can_be_requeued_whole(get, size, monkeypatch):
    q = brokerd.Queue(name="jobs")
    q.put((Later(), np.arange(size), brokerd.put("inside")), headers={"user": "ada"})
    with monkeypatch.context() as missing, pytest.raises(AttributeError, match=r"jobs\.dead"):
        missing.delitem(globals(), "Later")
        get(q)
    assert q.requeue() == 1
    message = q.get_message(timeout=0)
    later, array, ref = message.item
    assert type(later) is Later and brokerd.get(ref) == "inside"
    assert (array == np.arange(size)).all() and message.headers == {"user": "ada"}


def test_a_message_does_not_keep_its_subscription_alive():
    topic = brokerd.Topic("news")
    with topic.subscribe(maxsize=1) as subscription:
        topic.publish(1)
        message = subscription.get_message()
    for _ in range(3):
        topic.publish(2, timeout=DEADLINE)
    assert message.item == 1


def test_an_unreadable_item_takes_no_others_with_it():
    q = brokerd.Queue(max_attempts=1)
    q.put_many([1, Unreadable(), 2, Unreadable()])
    with pytest.raises(ValueError, match="not a number") as failure:
        q.get_many(3)
    assert failure.value.items == [1, 2]
    with pytest.raises(ValueError, match="not a number"), q.claim():
        pass
    assert "not a number" in q.dead_letters().get_message().headers["brokerd-reason"]


def test_a_dead_daemon_raises_and_connect_revives_named_things(daemon):
    named, anonymous, topic = brokerd.Queue(3, name="jobs"), brokerd.Queue(), brokerd.Topic("news")
    subscription = topic.subscribe()
    named.put(np.ones(MIB))
    array = named.get()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(anonymous.get)
        wait_until(lambda: anonymous.info()["waiting_consumers"] == 1)
        daemon.kill()
        assert isinstance(waiting.exception(DEADLINE), brokerd.Disconnected)
    for call in [named.qsize, lambda: named.put(1), brokerd.Queue, brokerd.status, brokerd.connect]:
        with pytest.raises(brokerd.Disconnected):
            call()

    daemon.start()
    brokerd.connect()
    named.put("again")
    assert (brokerd.Queue(name="jobs").get(), named.maxsize) == ("again", 3)
    assert subscription.empty()
    topic.publish("again")
    assert subscription.get() == "again" and array.all()
    with pytest.raises(brokerd.Disconnected):
        anonymous.put(1)


def test_disconnect_retries_claims_and_leaves_arrays_valid():
    q = brokerd.Queue(name="jobs")
    q.put(np.ones(MIB))
    claim = q.claim()
    array = claim.item
    brokerd.disconnect()
    with pytest.raises(brokerd.Disconnected):
        q.get()
    brokerd.connect()
    q.get(timeout=DEADLINE)[:] = 0
    assert array.all()


def test_daemon_threads_that_wake_as_the_program_ends_do_not_abort_it(programs):
    source = """
        import brokerd, sys, threading, time

        sys.setswitchinterval(1e-6)
        q = brokerd.Queue()
        for _ in range(30):
            threading.Thread(target=q.get, daemon=True).start()
            time.sleep(0.002)
        # About now, they ask whether they are the main thread.
        end = time.monotonic() + 0.12
        while time.monotonic() < end:
            pass
        print("done")
    """
    for _ in range(5):
        assert programs.run(source).strip() == "done"
