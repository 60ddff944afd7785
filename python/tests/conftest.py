import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

import brokerd
import pytest
from support import Daemon, Programs


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail where a package is missing")


def pytest_configure(config):
    # A shell starts background jobs with SIGINT ignored, which the tests' programs would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "arena(size): the budget of the test's daemon")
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
    """The default place, where nothing listens. It keeps tests away from the machine's daemons."""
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
    daemon = Daemon(default_socket.with_name("test.sock"), marker.args[0] if marker else "256MiB")
    monkeypatch.setenv("BROKERD_SOCKET", daemon.socket)
    brokerd.connect(daemon.socket)
    yield daemon
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
    brokerd.disconnect()
    daemon.kill()


@pytest.fixture
def programs(tmp_path):
    programs = Programs(tmp_path)
    yield programs
    programs.end()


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
