"""`brokerd.multiprocessing.Pipe`, above all where a message goes through the arena."""

import asyncio
import gc
import itertools
import multiprocessing
import os
import pickle
import random
import select
import signal
import threading
from multiprocessing import resource_sharer
from multiprocessing.connection import Connection, wait

import brokerd
import brokerd.multiprocessing as mp
import numpy as np
import pytest
from support import DEADLINE, MIB, assert_drains, die, finish, in_arena, live_bytes, wait_until

pytestmark = pytest.mark.usefixtures("daemon")

both_kinds = pytest.mark.parametrize("duplex", [True, False], ids=["duplex", "one-way"])


def large(value, size=MIB):
    return np.full(size, value, np.uint8)


def queue_count():
    return brokerd.status()["queues"]


def is_writable(end):
    return bool(select.select([], [end], [], 0)[1])


def echo(end):
    with pytest.raises(EOFError):
        while True:
            end.send(end.recv())


@both_kinds
def test_large_arrays_arrive_in_the_arena_and_in_order_with_small_messages(duplex):
    reader, writer = mp.Pipe(duplex)
    image = large(1).reshape(1024, -1)
    for item in ["first", image, b"bytes", {"image": image.T, "label": np.arange(3)}, np.eye(2)]:
        writer.send(item)
    image[:] = 2

    assert reader.recv() == "first"
    bare, raw, nested, small = (reader.recv() for _ in range(4))
    assert raw == b"bytes" and small.tolist() == [[1, 0], [0, 1]]
    assert nested["label"].tolist() == [0, 1, 2]
    assert in_arena(bare) and in_arena(nested["image"])
    assert bare.shape == (1024, 1024) and (bare == 1).all() and (nested["image"] == 1).all()
    assert all(it.flags.writeable for it in (bare, small, *nested.values()))
    assert isinstance(reader, Connection) and not reader.poll()


@pytest.mark.parametrize("size", [0, 100, MIB])
def test_the_object_and_bytes_forms_can_be_mixed(size):
    reader, writer = mp.Pipe()
    data = os.urandom(size)
    for item in (data, np.frombuffer(data, np.uint8), [np.frombuffer(data, np.uint8)]):
        writer.send(item)
        assert np.array_equal(pickle.loads(reader.recv_bytes()), item)
        writer.send_bytes(pickle.dumps(item))
        assert np.array_equal(reader.recv(), item)

    writer.send_bytes(bytearray(b"ab" + data), 2)
    buffer = bytearray(size + 1)
    assert reader.recv_bytes_into(buffer, 1) == size and buffer[1:] == data
    writer.send_bytes(data)
    assert reader.recv_bytes(size) == data
    writer.send_bytes(data + b"!")
    with pytest.raises(OSError, match="bad message length"):
        reader.recv_bytes(size)


def test_an_object_that_cannot_be_pickled_or_unpickled_leaves_the_pipe_usable():
    class Unreadable:
        def __reduce__(self):
            return int, ("no number",)

    reader, writer = mp.Pipe()
    with pytest.raises(TypeError):
        writer.send([large(0), threading.Lock()])
    writer.send([large(1), Unreadable()])
    writer.send(large(2))
    with pytest.raises(ValueError, match="no number"):
        reader.recv()
    assert reader.recv()[0] == 2


def send_and_die(end):
    for value in range(3):
        end.send(large(value))
    die()


def keep_open(end, release):
    release.recv()


@both_kinds
def test_the_end_comes_after_the_last_message_and_the_last_process(duplex, context, start):
    reader, writer = mp.Pipe(duplex)
    release, releaser = mp.Pipe(False)
    keeper = start(keep_open, writer, release, context=context)
    sender = start(send_and_die, writer, context=context)
    writer.close()
    sender.join(DEADLINE)

    assert [reader.recv()[-1] for _ in range(3)] == [0, 1, 2]
    assert not reader.poll()
    releaser.send(None)
    finish(keeper)
    assert reader.poll()
    with pytest.raises(EOFError):
        reader.recv()


