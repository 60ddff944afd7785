"""The example client, which knows only docs/protocol.md, against the real daemon."""

import ast
import random
import re
import runpy
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import msgpack
import pytest

ROOT = Path(__file__).parent.parent
BINARIES = Path(sys.executable).parent
EXAMPLE = ROOT / "examples/plain_client.py"
DEADLINE = 60
STATUS = 32
WELCOME = 1

example = runpy.run_path(str(EXAMPLE))
Client, BrokerError, LENGTH = example["Client"], example["BrokerError"], example["LENGTH"]
CONVERSATIONS = re.findall(r"(?:^    [→←] .*\n)+", (ROOT / "docs/protocol.md").read_text(), re.M)


@pytest.fixture
def address(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("plain") / "s")
    command = [BINARIES / "brokerd", "--socket", path, "--arena-size", "64MiB"]
    with subprocess.Popen(command) as daemon:
        try:
            deadline = time.monotonic() + DEADLINE
            while not answers(path):
                assert daemon.poll() is None and time.monotonic() < deadline
                time.sleep(0.005)
            yield path
        finally:
            daemon.kill()


def answers(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) == 0


@pytest.fixture
def client(address):
    socket.setdefaulttimeout(DEADLINE)
    with closing(Client(address)) as client:
        socket.setdefaulttimeout(None)
        yield client


def run(*command, stdin=b""):
    return subprocess.run(
        command, input=stdin, stdout=subprocess.PIPE, check=True, timeout=DEADLINE
    ).stdout


def code_of(call, *args, **kwargs):
    with pytest.raises(BrokerError) as failure:
        call(*args, **kwargs)
    return failure.value.code


@pytest.mark.parametrize("size", [0, 1, 512, 513, 1 << 20, (1 << 20) + 1, 5_000_000])
def test_payloads_arrive_unchanged_and_leave_no_memory_behind(client, size):
    queue, payload = client.open("q"), random.Random(size).randbytes(size)
    client.put(queue, payload)
    assert client.get(queue) == payload
    [[status]] = client.call(STATUS)
    assert status["arena"]["live_bytes"] == 0


def test_failures_have_their_codes(client):
    queue = client.open("q", max_items=1)
    assert code_of(client.get, queue, timeout=0.01) == "empty"
    client.put(queue, b"first")
    assert code_of(client.put, queue, b"second", timeout=0) == "full"
    assert code_of(client.open, "q", max_items=2) == "conflict"
    assert code_of(client.open, "") == "invalid"
    assert code_of(client.get, queue + 1000) == "stale"
    assert client.get(queue) == b"first"


def test_a_claim_that_fails_is_retried_and_then_a_dead_letter(client):
    queue = client.open("q", max_attempts=2)
    client.put(queue, b"hard")
    for _ in range(2):
        with pytest.raises(ValueError), client.claim(queue, timeout=0) as payload:
            raise ValueError(payload)
    assert code_of(client.get, queue, timeout=0) == "empty"
    assert client.get(client.open("q.dead"), timeout=0) == b"hard"


@pytest.mark.parametrize("size", [100, 3_000_000])
def test_it_shares_a_queue_with_brokerctl(address, size):
    payload = random.Random(size).randbytes(size)
    plain = [sys.executable, EXAMPLE, address]
    brokerctl = [BINARIES / "brokerctl", "--socket", address]
    for sender, receiver in [(plain, brokerctl), (brokerctl, plain)]:
        run(*sender, "put", "q", stdin=payload)
        assert run(*receiver, "get", "q") == payload


def frames_of(conversation):
    for arrow, frame in re.findall(r"([→←]) (\[.*\])", conversation):
        yield arrow, ast.literal_eval(frame.replace("nil", "None").replace("true", "True"))


@pytest.mark.parametrize("number", range(len(CONVERSATIONS)))
def test_a_conversation_in_the_protocol_goes_as_written(address, number):
    frames = list(frames_of(CONVERSATIONS[number]))
    if number > 0:
        frames = list(frames_of(CONVERSATIONS[0]))[:2] + frames
    with socket.socket(socket.AF_UNIX) as line, line.makefile("rb") as events:
        line.settimeout(DEADLINE)
        line.connect(address)
        for arrow, frame in frames:
            if arrow == "→":
                body = msgpack.packb(frame)
                line.sendall(LENGTH.pack(len(body)) + body)
                continue
            (length,) = LENGTH.unpack(events.read(LENGTH.size))
            event = msgpack.unpackb(events.read(length))
            if frame[0] == WELCOME:
                # The rest differs from one daemon to the next.
                event, frame = event[:3], frame[:3]
            elif frame[-1] is ...:
                event = [*event[: len(frame) - 1], ...]
            assert event == frame
