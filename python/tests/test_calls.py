import contextlib
import itertools
import os
import queue
import signal
import sys
import threading
import time
import traceback

import brokerd
import numpy as np
import pytest
from support import DEADLINE, MIB, assert_drains, die, finish, in_arena, live_bytes, wait_until

pytestmark = pytest.mark.usefixtures("daemon")


@contextlib.contextmanager
def serving(handler, **options):
    """Serves "s" from a thread of this process."""
    server = brokerd.Server("s", handler, **options)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        yield server
    finally:
        server.stop()
        thread.join(DEADLINE)
    assert not thread.is_alive()


def info():
    return brokerd.Service("s").info()


def count_to(n):
    yield from range(n)


async def count_to_async(n):
    for i in range(n):
        yield i


def endless(size, closed=None):
    try:
        while True:
            yield np.zeros(size, np.uint8)
    finally:
        if closed is not None:
            closed.put("closed")


@pytest.mark.parametrize("handler", [count_to, count_to_async, lambda n: iter(range(n))])
def test_responses_come_in_order_and_a_call_needs_exactly_one(handler):
    with serving(handler):
        streams = {n: brokerd.stream("s", n) for n in (0, 1, 2000)}
        assert all(list(stream) == list(range(n)) for n, stream in reversed(streams.items()))
        with pytest.raises(brokerd.BrokerError, match="no response"):
            brokerd.call("s", 0)
        with pytest.raises(brokerd.BrokerError, match="several responses"):
            brokerd.call("s", 1000)
        assert brokerd.call("s", 1) == 0


def double(request):
    request["x"] *= 2
    return {"y": request["x"], "zero copy": in_arena(request["x"]), "pid": os.getpid()}


def test_named_arrays_travel_without_a_copy_through_a_private_service(context, start):
    service = brokerd.Service()
    handler = start(brokerd.serve, service, double, context=context)
    response = brokerd.call(service, {"x": np.arange(100_000)}, handler_wait=DEADLINE)
    assert response["zero copy"] and response["pid"] == handler.pid
    assert in_arena(response["y"]) and (response["y"] == 2 * np.arange(100_000)).all()
    del response
    assert_drains()


class Unpicklable(Exception):
    def __init__(self, a, b):
        super().__init__(a + b)


def test_an_exception_comes_with_its_traceback_after_the_responses():
    def failing(kind):
        yield "before"
        if kind == "response":
            yield threading.Lock()
        raise KeyError("boom") if kind == "plain" else Unpicklable("bo", "om")

    with serving(failing):
        for kind, expected in [("plain", KeyError), ("odd", Unpicklable)]:
            stream = brokerd.stream("s", kind)
            assert next(stream) == "before"
            with pytest.raises(expected, match="boom") as raised:
                next(stream)
            assert "in failing" in "".join(traceback.format_exception(raised.value))
            assert list(stream) == []
        with pytest.raises(TypeError, match="pickle"):
            list(brokerd.stream("s", "response"))


def test_an_exception_of_the_main_module_is_caught_by_a_fork_and_by_a_stranger(programs):
    program = programs.start("""
        import os, brokerd

        class Refused(KeyError):
            pass

        def refuse(_):
            raise Refused

        if os.fork():
            brokerd.serve("s", refuse)
        try:
            brokerd.call("s", None, handler_wait=60)
        except Exception as error:
            print(type(error) is Refused, flush=True)
    """)
    assert program.stdout.readline().strip() == "True"
    with pytest.raises(KeyError):
        brokerd.call("s", None)


def test_a_handlers_stop_iteration_does_not_pass_for_the_end():
    with serving(lambda _: next(iter([]))), pytest.raises(brokerd.HandlerError):
        list(brokerd.stream("s", None))


def test_nothing_is_sent_after_the_end():
    def early(_):
        yield 1
        brokerd.current_call().end()
        yield 2

    with serving(early):
        assert list(brokerd.stream("s", None)) == [1]


