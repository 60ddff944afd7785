import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import brokerd
import cloudpickle
import pytest
from support import Daemon, Programs


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail where a package is missing")


def pytest_configure(config):
    # Tests hand closures to their children, and Python 3.14 no longer forks by default. The
    # `context` fixture covers the other methods, and the tests' programs keep the default.
    multiprocessing.set_start_method("fork", force=True)
    # A shell starts background jobs with SIGINT ignored, which the tests' programs would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "arena(size, *flags): the budget of the test's daemon")
    config.addinivalue_line("markers", "install: builds and installs the package, which is slow")


def _forbid_skip(report, config):
    forbidden = config.getoption("--forbid-skips") and "needs root" not in str(report.longrepr)
    if report.skipped and forbidden:
        report.outcome, report.longrepr = "failed", f"must not be skipped: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _forbid_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _forbid_skip((yield), collector.config)


@pytest.fixture(autouse=True)
def default_socket(monkeypatch):
    """The user's default place, with a plain file in it.

    Clients look no further, which keeps tests away from the machine's daemon. As it is no socket,
    Python starts a private daemon.
    """
    for name in [name for name in os.environ if name.startswith("BROKERD_")]:
        monkeypatch.delenv(name)
    # pytest's own directories can be too long for a socket.
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        monkeypatch.setenv("XDG_RUNTIME_DIR", directory)
        socket = Path(directory, "brokerd", "brokerd.sock")
        socket.parent.mkdir()
        socket.touch()
        yield socket


@pytest.fixture
def daemon(request, default_socket, monkeypatch):
    """A daemon for this test alone, which the test's process and programs use."""
    marker = request.node.get_closest_marker("arena")
    daemon = Daemon(default_socket.with_name("test.sock"), *(marker.args if marker else ["256MiB"]))
    monkeypatch.setenv("BROKERD_SOCKET", daemon.socket)
    brokerd.connect(daemon.socket)
    yield daemon
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
    brokerd.disconnect()
    daemon.kill()


@pytest.fixture
def one_thread(monkeypatch):
    """Keeps the threads that earlier tests have left from counting as ones that may free memory."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            monkeypatch.setattr(thread, "name", f"brokerd: left over {thread.name}")


@pytest.fixture
def programs(tmp_path):
    programs = Programs(tmp_path)
    yield programs
    programs.end()


@pytest.fixture
def python_with_tests(_python_with_tests, tmp_path):
    """An interpreter for CPython's tests. What its programs import is put beside them."""
    for package in [brokerd, cloudpickle]:
        (tmp_path / package.__name__).symlink_to(Path(package.__file__).parent)
    shutil.copy(Path(__file__).with_name("cpython_runner.py"), tmp_path)
    return _python_with_tests


@pytest.fixture(scope="session")
def _python_with_tests():
    """One that has CPython's test suite, which most distributions package apart."""
    probe = (
        "import sys, test._test_multiprocessing, test.test_concurrent_futures; "
        "assert sys.version_info >= (3, 11)"
    )
    others = (shutil.which("python3", path=directory) for directory in os.get_exec_path())
    for python in filter(None, [sys.executable, *others]):
        if subprocess.run([python, "-c", probe], capture_output=True).returncode == 0:
            return python
    pytest.skip(
        "no Python on the PATH has CPython's tests; Debian's are in libpython3.11-testsuite"
    )


@pytest.fixture(params=["fork", "spawn", "forkserver"])
def context(request):
    return multiprocessing.get_context(request.param)


@pytest.fixture
def start():
    """Runs a function in a forked child, or in one from another multiprocessing context."""

    def start(target, *args, context=None):
        context = context or multiprocessing.get_context("fork")
        process = context.Process(target=target, args=args, daemon=True)
        process.start()
        return process

    return start
