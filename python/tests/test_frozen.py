"""A program that the real PyInstaller has frozen."""

import os
import re
import subprocess
import sys

import pytest
from support import DEADLINE, ROOT, is_running, wait_until

pytest.importorskip("PyInstaller")

APP = """
import importlib.util, multiprocessing, os, sys, threading, time
import brokerd

def child(q):
    q.put({"from": "child"})

if __name__ == "__main__":
    multiprocessing.freeze_support()
    # A launch by mistake must not go on for ever.
    assert "IS_RUNNING" not in os.environ
    os.environ["IS_RUNNING"] = "1"
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    reader, writer = os.pipe()
    q = brokerd.Queue()
    os.close(writer)
    assert os.read(reader, 1) == b""
    for method in ["fork", "spawn"]:
        process = multiprocessing.get_context(method).Process(target=child, args=[q])
        process.start(), process.join()
        os.kill(brokerd.status()["pid"], 9)
        assert q.get(timeout=60) == {"from": "child"}
    with brokerd.Workers(1):
        assert brokerd.get(brokerd.remote(lambda: 7).remote(), timeout=60) == 7
    with brokerd.Executor(1) as executor:
        assert executor.submit(abs, -3).result(60) == 3
    assert [name for name in sys.argv[1:] if not importlib.util.find_spec(name)] == []
    print(brokerd.status()["pid"])
"""

# They are optional, and would take minutes to bundle.
LEFT_OUT = (
    "torch numpy pandas scipy PIL polars pyarrow grpc google gevent IPython setuptools pytest"
)


@pytest.mark.timeout(300)
def test_it_runs_once_and_has_a_private_daemon(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    freeze = [sys.executable, "-m", "PyInstaller", "--log-level=ERROR", "app.py"]
    freeze += [f"--exclude-module={name}" for name in LEFT_OUT.split()]
    variables = {**os.environ, "PYINSTALLER_CONFIG_DIR": str(tmp_path)}
    subprocess.run(freeze, cwd=tmp_path, env=variables, check=True)
    # A freezer cannot see what only the extension imports.
    sources = "".join(path.read_text() for path in ROOT.glob("python/src/**/*.rs"))
    modules = set(re.findall(r'imported!\([^"]*"(brokerd\.[\w.]+)"', sources))
    assert modules
    pid = subprocess.check_output([tmp_path / "dist/app/app", *modules], timeout=DEADLINE)
    wait_until(lambda: not is_running(int(pid)))