@pytest.mark.parametrize("way", ["cancel", "drop", "with", "deadline", "death"])
def test_cancelling_closes_the_generator_and_frees_the_buffers(way, start):
    closed = brokerd.Queue()
    start(brokerd.serve, "s", lambda size: endless(size, closed))
    assert brokerd.stream("s", 1, handler_wait=DEADLINE).poll(DEADLINE)
    closed.get(timeout=DEADLINE)

    if way == "death":
        start(lambda: (stream := brokerd.stream("s", MIB), next(stream), die())).join()
    else:
        # The deadline must come after the first response.
        for timeout in (1, 4, 16) if way == "deadline" else [None]:
            stream = brokerd.stream("s", MIB, timeout=timeout)
            with contextlib.suppress(TimeoutError):
                next(stream)
                break
        else:
            pytest.fail("no response came in time")
    if way == "drop":
        del stream
    elif way == "with":
        with stream:
            pass
    elif way == "cancel":
        stream.cancel()
    assert closed.get(timeout=DEADLINE) == "closed"
    if way in ("cancel", "deadline"):
        with pytest.raises(TimeoutError if way == "deadline" else brokerd.Cancelled):
            list(stream)
    assert_drains()


def test_queued_work_that_is_cancelled_never_starts():
    seen, gate = [], threading.Event()
    with serving(lambda request: (seen.append(request), gate.wait(DEADLINE))):
        first, second = brokerd.stream("s", 1), brokerd.stream("s", 2)
        second.cancel()
        with pytest.raises(brokerd.DeadlineExceeded):
            brokerd.call("s", 3, timeout=0.01)
        gate.set()
        assert len(list(first)) == 1 and brokerd.call("s", 4)
        assert seen == [1, 4]


@pytest.mark.arena("32MiB")
@pytest.mark.parametrize("size", [8, MIB])
def test_a_hundred_unread_streams_leave_their_handler_free(size, start):
    start(brokerd.serve, "s", lambda size: endless(size) if size else "served")
    streams = [brokerd.stream("s", size, handler_wait=DEADLINE) for _ in range(100)]
    wait_until(lambda: 0 < (now := info())["paused"] == now["running"])
    assert live_bytes() <= 6 * MIB
    finish(start(lambda: sys.exit(brokerd.call("s", 0) != "served")))
    assert brokerd.call("s", 0) == "served"
    assert all(len(next(stream)) == size for stream in streams)


def test_a_paused_response_is_safe_from_a_handler_that_reuses_its_buffer():
    buffer = np.zeros(10_000)

    def refill(value):
        for _ in range(3):
            buffer[:] = value
            yield buffer

    with serving(refill):
        paused = brokerd.stream("s", 1, max_items=1)
        wait_until(lambda: info()["paused"])
        assert [array[0] for array in brokerd.stream("s", 2)] == [2] * 3
        assert [array[0] for array in paused] == [1] * 3


def test_a_handler_serves_as_many_at_once_as_it_asks_to():
    barrier = threading.Barrier(3)
    with serving(lambda _: barrier.wait(DEADLINE), concurrency=3):
        streams = [brokerd.stream("s", None) for _ in range(3)]
        assert sorted(next(stream) for stream in streams) == [0, 1, 2]
        assert info()["handlers"] == 1


def test_a_killed_handler_loses_only_what_it_had_begun(start):
    def doomed(_):
        yield "first"
        time.sleep(DEADLINE)

    handler = start(brokerd.serve, "s", doomed)
    begun, queued = (brokerd.stream("s", n, handler_wait=DEADLINE) for n in (1, 2))
    assert next(begun) == "first"
    assert (info()["running"], info()["backlog"]) == (1, 1)
    handler.kill()
    with pytest.raises(brokerd.WorkerLost):
        next(begun)
    with serving(count_to):
        assert list(queued) == [0, 1]
        assert brokerd.status()["services"][0]["done"] == 1


