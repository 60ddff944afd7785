"""Many threads on the same objects. On free-threaded Python they really run at once."""

import contextlib
import itertools
import sys
import sysconfig
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import brokerd
import numpy as np
import pytest
from support import DEADLINE, assert_drains

pytestmark = pytest.mark.usefixtures("daemon")

THREADS = 16


def at_once(*jobs):
    """The results of these, which start together."""
    barrier = threading.Barrier(len(jobs), timeout=DEADLINE)
    with ThreadPoolExecutor(len(jobs)) as threads:
        return list(threads.map(lambda job: (barrier.wait(), job())[1], jobs))


def in_each_thread(job):
    return at_once(*(lambda number=number: job(number) for number in range(THREADS)))


def test_the_package_leaves_the_gil_as_the_interpreter_has_it(programs):
    source = """
        import brokerd, brokerd.aio, brokerd.compat, sys
        probe = lambda: getattr(sys, "_is_gil_enabled", lambda: True)()
        print(brokerd.get(brokerd.remote(probe).remote()), probe())
    """
    has_gil = not sysconfig.get_config_var("Py_GIL_DISABLED")
    assert programs.run(source) == f"{has_gil} {has_gil}"


@pytest.mark.parametrize("size", [1, 1 << 13])
def test_every_item_arrives_once_whole_and_in_its_producer_s_order(size):
    q, count = brokerd.Queue(64), 200

    def produce(number):
        for index in range(count):
            q.put((number, index, np.full(size, index)))

    def consume(number):
        got = []
        for _ in range(count):
            take = q.claim(DEADLINE) if number % 4 == 1 else contextlib.nullcontext(q.get())
            with take as (source, index, array):
                assert (array == index).all()
                got.append((source, index))
        return got

    rows = in_each_thread(lambda number: consume(number) if number % 2 else produce(number))[1::2]
    expected = list(itertools.product(range(0, THREADS, 2), range(count)))
    assert sorted(itertools.chain(*rows)) == expected
    for row in rows:
        assert sorted(row, key=lambda it: it[0]) == sorted(row)
    assert_drains()


class Slow:
    def __reduce__(self):
        return wake_up, ()


def wake_up():
    time.sleep(0.01)
    return Slow()


def test_threads_share_the_one_item_of_a_message():
    q = brokerd.Queue()
    q.put(Slow())
    message = q.get_message()
    assert len(set(in_each_thread(lambda _: message.item))) == 1


def test_extending_a_claim_never_hinders_its_acknowledgement():
    def extend(claim):
        with contextlib.suppress(ValueError, brokerd.ClaimExpired):
            for _ in range(5):
                claim.extend(DEADLINE)

    q = brokerd.Queue()
    for _ in range(50):
        q.put(b"")
        claim = q.claim()
        at_once(*[lambda claim=claim: extend(claim)] * 3, claim.ack)
    q.join(DEADLINE)


def test_each_answer_on_a_channel_has_its_request_s_id(start):
    answers, count = [], 100
    start(lambda: brokerd.Server("echo", lambda request: request, concurrency=4).run())
    with brokerd.Channel(lambda *answer: answers.append(answer), ends=True) as channel:
        in_each_thread(
            lambda number: [
                channel.send("echo", (number, it), request_id=(number, it), handler_wait=DEADLINE)
                for it in range(count)
            ]
        )
    assert len(answers) == 2 * THREADS * count
    assert all(not error and (it.is_end or it.request_id == it.value) for it, error in answers)


def test_threads_submit_tasks_while_their_globals_change():
    seen = [0] * THREADS
    read = brokerd.remote(lambda number: seen[number])

    def submit(number):
        for step in range(1, 10):
            seen[number] = step
            assert brokerd.get(read.remote(number), DEADLINE) == step
            assert brokerd.get(brokerd.put(step)) == step

    with brokerd.Workers(2):
        in_each_thread(submit)


def test_threads_share_an_executor():
    with brokerd.Executor(2) as executor:
        executor.submit(abs, 0).result()
        sums = in_each_thread(lambda number: sum(executor.map(abs, [-number] * 50)))
    assert sums == [50 * number for number in range(THREADS)]


@pytest.fixture(autouse=True)
def frequent_switches():
    """Where there is a GIL, this has it change hands in more places."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)
