"""Real daemons and programs for tests, and waits that have deadlines."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import brokerd

ROOT = Path(__file__).parents[2]
COMMANDS = Path(sys.executable).parent
MIB = 1 << 20

# Far longer than anything should take, even on a busy machine.
DEADLINE = 60


def wait_until(condition, deadline=DEADLINE):
    end = time.monotonic() + deadline
    while not condition():
        assert time.monotonic() < end, f"timed out waiting for {condition}"
        time.sleep(0.002)


def live_bytes():
    return brokerd.status()["arena"]["live_bytes"]


def assert_drains():
    wait_until(lambda: live_bytes() == 0)


def place_in_arena(address):
    """Where an address, or an array's data, is in an arena's file, whichever mapping shows it."""
    address = address if isinstance(address, int) else address.ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        edges, _, offset = line.split()[:3]
        start, end = (int(edge, 16) for edge in edges.split("-"))
        if start <= address < end and "memfd:brokerd" in line:
            return int(offset, 16) + address - start
    return None


def in_arena(address):
    return place_in_arena(address) is not None


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def finish(*processes):
    for process in processes:
        process.join(DEADLINE)
        assert process.exitcode == 0


def built_by_cargo(name, *command):
    """The file `name` of a build. With the packages of ./test, that has compiled it already."""
    options = ["--locked", "--workspace", "--exclude=brokerd-python", "--message-format=json"]
    lines = subprocess.check_output(["cargo", *command, *options], cwd=ROOT, timeout=9 * DEADLINE)
    reports = map(json.loads, lines.splitlines())
    files = (Path(file) for report in reports for file in report.get("filenames", []))
    return next(file for file in files if file.name == name)


def run_rust_example(name):
    subprocess.run([built_by_cargo(name, "build", "--example", name)], check=True, timeout=DEADLINE)


class Daemon:
    """The `brokerd` command, on a socket of its own.

    Unless `options` has `--supervise`, `process` is the one that runs the loop.
    """

    def __init__(self, socket, arena, *options):
        self.socket = str(socket)
        self._options = ["--no-supervise", "--arena-size", arena, *options]
        self.start()

    def start(self):
        command = [COMMANDS / "brokerd", "--socket", self.socket, *self._options]
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        wait_until(self._answers)

    def _answers(self):
        assert self.process.poll() is None, "the daemon has ended"
        with contextlib.suppress(brokerd.Disconnected):
            return brokerd._native.Client(self.socket, None, "probe")

    def kill(self):
        self.process.kill()
        self.process.wait()


class Programs:
    """Runs Python programs, each in a process group that is killed when the test ends."""

    def __init__(self, directory):
        self._directory, self._started = directory, []

    def start(self, source, *args, python=sys.executable, **variables):
        script = self._directory / f"program{len(self._started)}.py"
        script.write_text(textwrap.dedent(source))
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen(
            [python, "-u", script, *map(str, args)],
            env={**os.environ, **variables},
            cwd=self._directory,
            text=True,
            start_new_session=True,
            **pipes,
        )
        self._started.append(process)
        return process

    def run(self, source, *args, **variables):
        """The output of a program that must succeed, and print nothing on standard error."""
        return self.output_of(self.start(source, *args, **variables))

    @staticmethod
    def output_of(process):
        output, errors = process.communicate(timeout=DEADLINE)
        assert (process.returncode, errors) == (0, ""), output + errors
        return output.strip()

    def end(self):
        for process in self._started:
            # While its output is open, the group has not been waited for and is still ours.
            if not process.stdout.closed:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.communicate()