def test_a_service_without_a_handler_says_so():
    with pytest.raises(brokerd.NoHandler, match='"nobody" has had no handler'):
        brokerd.call("nobody", 1, handler_wait=0.01)


def test_a_channel_labels_responses_and_errors_and_outlives_failures():
    def handler(n):
        yield from range(n)
        if n == 1:
            raise ValueError("one")

    heard = []

    def callback(result, error):
        heard.append((error.request_id, type(error)) if error else result[:2])

    with serving(handler), brokerd.Channel(callback) as channel:
        for n, label in [(2, "a"), (1, 7), (0, "none"), (2, "a")]:
            channel.send("s", n, request_id=label)
    assert heard == [("a", 0), ("a", 1), (7, 0), (7, ValueError), ("a", 0), ("a", 1)]
    with pytest.raises(brokerd.ShutDown):
        channel.send("s", 1)


def test_a_channel_cancels_if_asked_and_reports_ends_and_its_callbacks_failure():
    heard = queue.Queue()

    def callback(result, error):
        heard.put(error or result)
        raise ZeroDivisionError

    with serving(count_to), pytest.raises(ZeroDivisionError):
        channel = brokerd.Channel(callback, ends=True)
        for label in "ab":
            channel.send("nobody", 0, request_id=label, handler_wait=DEADLINE)
        channel.send("s", 0, request_id="c")
        assert heard.get(timeout=DEADLINE) == ("c", None, True)
        channel.cancel("b")
        assert heard.get(timeout=DEADLINE).request_id == "b"
        channel.close(cancel=True)
    assert isinstance(heard.get_nowait(), brokerd.Cancelled) and heard.empty()


def test_the_daemons_death_ends_every_call(daemon):
    errors = []
    stream = brokerd.stream("s", 0, handler_wait=DEADLINE)
    with brokerd.Channel(lambda _, error: errors.append(error)) as channel:
        channel.send("s", 0, request_id="r", handler_wait=DEADLINE)
        daemon.kill()
    assert [(type(error), error.request_id) for error in errors] == [(brokerd.Disconnected, "r")]
    with pytest.raises(brokerd.Disconnected):
        next(stream)


def test_a_batch_answers_each_request_separately():
    def handler(requests):
        ids = [call.request_id for call in brokerd.current_calls()]
        kinds = {"value": ids, "stream": count_to(600), "error": ValueError("no")}
        return [kinds[request] for request in requests]

    with serving(handler, batch_size=3, batch_delay=DEADLINE):
        kinds = ["stream", "error", "value"]
        stream, error, value = (brokerd.stream("s", kind, request_id=kind[0]) for kind in kinds)
        assert list(value) == [["s", "e", "v"]]
        with pytest.raises(ValueError, match="no"):
            next(error)
        assert list(stream) == list(range(600))
    careless = serving(lambda requests: [], batch_size=3, batch_delay=0.01)
    with careless, pytest.raises(ValueError, match="0 results for 1 requests"):
        brokerd.call("s", 1)


def test_a_generator_of_batches_is_not_held_up_by_one_of_its_callers():
    closed = threading.Event()

    def handler(requests):
        try:
            for step in itertools.count():
                yield from ((index, step) for index in range(len(requests)))
        finally:
            closed.set()

    with serving(handler, batch_size=2, batch_delay=DEADLINE):
        slow, fast = (brokerd.stream("s", None, max_items=4) for _ in range(2))
        for stream in (fast, slow):
            assert list(itertools.islice(stream, 100)) == list(range(100))
        wait_until(lambda: info()["paused"] == 2)
        fast.cancel()
        assert list(itertools.islice(slow, 100)) == list(range(100, 200))
        slow.cancel()
        assert closed.wait(DEADLINE)


def remember(value):
    call = brokerd.current_call()
    call.state.setdefault("values", []).append(value)
    return os.getpid(), call.sequence_id, call.state["values"]


