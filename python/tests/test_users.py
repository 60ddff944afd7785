"""A member, a reader and a stranger, each with a real uid of its own."""

import os

import brokerd
import numpy as np
import pytest
from support import DEADLINE, Daemon, assert_drains, finish

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

MEMBER, READER, STRANGER = 61_001, 61_002, 61_003


@pytest.fixture
def as_user(default_socket, monkeypatch, start):
    """Runs a function as another user, whose daemon admits `MEMBER` and `READER`."""
    config = default_socket.with_name("brokerd.toml")
    config.write_text(f"[namespaces.default]\nusers = [{MEMBER}]\nreaders = [{READER}]")
    monkeypatch.setenv("BROKERD_CONFIG", str(config))
    default_socket.parents[1].chmod(0o755)
    default_socket.parent.chmod(0o755)
    daemon = Daemon(default_socket.with_name("test.sock"), "64MiB")
    monkeypatch.setenv("BROKERD_SOCKET", daemon.socket)
    brokerd.connect(daemon.socket)
    # Another user may be unable to read the modules that the first array imports.
    queue = brokerd.Queue()
    queue.put({"pixels": np.ones(100_000)})
    queue.get()

    def become(uid, action):
        brokerd.disconnect()
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)
        action()

    yield lambda uid, action: finish(start(become, uid, action))
    brokerd.disconnect()
    daemon.kill()


def test_a_reader_gets_writable_arrays_and_cannot_put(as_user):
    def produce():
        brokerd.Queue(name="frames").put({"pixels": np.ones(100_000)})

    def consume():
        frames = brokerd.Queue(name="frames")
        pixels = frames.get(timeout=DEADLINE)["pixels"]
        pixels += 1
        assert pixels.sum() == 200_000
        with pytest.raises(PermissionError, match="reader"):
            frames.put(pixels)

    as_user(MEMBER, produce)
    as_user(READER, consume)
    assert_drains()


def test_a_stranger_is_refused(as_user):
    def open_a_queue():
        with pytest.raises(PermissionError, match=f"user {STRANGER}"):
            brokerd.Queue(name="frames")

    as_user(STRANGER, open_a_queue)
