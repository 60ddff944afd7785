"""The bytes under a view change only through that view, not by a fork, reuse or another reader."""

import ctypes
import os
import resource
import signal
from multiprocessing import Pipe
from pathlib import Path

import brokerd
import numpy as np
import pytest
from support import DEADLINE, MIB, Daemon, assert_drains, finish, in_arena, live_bytes, wait_until

pytestmark = pytest.mark.usefixtures("daemon")

# Within one page, across a few that it shares with its neighbours, and pages of its own.
SIZES = [5000, 40_000, MIB + 1]


def scribble(array):
    """Writes as `torch.from_numpy` lets a program do, whatever the array's flags."""
    ctypes.memset(array.ctypes.data, 9, array.nbytes)


def sevens(size):
    return np.full(size, 7, np.uint8)


def views_of_every_kind(q):
    views = []
    for size in SIZES:
        q.put_many([sevens(size)] * 2)
        with q.claim() as claimed:
            views += [q.get(), claimed, brokerd.get(brokerd.put(sevens(size)))]
    return views


def overwrite_the_arena(q):
    q.put_many([np.full(size, 9, np.uint8) for size in SIZES * 20])


class Child:
    """A fork that says, when asked, which values its arrays hold."""

    def __init__(self, arrays, around_fork=lambda fork: fork()):
        self._ours, theirs = Pipe()

        def look():
            theirs.recv()
            theirs.send({int(end()) for array in arrays for end in (array.min, array.max)})
            os._exit(0)

        self._pid = around_fork(lambda: os.fork() or look())
        theirs.close()

    def values(self):
        self._ours.send("look")
        assert self._ours.poll(DEADLINE)
        values = self._ours.recv()
        assert os.waitpid(self._pid, 0)[1] == 0
        return values


def with_no_free_descriptor(fork):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        return fork()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("pin", ["made", "short of descriptors", "unanswered"])
def test_a_child_never_sees_the_next_messages_of_a_block(pin, default_socket):
    daemon = Daemon(default_socket.with_name("plain.sock"), "256MiB", "--no-supervise")

    def while_paused(fork):
        daemon.process.send_signal(signal.SIGSTOP)
        pid = fork()
        daemon.process.send_signal(signal.SIGCONT)
        return pid

    around = {"short of descriptors": with_no_free_descriptor, "unanswered": while_paused}
    try:
        brokerd.connect(daemon.socket)
        q = brokerd.Queue()
        views = views_of_every_kind(q)
        child = Child(views, around.get(pin, lambda fork: fork()))
        views.clear()
        overwrite_the_arena(q)
        assert child.values() == {7}
    finally:
        daemon.kill()


def test_each_child_keeps_what_an_array_held_at_its_fork():
    q = brokerd.Queue()
    q.put_many([sevens(size) for size in SIZES])
    arrays, children = q.get_many(len(SIZES)), []
    for value in [1, 2, 3]:
        children.append(Child(arrays))
        for array in arrays:
            array[:] = value
    assert [child.values() for child in children] == [{7}, {1}, {2}]
    assert all((array == 3).all() for array in arrays)

    # The parent's pages must show the arena again once their blocks are reused.
    del arrays, array
    assert_drains()
    overwrite_the_arena(q)
    assert all((array == 9).all() for array in q.get_many(60))


def test_a_fork_copies_no_large_array(start):
    def anonymous_mib():
        status = Path("/proc/self/status").read_text()
        return int(status.partition("RssAnon:")[2].split()[0]) // 1024

    q = brokerd.Queue()
    with q.loan(48 * MIB, np.uint8) as loan:
        loan[:] = 7
        del loan
    q.put(sevens(32 * MIB))
    arrays = [q.get(), brokerd.get(brokerd.put(sevens(32 * MIB)))]
    before = anonymous_mib()

    def child():
        assert all(array.min() == array.max() == 7 for array in arrays)
        assert anonymous_mib() < before + 16

    finish(start(child))


def test_a_fork_in_a_loan_keeps_its_bytes_and_the_parent_still_sends_its_own():
    q = brokerd.Queue()
    with q.loan(MIB, np.uint8) as array:
        array[:] = 7
        child = Child([array])
        array[:] = 8
    assert (q.get() == 8).all()
    assert child.values() == {7}


