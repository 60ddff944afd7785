"""Handlers that drain, load and replace each other."""

import asyncio
import os
import signal
import sys
import threading
import time

import brokerd
import pytest
from support import DEADLINE, finish, wait_until
from test_calls import count_to, count_to_async, info, serving

pytestmark = pytest.mark.usefixtures("daemon")

COMMAND = "from brokerd.__main__ import main; main()"
LONG = 10 * DEADLINE

HANDLERS = """
import asyncio, os, sys, threading, time, brokerd

def count(n):
    for i in range(n):
        yield os.getpid(), i

async def count_async(n):
    for pair in count(n):
        yield pair

def stuck(_):
    yield "begun"
    print("stuck")
    time.sleep(600)
"""


@pytest.fixture
def command(programs, tmp_path):
    (tmp_path / "handlers.py").write_text(HANDLERS)

    def command(handler, *options):
        process = programs.start(COMMAND, "serve", f"handlers:{handler}", "--name", "s", *options)
        assert process.stderr.readline() == "serving 's'\n"
        return process

    return command


def running(handler, **options):
    server = brokerd.Server("s", handler, **options)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    return server, thread


def has_ended(thread):
    thread.join(DEADLINE)
    return not thread.is_alive()


def paused(n=10, **options):
    """A stream that has begun, and cannot end until it is read."""
    stream = brokerd.stream("s", n, max_items=2, **{"handler_wait": DEADLINE} | options)
    assert stream.poll(DEADLINE)
    return stream


@pytest.mark.parametrize("concurrency", [1, 3])
@pytest.mark.parametrize("handler", [count_to, count_to_async])
def test_a_drain_finishes_paused_streams_and_leaves_new_requests_to_others(handler, concurrency):
    server, thread = running(handler, concurrency=concurrency)
    streams, cancelled = [paused(), paused()], paused()
    server.drain(LONG)
    waiting = brokerd.stream("s", "new", handler_wait=DEADLINE)
    assert all(list(stream) == list(range(10)) for stream in streams)
    assert thread.is_alive() and (info()["handlers"], info()["backlog"]) == (0, 1)
    cancelled.cancel()
    assert has_ended(thread)
    with serving(str.upper):
        assert list(waiting) == ["NEW"]


def busy(_):
    while True:
        time.sleep(0.001)
        yield


async def waits_for_ever(_):
    yield
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("handler", "max_items"), [(count_to, 2), (busy, 10**6), (waits_for_ever, 2)]
)
def test_what_outlasts_the_grace_period_is_lost(handler, max_items):
    server, thread = running(handler, grace=0.05)
    stream = brokerd.stream("s", 10, max_items=max_items)
    next(stream)
    server.drain()
    assert has_ended(thread)
    with pytest.raises(brokerd.WorkerLost):
        list(stream)


def test_a_draining_handler_keeps_its_open_sequences_until_they_end():
    server, thread = running(lambda _: "old")
    brokerd.call("s", 0, sequence_id="a", sequence_start=True)
    server.drain(LONG)
    others = [brokerd.stream("s", 0), brokerd.stream("s", 0, sequence_id="b", sequence_start=True)]
    assert brokerd.call("s", 0, sequence_id="a") == "old"
    with serving(lambda _: "new", replace=False):
        assert [list(stream) for stream in others] == [["new"]] * 2
        assert brokerd.call("s", 0, sequence_id="a", sequence_end=True) == "old"
        assert has_ended(thread)


def test_a_running_batch_admits_nothing_once_it_drains():
    gate, admitted = threading.Event(), []

    def handler(_):
        yield 0, "begun"
        gate.wait(DEADLINE)
        admitted.append(brokerd.admit())
        yield 0, "done"

    server, thread = running(handler, batch_size=2)
    stream = paused()
    server.drain(LONG)
    _waiting = brokerd.stream("s", None, handler_wait=DEADLINE)
    gate.set()
    assert list(stream) == ["begun", "done"] and has_ended(thread) and admitted == [{}]


def test_replacing_handlers_one_by_one_fails_no_call(command):
    stop, pids, failures = threading.Event(), set(), []

    def call(name):
        try:
            while not stop.is_set():
                for step in range(3):
                    place = {"sequence_start": step == 0, "sequence_end": step == 2}
                    options = {"sequence_id": name, **place} if name else {}
                    responses = list(brokerd.stream("s", 20, max_items=2, **options))
                    assert [i for _, i in responses] == list(range(20))
                    pids.add(responses[0][0])
        except Exception as error:
            failures.append(error)

    old = command("count")
    callers = [threading.Thread(target=call, args=[name]) for name in (None, None, "a", "b")]
    for caller in callers:
        caller.start()
    try:
        for handler, number in [("count_async", signal.SIGTERM), ("count", signal.SIGINT)]:
            new = command(handler)
            old.send_signal(number)
            assert old.communicate(timeout=DEADLINE) == ("", "") and old.returncode == 0
            wait_until(lambda pid=new.pid: failures or pid in pids)
            old = new
    finally:
        stop.set()
        for caller in callers:
            caller.join(DEADLINE)
    assert failures == []