@both_kinds
def test_a_sender_is_held_back_and_then_told_that_its_reader_was_killed(duplex, start):
    reader, writer = mp.Pipe(duplex)
    idler = start(signal.pause)
    reader.close()
    sent, errors = [], []

    def send():
        try:
            while True:
                sent.append(writer.send(large(0)))
        except ConnectionError as error:
            errors.append(error)

    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    wait_until(lambda: len(sent) >= 6 and not is_writable(writer))
    idler.kill()
    sender.join(DEADLINE)
    assert errors and len(sent) <= 10
    for item in ("small", large(0)):
        with pytest.raises(BrokenPipeError):
            writer.send(item)
    wait_until(lambda: writer._shared.outgoing.queue.empty())


@both_kinds
def test_as_many_small_messages_fit_as_in_a_standard_pipe(duplex):
    def capacity(pipe, item):
        _reader, writer = pipe
        os.set_blocking(writer.fileno(), False)
        count = 0
        with pytest.raises(BlockingIOError):
            while True:
                writer.send(item)
                count += 1
        return count

    for item in (1, "x" * 1000, {"key": [1.0, None]}):
        assert capacity(mp.Pipe(duplex), item) >= capacity(multiprocessing.Pipe(duplex), item)
    # An array is aligned to 64 bytes in its message.
    longer = capacity(multiprocessing.Pipe(duplex), np.zeros(32 + 64, np.uint8))
    assert capacity(mp.Pipe(duplex), np.zeros(32, np.uint8)) >= longer


@pytest.mark.arena("8MiB")
def test_what_the_arena_has_no_room_for_goes_through_the_kernel(start):
    ours, theirs = mp.Pipe()
    start(echo, theirs)
    ours.send(large(3, 12 * MIB))
    assert (ours.recv() == large(3, 12 * MIB)).all()

    hoard = [brokerd.put(large(0)) for _ in range(5)]
    ours.send({"image": large(4, 4 * MIB)})
    assert (ours.recv()["image"] == 4).all() and len(hoard) == 5


def test_a_pipe_outlives_its_daemon(daemon):
    reader, writer = mp.Pipe()
    daemon.kill()
    with pytest.raises(brokerd.Disconnected):
        brokerd.status()
    sender = threading.Thread(target=writer.send, args=[large(5)], daemon=True)
    sender.start()
    assert (reader.recv() == 5).all()


def test_the_descriptor_is_readable_just_while_a_message_waits():
    (reader, writer), (idle, _other) = mp.Pipe(), mp.Pipe(False)
    for item in ("small", large(1)):
        assert wait([idle, reader], 0) == []
        writer.send(item)
        writer.send(item)
        for _ in range(2):
            assert wait([idle, reader], 0) == [reader]
            reader.recv()

    async def receive():
        loop = asyncio.get_running_loop()
        received = loop.create_future()
        loop.add_reader(reader, lambda: received.set_result(reader.recv()))
        loop.call_soon(writer.send, large(7))
        return await asyncio.wait_for(received, DEADLINE)

    assert asyncio.run(receive())[0] == 7


def read_from_sent_end(carrier):
    end, results = carrier.recv() if isinstance(carrier, Connection) else carrier.get()
    results.put(int(end.recv().sum()))
    with pytest.raises(EOFError):
        end.recv()


@pytest.mark.parametrize("carrier", ["pipe", "queue", "standard pipe"])
def test_an_end_with_unread_messages_can_be_sent_and_then_closed(carrier, start):
    if carrier == "queue":
        there = mp.Queue()
        send = there.put
    else:
        there, here = (mp if carrier == "pipe" else multiprocessing).Pipe()
        send = here.send
    results, go = mp.Queue(), multiprocessing.Event()
    child = start(lambda: go.wait() and read_from_sent_end(there))

    reader, writer = mp.Pipe(False)
    writer.send(large(1))
    send((reader, results))
    reader.close()
    writer.close()
    go.set()
    assert results.get(timeout=DEADLINE) == MIB
    finish(child)
    resource_sharer.stop(DEADLINE)


def test_an_end_in_a_pickle_that_has_failed_is_not_kept_open():
    with mp.Pool(1) as pool:
        reader, writer = mp.Pipe(False)
        with pytest.raises(TypeError):
            mp.Queue().put([writer, threading.Lock()])
        # The lambda makes the pool pickle these arguments a second time, by value.
        pool.apply(send_result, [writer, lambda: "word"])
        writer.close()
        assert reader.recv() == "word" and reader.poll(DEADLINE)
        with pytest.raises(EOFError):
            reader.recv()
    resource_sharer.stop(DEADLINE)