def test_sequences_keep_their_handler_their_order_and_their_state(start):
    for _ in range(2):
        start(brokerd.serve, "s", remember)
    wait_until(lambda: [it["handlers"] for it in brokerd.status()["services"]] == [2])
    streams = [
        brokerd.stream("s", n, sequence_id=name, sequence_start=n == 0, sequence_end=n == 9)
        for n in range(10)
        for name in (1, "b")
    ]
    responses = [next(stream) for stream in streams]
    assert len({response[:2] for response in responses}) == 2
    assert [response[2] for response in responses[-2:]] == [list(range(10))] * 2
    with pytest.raises(brokerd.NotFound, match="ended"):
        brokerd.call("s", 0, sequence_id="b")


def test_an_idle_sequence_expires_and_its_state_is_dropped():
    dropped = threading.Event()

    class State:
        def __del__(self):
            dropped.set()

    with serving(lambda _: brokerd.current_call().state.update(it=State()), sequence_idle=0.01):
        brokerd.call("s", 0, sequence_id=1, sequence_start=True)
        assert dropped.wait(DEADLINE)
        with pytest.raises(brokerd.NotFound, match="expired"):
            brokerd.call("s", 0, sequence_id=1)


def test_bad_arguments_are_named():
    for options in [{"concurrency": 0}, {"batch_size": 0}, {"batch_delay": 1}]:
        with pytest.raises(ValueError, match=next(iter(options))):
            brokerd.serve("s", count_to, **options)
    for options in [{"max_items": 0}, {"handler_wait": -1}]:
        with pytest.raises(ValueError, match=next(iter(options))):
            brokerd.stream("s", 1, **options)
    with pytest.raises(ValueError, match="sequence_id"):
        brokerd.call("s", 1, sequence_start=True)
    with pytest.raises(RuntimeError):
        brokerd.current_call()


def test_the_serve_command_serves_until_it_is_told_to_stop(programs, tmp_path):
    (tmp_path / "loud.py").write_text("def shout(text):\n    return text.upper()\n")
    command = "import os, sys; os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    server = programs.start(command, "-m", "brokerd", "serve", "loud:shout")
    assert brokerd.call("shout", "é", handler_wait=DEADLINE) == "É"
    server.send_signal(signal.SIGTERM)
    assert server.wait(DEADLINE) == 0
    for target, reason in [("loud", "MODULE:HANDLER"), ("no:f", "no module"), ("loud:f", "no 'f'")]:
        failed = programs.start(command, "-m", "brokerd", "serve", target)
        assert reason in failed.communicate(timeout=DEADLINE)[1] and failed.returncode == 2


@pytest.mark.parametrize("command", [("serve", "builtins:abs"), ("worker", "json")])
def test_a_command_starts_no_daemon_that_nobody_would_find(command, programs, monkeypatch):
    monkeypatch.delenv("BROKERD_SOCKET")
    failed = programs.start("from brokerd.__main__ import main; main()", *command)
    assert "brokerd.sock" in failed.communicate(timeout=DEADLINE)[1] and failed.returncode == 2


def test_a_service_that_says_nothing_about_itself_has_an_empty_about():
    servers = brokerd.Server("mute", abs), brokerd.Server("frank", abs, about="absolute")
    assert [brokerd.Service(it).info()["about"] for it in ("mute", "frank")] == ["", "absolute"]
    del servers


def test_a_private_service_on_a_private_daemon_draws_no_warning(programs, monkeypatch):
    monkeypatch.delenv("BROKERD_SOCKET")
    program = """
        import threading, brokerd
        service = brokerd.Service()
        threading.Thread(target=brokerd.Server(service, abs).run, daemon=True).start()
        print(brokerd.call(service, -3))
    """
    assert programs.run(program) == "3"


@pytest.mark.arena("32MiB")
def test_a_handler_can_keep_more_requests_than_fit():
    kept = []
    with serving(kept.append):
        for number in range(48):
            brokerd.call("s", np.full(2 * MIB, number, np.uint8), timeout=DEADLINE)
    assert [int(it[-1]) for it in kept] == list(range(48))
