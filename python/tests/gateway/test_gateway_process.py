"""How the gateway starts and stops, and outlasts its daemon."""

import contextlib
import os
import signal
import socket
import threading
from pathlib import Path

import brokerd
import pytest
from gateway_support import COMMAND, Endless, brief, fails, inputs
from support import DEADLINE, wait_until


def test_the_gateway_outlasts_its_daemon(gateway, serve, daemon):
    serve("endless", Endless())
    stream = gateway.stream()
    stream.send("endless", {})
    stream.get()
    daemon.kill()
    while not isinstance(stream.get(), Exception):
        pass
    assert gateway.client.is_server_live()
    assert not gateway.client.is_server_ready() and not gateway.client.is_model_ready("echo")
    with fails("UNAVAILABLE"):
        gateway.infer("echo", {})
    daemon.start()
    brokerd.connect(daemon.socket)
    serve("echo", dict)
    stream.send("echo", {"x": 1})
    assert brief(stream.get()) == ("", 1, True) and gateway.client.is_server_ready()


@contextlib.contextmanager
def stopped(daemon):
    pid = brokerd._native.Client(daemon.socket, None, "probe").status()["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text())
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_stopped_daemon_does_not_stop_the_gateway(gateway, daemon):
    client, soon = gateway.client, {"client_timeout": DEADLINE}
    stream = gateway.stream()
    with stopped(daemon):
        stream.send("echo", {"x": 1})
        # These names are more than the connection to the daemon has room for.
        waiting = [
            client.async_infer("?" * 100_000, inputs({}), lambda result, error: None)
            for _ in range(10)
        ]
        health = gateway.channel.unary_unary("/grpc.health.v1.Health/Check").future(b"", DEADLINE)
        assert not client.is_server_ready(**soon) and not client.is_model_ready("echo", **soon)
        assert health.result() == b"\x08\x02"
        for call in waiting:
            call.cancel()
        with fails("DEADLINE_EXCEEDED"):
            client.get_model_metadata("echo", client_timeout=0.05)
        assert client.is_server_live(**soon) and client.get_server_metadata(**soon).name
    assert brief(stream.get()) == ("", 1, True)
    wait_until(client.is_server_ready)


@pytest.mark.parametrize("gateway", [["--grace", "0"]], indirect=True)
def test_a_new_daemon_that_is_stopped_holds_up_neither_requests_nor_the_end(gateway, daemon):
    daemon.kill()
    daemon.start()
    with stopped(daemon):
        assert not gateway.client.is_server_ready(client_timeout=DEADLINE)
        assert gateway.client.is_server_live(client_timeout=DEADLINE)
        gateway.process.terminate()
        assert gateway.log() == ""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("gateway", [["--grace", "600"]], indirect=True)
def test_a_signal_lets_requests_finish(gateway, serve, number):
    gate = threading.Event()
    serve("slow", lambda arrays: gate.wait(DEADLINE) and arrays)
    stream = gateway.stream()
    stream.send("slow", {"x": 1})
    wait_until(lambda: brokerd.Service("slow").info()["running"])
    gateway.process.send_signal(number)
    wait_until(lambda: not answers(gateway.address))
    gate.set()
    assert brief(stream.get()) == ("", 1, True)
    assert stream.get().status() == "StatusCode.UNAVAILABLE"
    assert gateway.log() == ""


@pytest.mark.parametrize(
    ("gateway", "twice"),
    [(["--grace", "0.1"], False), (["--grace", "600"], True)],
    indirect=["gateway"],
)
def test_the_grace_ends_by_itself_or_at_a_second_signal(gateway, serve, twice):
    serve("endless", endless := Endless())
    gateway.stream().send("endless", {})
    assert endless.begun.wait(DEADLINE)
    gateway.process.terminate()
    if twice:
        wait_until(lambda: not answers(gateway.address))
        gateway.process.terminate()
    assert gateway.log() == "" and endless.closed.wait(DEADLINE)


def answers(address):
    host, _, port = address.partition(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def test_what_keeps_it_from_starting_is_explained(gateway, programs, tmp_path):
    free = ["--listen", "127.0.0.1:0"]
    for prelude, args, text in [
        ("", ["--listen", gateway.address], "Address already in use"),
        ("", ["--listen", "8001"], "is not HOST:PORT"),
        ("", [*free, "--max-request-size", "3GiB"], "up to 2GiB"),
        ("", [*free, "--grace", "nan"], "number of seconds"),
        ("", [*free, "--socket", tmp_path / "none"], "none"),
        ("import sys; sys.modules['grpc'] = None\n", free, "pip install 'brokerd[gateway]'"),
    ]:
        process = programs.start(prelude + COMMAND, "gateway", *args)
        errors = process.communicate(timeout=DEADLINE)[1]
        assert process.returncode == 2 and text in errors and "Traceback" not in errors, errors
