"""Python's calls and tasks on another machine: a second daemon, behind bridges and NATS.

The bridge's own tests, in Rust, have the faults.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import brokerd
import pytest
from support import Daemon, wait_until

TARGET = Path(__file__).parents[2] / "target"
BRIDGE = Path(os.environ.get("CARGO_TARGET_DIR", TARGET), "debug", "brokerd-bridge")
NATS = shutil.which("nats-server") or shutil.which(TARGET / "nats" / "sid")

MODULE = """
import os
import brokerd

@brokerd.remote
def where(*_):
    return os.environ["BROKERD_SOCKET"]

@brokerd.remote(num_returns=2)
def scale(array, *, by):
    return array * by, where.remote()

@brokerd.remote(retry_exceptions=True, max_attempts=2)
def broken():
    raise KeyError("always")

@brokerd.remote
def first(refs):
    return brokerd.get(refs[0])

@brokerd.remote
def count(n):
    yield from range(n)

def words(text):
    yield from text.split()
    raise KeyError(text)
"""

REMOTE_ONLY = """
import sys
import brokerd, jobs, numpy as np, pytest

scaled, place = brokerd.get(jobs.scale.remote(brokerd.put(np.ones(1 << 20)), by=brokerd.put(3)))
assert (scaled.sum(), place) == (3 << 20, sys.argv[1])
with pytest.raises(KeyError, match="always"):
    brokerd.get(jobs.broken.remote())
with pytest.raises(brokerd.TaskError, match="cannot go to another machine: it holds a reference"):
    brokerd.get(jobs.first.remote([brokerd.put(1)]))

stream = brokerd.stream("words", "one two", handler_wait=60)
assert [next(stream), next(stream)] == ["one", "two"]
with pytest.raises(KeyError, match="one two"):
    next(stream)
"""

BESIDE_A_LOCAL_WORKER = """
import brokerd, jobs

assert brokerd.get([jobs.first.remote([brokerd.put(n)]) for n in range(8)]) == list(range(8))
streams = [jobs.count.remote(3) for _ in range(4)]
assert [brokerd.get(list(it)) for it in streams] == [[0, 1, 2]] * 4
places = set()
while len(places) < 2:
    places.update(brokerd.get([jobs.where.remote() for _ in range(8)]))
"""


@pytest.fixture
def launch(tmp_path):
    processes = []

    def launch(socket, *command):
        environment = {**os.environ, "BROKERD_SOCKET": socket}
        processes.append(subprocess.Popen(command, cwd=tmp_path, env=environment))
        return processes[-1]

    yield launch
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def far(daemon, launch, tmp_path):
    """The socket of the machine that offers `jobs` and `words` to this test's daemon."""
    if not (NATS and BRIDGE.exists()):
        pytest.skip("needs nats-server and the bridge, which ./test fetches and builds")
    far = Daemon(Path(daemon.socket).with_name("far.sock"), "256MiB")
    try:
        (tmp_path / "token").write_text(token := secrets.token_hex())
        options = "--addr", "127.0.0.1", "--port", "-1", "--ports_file_dir", ".", "--auth", token
        launch("", NATS, *options)
        wait_until(lambda: any(it.stat().st_size for it in tmp_path.glob("*.ports")))
        [url] = json.loads(next(tmp_path.glob("*.ports")).read_text())["nats"]
        for role, socket in ("use", daemon.socket), ("offer", far.socket):
            (tmp_path / role).write_text(
                f'nats = {{ servers = ["{url}"], token_file = "token" }}\n'
                f'{role} = [{{ tasks = "jobs" }}, {{ service = "words" }}]\n'
            )
            launch(socket, BRIDGE, "--config", tmp_path / role)
        yield far.socket
    finally:
        far.kill()


def test_functions_and_handlers_run_unchanged_on_another_machine(
    daemon, far, launch, programs, tmp_path
):
    def await_workers(count):
        wait_until(lambda: len(brokerd.scheduler_info()["workers"]) == count)

    (tmp_path / "jobs.py").write_text(MODULE)
    launch(far, sys.executable, "-m", "brokerd", "worker", "jobs")
    launch(far, sys.executable, "-m", "brokerd", "serve", "jobs:words")
    await_workers(1)
    programs.run(REMOTE_ONLY, far)

    launch(daemon.socket, sys.executable, "-m", "brokerd", "worker", "jobs")
    await_workers(2)
    programs.run(BESIDE_A_LOCAL_WORKER)