def test_a_second_signal_or_the_grace_period_ends_a_handler_that_is_stuck(command):
    patient = command("stuck", "--grace", LONG)
    streams = [paused()]
    hasty = command("stuck", "--grace", 0)
    streams.append(paused())
    for process in (patient, hasty):
        assert process.stdout.readline() == "stuck\n"
        process.terminate()
    wait_until(lambda: info()["handlers"] == 0)
    patient.send_signal(signal.SIGINT)
    assert (patient.wait(DEADLINE), hasty.wait(DEADLINE)) == (-signal.SIGINT, 128 + signal.SIGTERM)
    for stream in streams:
        with pytest.raises(brokerd.WorkerLost):
            list(stream)


@pytest.mark.parametrize(
    "main",
    [
        "brokerd.serve('s', count_async)",
        "asyncio.run(brokerd.aio.serve('s', count))",
        "async def main():\n"
        "    tasks = [asyncio.create_task(brokerd.aio.serve(it, count_async)) for it in 'st']\n"
        "    await asyncio.Event().wait()\n"
        "asyncio.run(main())",
        "threading.Thread(target=brokerd.Server('s', count).run, daemon=True).start()\n"
        "brokerd.serve('other', abs)",
    ],
)
def test_sigterm_drains_a_program_s_servers(main, programs):
    program = programs.start(HANDLERS + main)
    stream = paused()
    if "other" in main:
        brokerd.call("other", 1)
    program.terminate()
    wait_until(lambda: info()["handlers"] == 0)
    assert [i for _, i in stream] == list(range(10))
    assert programs.output_of(program) == ""


def test_sigterm_is_left_to_a_program_that_handles_it_and_still_kills_a_handler_s_child(start):
    def handler(_):
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def with_its_own():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        brokerd.serve("own", abs)

    forking, own = start(brokerd.serve, "s", handler), start(with_its_own)
    assert brokerd.call("s", None, handler_wait=DEADLINE) == -signal.SIGTERM
    brokerd.call("own", 1, handler_wait=DEADLINE)
    for process in (forking, own):
        process.terminate()
    finish(forking)
    own.join(DEADLINE)
    assert own.exitcode == 7


def test_requests_wait_for_a_handler_that_is_loading():
    with brokerd.loading("s"):
        stream = brokerd.stream("s", -1, handler_wait=0)
        assert not stream.poll(0.05)
        assert (info()["handlers"], info()["loading"]) == (0, 1)
        with serving(abs, about="ready"):
            assert list(stream) == [1] and (info()["handlers"], info()["loading"]) == (1, 0)
            with brokerd.loading("s"):
                assert info()["about"] == "ready" and brokerd.call("s", -2) == 2
    with pytest.raises(KeyError), brokerd.loading("s"):
        stream = brokerd.stream("s", -1, handler_wait=0)
        raise KeyError
    with pytest.raises(brokerd.NoHandler):
        next(stream)


def test_the_command_is_loading_while_it_imports_its_module(programs, tmp_path):
    (tmp_path / "slow.py").write_text("print('importing'); input(); s = abs")
    process = programs.start(COMMAND, "serve", "slow:s")
    assert process.stdout.readline() == "importing\n"
    stream = brokerd.stream("s", -1, handler_wait=0)
    assert not stream.poll(0.05)
    print(file=process.stdin, flush=True)
    assert list(stream) == [1]


CELL = """
import threading, brokerd

def handler(n):
    yield from [{version}] * n

server = brokerd.Server("s", {served})
threads.append(threading.Thread(target=server.run, daemon=True))
threads[-1].start()
"""


@pytest.mark.parametrize(
    ("is_shell", "served"), [(True, "lambda n: handler(n)"), (False, "handler")]
)
def test_running_a_cell_again_replaces_its_server(is_shell, served, monkeypatch):
    if is_shell:
        # IPython and Jupyter set this too.
        monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    names = {"__name__": "__main__", "threads": []}
    exec(CELL.format(version=1, served=served), names)
    stream = paused()
    # On another line, a lambda is not known to be the same one.
    exec("\n" + CELL.format(version=2, served=served), names)
    try:
        assert info()["handlers"] == 1 and [brokerd.call("s", 1) for _ in range(4)] == [2] * 4
        assert list(stream) == [1] * 10
    finally:
        names["server"].stop()
    assert all(map(has_ended, names["threads"]))


def test_a_program_s_servers_work_side_by_side_unless_one_replaces_them():
    def server(number, **options):
        return brokerd.Server("s", lambda _: number, **options)

    servers = [server(1), server(2), brokerd.Server("s", lambda _: 3), brokerd.Server("t", abs)]
    assert info()["handlers"] == 3
    servers.append(server(4, replace=True))
    assert [it["handlers"] for it in brokerd.status()["services"]] == [1, 1]
    for it in servers:
        it.stop()


def test_a_bad_grace_period_is_refused():
    with pytest.raises(ValueError, match=r"grace must be 0 or more seconds, not -1"):
        brokerd.Server("s", abs, grace=-1)
    with pytest.raises(ValueError, match=r"grace must be 0 or more seconds, not 'soon'"):
        brokerd.Server("s", abs).drain("soon")