def test_a_child_maps_nothing_of_the_arena_shared(start):
    views = views_of_every_kind(brokerd.Queue())

    def child():
        maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        assert {line[1][3] for line in maps if "brokerd-arena" in line[-2]} == {"p"}
        for view in views:
            scribble(view)

    finish(start(child))
    assert all((view == 7).all() for view in views)


def test_a_child_opens_a_message_that_its_parent_had_not(start):
    q = brokerd.Queue()
    q.put(sevens(MIB))
    claim = q.claim()

    def child():
        assert (claim.item == 7).all()

    finish(start(child))
    claim.ack()


@pytest.mark.parametrize("size", SIZES)
def test_a_write_to_a_stored_object_stays_in_that_view(size):
    ref = brokerd.put(sevens(size))
    for _ in range(3):
        written, other = brokerd.get(ref), brokerd.get(ref)
        assert (written == 7).all() and in_arena(written) and not written.flags.writeable
        scribble(written)
        assert (written == 9).all() and (other == 7).all()


@pytest.mark.parametrize("size", SIZES)
def test_a_write_to_a_claim_or_a_peek_does_not_reach_the_retry(size):
    q = brokerd.Queue()
    q.put({"pixels": sevens(size)})
    scribble(q.peek()[0].item["pixels"])
    claim = q.claim()
    assert in_arena(claim.item["pixels"]) and (claim.item["pixels"] == 7).all()
    scribble(claim.item["pixels"])
    claim.retry()
    assert (q.get()["pixels"] == 7).all()


def test_a_write_in_one_subscription_does_not_reach_another():
    topic = brokerd.Topic("frames")
    first, second = topic.subscribe(), topic.subscribe()
    topic.publish(sevens(MIB))
    written = first.get()
    scribble(written)
    assert in_arena(written) and (second.get() == 7).all()


def test_a_reused_mapping_shows_each_new_message():
    q = brokerd.Queue()
    for number in range(200):
        q.put(np.full(100_000, number, np.uint8))
        with q.claim() as array:
            assert (array == number).all()
            if number % 7 == 0:
                scribble(array[50_000:50_001])
        del array


def test_more_views_than_a_process_may_have_mappings():
    ref = brokerd.put(sevens(5000))
    views = brokerd.get([ref] * 70_000)
    scribble(views[0]), scribble(views[-1])
    assert [view[0] for view in views].count(7) == len(views) - 2


def test_a_task_that_normalizes_its_argument_in_place_changes_no_object():
    torch = pytest.importorskip("torch")
    ref = brokerd.put(np.full(10_000, 255, np.float32))

    @brokerd.remote
    def normalize(pixels):
        import warnings

        with warnings.catch_warnings(action="ignore"):
            return torch.from_numpy(pixels).div_(255).mean().item()

    with brokerd.Workers(1):
        assert [brokerd.get(normalize.remote(ref), timeout=DEADLINE) for _ in "ab"] == [1, 1]
    assert (brokerd.get(ref) == 255).all()


@pytest.mark.parametrize("size", [100, *SIZES])
def test_a_sent_array_keeps_what_was_sent(size):
    q = brokerd.Queue()
    with q.loan(size, np.uint8) as sent:
        sent[:] = 7
    got = q.get()
    got[:] = 9
    assert (sent == 7).all() and (got == 9).all()
    del got
    overwrite_the_arena(q)
    assert (sent == 7).all()


@pytest.mark.parametrize("size", SIZES)
def test_a_write_to_a_sent_array_does_not_reach_the_consumer(size):
    q = brokerd.Queue()
    for _ in range(3):
        with q.loan(size, np.uint8) as sent:
            sent[:] = 7
        assert (sent == 7).all()
        scribble(sent)
        assert (sent == 9).all() and (q.get() == 7).all()
    del sent
    assert_drains()


def test_a_child_keeps_only_what_its_parent_held_at_the_fork(programs):
    parent = programs.start("""
        import os, sys, brokerd, numpy as np
        q = brokerd.Queue()
        q.put_many([np.zeros(1 << 17, np.uint8)] * 2)
        inherited = q.get(), q.peek()[0].item
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        q.purge(), q.put(np.zeros(32 << 20, np.uint8))
        later = q.get()
        os._exit(0)
    """)
    assert parent.wait(DEADLINE) == 0
    wait_until(lambda: 0 < live_bytes() < MIB)