def send_result(end, function):
    with end:
        end.send(function())


def test_a_message_holds_the_queue_in_it():
    reader, writer = mp.Pipe()
    jobs = mp.Queue()
    jobs.put("job")
    writer.send(jobs)
    jobs.close()
    assert reader.recv().get(timeout=DEADLINE) == "job"


def test_a_sender_that_is_killed_in_a_send_costs_no_other_message(start):
    reader, writer = mp.Pipe(False)
    # Small frames fill the pipe, so that the child has queued its array and cannot say so.
    while is_writable(writer):
        writer.send_bytes(bytes(4092))
    victim = start(writer.send, large(1))
    wait_until(lambda: live_bytes() >= MIB and not writer._shared.outgoing.queue.empty())
    victim.kill()
    victim.join(DEADLINE)
    while reader.poll():
        assert reader.recv_bytes() == bytes(4092)
    writer.send(large(2))
    assert reader.recv()[0] == 2 and not reader.poll()


def test_a_waiting_reader_gets_messages_of_all_sizes_once_and_in_order(context, start):
    ours, theirs = mp.Pipe()
    start(echo, theirs, context=context)
    sizes, number = random.Random(0), itertools.count()
    for _ in range(1500):
        # Those that can be handed over race with those that the kernel and the daemon carry.
        lengths = sizes.choices([0, 70, 4030, 5000, 40_000], [9, 9, 3, 3, 1], k=sizes.randint(1, 3))
        burst = [(next(number), os.urandom(length)) for length in lengths]
        for message in burst:
            ours.send(message)
        assert [ours.recv() for _ in burst] == burst


def test_a_reader_that_was_killed_while_it_waited_is_handed_nothing(start):
    ours, theirs = mp.Pipe()
    for number in range(10):
        victim = start(echo, theirs)
        for _ in range(100):
            ours.send(None)
            ours.recv()
        victim.kill()
        victim.join(DEADLINE)
        ours.send(number)
        assert theirs.poll() and theirs.recv() == number


def answer_all(ends):
    for number, end in enumerate(ends):
        end.send(end.recv() + number)


def test_a_child_can_be_given_as_many_ends_as_standard_ones(context, start):
    descriptors = len(os.listdir("/proc/self/fd"))
    ours, theirs = zip(*(mp.Pipe() for _ in range(200)), strict=True)
    assert len(os.listdir("/proc/self/fd")) - descriptors <= 404
    child = start(answer_all, theirs, context=context)
    for number, end in enumerate(ours):
        end.send(1000)
        assert end.recv() == 1000 + number
    finish(child)


def test_closed_and_dropped_pipes_leave_nothing_behind():
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    for duplex in (True, False):
        closed, dropped = mp.Pipe(duplex), mp.Pipe(duplex)
        for reader, writer in (closed, dropped):
            writer.send(large(0))
            writer.send(large(1))
            reader.recv()
        for end in closed:
            end.close()
        del dropped, reader, writer
    wait_until(lambda: queue_count() == 0)
    assert_drains()
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_ctrl_c_ends_a_wait_and_loses_nothing(programs):
    program = programs.start("""
        import brokerd.multiprocessing as mp

        reader, writer = mp.Pipe()
        try:
            print("waiting")
            reader.recv()
        except KeyboardInterrupt:
            writer.send(bytes(100_000))
            print(len(reader.recv()))
    """)
    assert program.stdout.readline() == "waiting\n"
    program.send_signal(signal.SIGINT)
    assert programs.output_of(program) == "100000"


def test_a_forked_child_reads_what_its_parent_sent_before_it_died(programs, monkeypatch):
    monkeypatch.delenv("BROKERD_SOCKET")
    program = programs.start("""
        import os, select
        import brokerd.multiprocessing as mp

        reader, writer = mp.Pipe(False)
        if os.fork():
            writer.send(bytes(1 << 20))
            os._exit(0)
        writer.close()
        hang_up = select.poll()
        hang_up.register(reader, select.POLLHUP)
        hang_up.poll()
        print(len(reader.recv()))
    """)
    assert programs.output_of(program) == str(MIB)
