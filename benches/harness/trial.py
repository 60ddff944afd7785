"""One run of one contender, with its own directory, servers, processes and deadline."""

import json
import os
import select
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Self

from . import processes
from .processes import Figures
from .tools import BENCHES, Tools

GRACE_SECONDS = 30
"""How long a process may take beyond its timed window before the trial fails."""

MEMORY_INTERVAL_SECONDS = 0.2


class TrialError(Exception):
    """A process failed, or took too long."""


class Trial:
    """Starts and measures processes. Leaving its `with` block ends them all."""

    def __init__(self, tools: Tools, seconds: float) -> None:
        self.tools = tools
        self.seconds = seconds
        self.grace: float = GRACE_SECONDS
        """How late a worker's figures may be. A case with a long set-up raises this."""
        self.directory = Path(tempfile.mkdtemp(prefix="brokerd-bench-"))
        self.socket = self.directory / "brokerd.sock"
        self.prefix = f"{self.directory.name}-"
        """Files in /dev/shm whose names start with this are removed afterwards."""
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("BROKERD_")
        } | {
            "BROKERD_SOCKET": str(self.socket),
            "PYTHONPATH": str(BENCHES),
            "TMPDIR": str(self.directory),
            "XDG_RUNTIME_DIR": str(self.directory),
        }
        self.bystanders: set[int] = set()
        """Processes whose time and memory do not count."""
        self._log = self.directory / "log"
        self._started: list[subprocess.Popen[bytes]] = []
        self._inherited: list[socket.socket] = []
        self._strangers = processes.descendants()
        self._cores = os.sched_getaffinity(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end_processes()
        for end in self._inherited:
            end.close()
        os.sched_setaffinity(0, self._cores)
        shutil.rmtree(self.directory)
        for leftover in Path("/dev/shm").glob(f"{self.prefix}*"):
            (shutil.rmtree if leftover.is_dir() else os.unlink)(leftover)

    def confine(self, cores: int) -> None:
        """Keeps every process that starts from now on to that many cores."""
        os.sched_setaffinity(0, sorted(self._cores)[:cores])

    def share_socket_pair(self, room: int) -> str:
        """Gives the descriptors of a `SOCK_SEQPACKET` pair that later processes inherit.

        The first end can send `room` bytes ahead, or as many as the kernel allows.
        """
        ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._inherited += ends
        ends[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, room)
        return ",".join(str(end.fileno()) for end in ends)

    def start(self, *command: str | Path) -> subprocess.Popen[bytes]:
        """Starts a process that must stay until the trial ends it."""
        with self._log.open("ab") as log:
            process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self.directory,
                env=self.environment,
                pass_fds=[end.fileno() for end in self._inherited],
            )
        self._started.append(process)
        return process

    def start_brokerd(
        self, arena_size: str | None = None, *, supervised: bool = True, durable: bool = False
    ) -> subprocess.Popen[bytes]:
        options = ["--arena-size", arena_size] if arena_size else []
        options += [] if supervised else ["--no-supervise"]
        options += ["--state-dir", str(self.directory / "state")] if durable else []
        daemon = self.start(self.tools.brokerd, "--socket", self.socket, *options)
        self.wait_until(lambda: _listens(self.socket))
        return daemon

    def start_nats(self) -> str:
        """Starts a JetStream server on a free loopback port, and returns its address."""
        options = ("--addr", "127.0.0.1", "--port", "-1", "--ports_file_dir", self.directory)
        server = self.start(self.tools.nats_server, "-js", "--store_dir", self.directory, *options)
        ports = self.directory / f"nats-server_{server.pid}.ports"
        self.wait_until(lambda: ports.exists() and ports.stat().st_size > 0)
        return str(json.loads(ports.read_text())["nats"][0])

    def start_redis(self) -> Path:
        """Starts a Redis that syncs before it answers and has no port, and returns its socket."""
        path = self.directory / "redis.sock"
        syncing = ("--appendonly", "yes", "--appendfsync", "always")
        nothing_else = ("--port", "0", "--save", "", "--auto-aof-rewrite-percentage", "0")
        files = ("--unixsocket", path, "--dir", self.directory, "--logfile", self._log)
        self.start(self.tools.redis_server, *syncing, *nothing_else, *files)
        self.wait_until(lambda: _listens(path))
        return path

    def start_rust(self, crate: str, **job: object) -> subprocess.Popen[bytes]:
        """Starts `crates/<crate>`; `Job` in `crates/common` lists the keywords."""
        return self.start(self.tools.rust_workers / f"bench-{crate}", self._job(job))

    def start_python(self, module: str, **job: object) -> subprocess.Popen[bytes]:
        """Starts `workers/<module>.py`, which finds the keywords in `timing.job()`."""
        return self.start(self.tools.python, "-m", f"workers.{module}", self._job(job))

    def _job(self, job: dict[str, object]) -> str:
        return json.dumps({"directory": str(self.directory), "seconds": self.seconds} | job)

    def read(
        self, process: subprocess.Popen[bytes], meanwhile: Callable[[], object] = lambda: None
    ) -> Figures:
        """Waits for the next line of JSON from `process`."""
        assert process.stdout
        deadline = time.monotonic() + self.seconds + self.grace
        while not select.select([process.stdout], [], [], MEMORY_INTERVAL_SECONDS)[0]:
            self.check(deadline)
            meanwhile()
        line = process.stdout.readline()
        try:
            return dict(json.loads(line))
        except ValueError:
            raise self._error(f"expected figures, got {line!r}") from None

    def measure(self, timer: subprocess.Popen[bytes]) -> Figures:
        """The figures of `timer`'s window, with the `cpu` and `memory` of all processes."""
        self.read(timer)
        return self.account(partial(self.read, timer))

    def account(self, window: Callable[[Callable[[], object]], Figures]) -> Figures:
        """Adds `cpu`, `cores` and `memory` to what `window` returns, which must have a `rate`.

        It is given a function that samples the memory, to call now and then.
        """
        pids = self.pids() - self.bystanders
        memory = [processes.memory_bytes(pids)]
        opened, cpu = time.monotonic(), processes.cpu_seconds(pids)
        figures = window(lambda: memory.append(processes.memory_bytes(pids)))
        # Cores in use, since this process sees the window open and close a little late.
        cores = (processes.cpu_seconds(pids) - cpu) / (time.monotonic() - opened)
        memory.append(self.memory())
        return figures | {"cpu": cores / figures["rate"], "cores": cores, "memory": max(memory)}

    def memory(self) -> int:
        """The memory of all processes, none of which may have ended."""
        total = processes.memory_bytes(self.pids() - self.bystanders)
        self.check()
        return total

    def end(self, process: subprocess.Popen[bytes]) -> None:
        self._started.remove(process)
        process.kill()
        process.wait()
        assert process.stdout
        process.stdout.close()

    def end_processes(self) -> None:
        pids = self.pids()
        for process in reversed(self._started):
            process.kill()
        while self._started:
            self.end(self._started[-1])
        processes.end_descendants(self._strangers)
        for pid in pids:
            # LLVM's OpenMP, under some builds of NumPy and torch, leaves this when it is killed.
            Path(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}").unlink(missing_ok=True)
            for semaphore in Path("/dev/shm").glob(f"sem.loky-{pid}-*"):
                semaphore.unlink(missing_ok=True)

    def pids(self) -> set[int]:
        return processes.descendants(self._strangers)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + GRACE_SECONDS
        while not condition():
            self.check(deadline)
            time.sleep(0.002)

    def check(self, deadline: float = float("inf")) -> None:
        """Fails the trial if one of its processes has ended."""
        for process in self._started:
            if process.poll() is not None:
                raise self._error(f"status {process.returncode} from {process.args!r}")
        if time.monotonic() > deadline:
            raise self._error("no result in time")

    def _error(self, what: str) -> TrialError:
        log = self._log.read_text(errors="replace").splitlines()
        return TrialError("\n".join([what, *log[-30:]]))


def _listens(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0
