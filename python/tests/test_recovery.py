"""Programs ride through the death of a supervised daemon, and through its replacement."""

import json
import os
import signal
import subprocess
import textwrap
from pathlib import Path

import brokerd
import pytest
from support import COMMANDS, DEADLINE, is_running, wait_until

CRASH = """
    import os, signal, brokerd

    def crash():
        pid = brokerd.status()["pid"]
        os.kill(pid, signal.SIGKILL)
        assert brokerd.status()["pid"] != pid
"""

QUEUE = """
    import multiprocessing, numpy as np

    def produce():
        for n in range(300):
            q.put(np.full(n * 10 + 1, n))

    q = brokerd.Queue(8)
    producer = multiprocessing.get_context("fork").Process(target=produce)
    producer.start()
    views = []
    for n in range(300):
        views.append(q.get())
        if n % 100 == 50:
            crash()
    producer.join()
    assert producer.exitcode == 0 and q.empty()
    assert all(len(view) == n * 10 + 1 and (view == n).all() for n, view in enumerate(views))
"""

AIO = """
    import asyncio
    from brokerd import aio

    async def main():
        empty, full = aio.Queue(), aio.Queue(1)
        await full.put(1)
        waiting = asyncio.gather(empty.get(), full.put(2))
        await asyncio.sleep(0)
        crash()
        await empty.put("late")
        assert [await full.get(), await full.get()] == [1, 2]
        assert await waiting == ["late", None]

    asyncio.run(main())
"""

CALLS = """
    import threading, warnings

    def count(limit):
        for n in range(limit):
            if n % 100 == 50:
                crash()
            yield n

    warnings.simplefilter("ignore")
    server = brokerd.Server("s", count)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        assert list(brokerd.stream("s", 300)) == [*range(300)]
    finally:
        server.stop()
        thread.join()
"""

TASKS = """
    def add(total, n):
        with open("runs", "a") as runs:
            print(n, file=runs)
        if n % 10 == 5:
            crash()
        return total + n

    if __name__ == "__main__":
        with brokerd.Workers(2):
            total, add_later = brokerd.put(0), brokerd.remote(add)
            for n in range(30):
                total = add_later.remote(total, n)
            assert brokerd.get(total) == sum(range(30))
        with open("runs") as runs:
            assert [*map(int, runs)] == [*range(30)]
"""

ACTORS = """
    @brokerd.remote(max_restarts=1, resources={"db": 1})
    class Counter:
        count = 0

        def add(self):
            self.count += 1
            if self.count % 10 == 5:
                crash()
            return self.count

    with brokerd.Workers(1, resources={"db": 1}):
        first, second = Counter.options(name="first").remote(), Counter.remote()
        waiting = second.add.remote()
        assert brokerd.get([first.add.remote() for _ in range(20)]) == [*range(1, 21)]
        brokerd.kill(first, no_restart=False)
        assert brokerd.get(waiting) == 1
        crash()
        del second
        assert brokerd.get(brokerd.get_actor("first").add.remote()) == 1
"""

LOADER = """
    import numpy as np
    from brokerd import data

    if __name__ == "__main__":
        samples, seen = [np.full(1000, n) for n in range(60)], []
        for step, batch in enumerate(data.DataLoader(samples, batch_size=2, num_workers=2)):
            if step % 10 == 0:
                crash()
            seen += [int(sample[-1]) for sample in batch]
        assert seen == [*range(60)]
"""

USES = {
    "queue": QUEUE,
    "aio": AIO,
    "calls": CALLS,
    "tasks": TASKS,
    "actors": ACTORS,
    "loader": LOADER,
}


def brokerctl(*args):
    command = [COMMANDS / "brokerctl", "--json", *args]
    return json.loads(subprocess.check_output(command, timeout=DEADLINE))


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


@pytest.mark.parametrize("use", USES)
def test_a_program_rides_through_the_death_of_its_private_daemon(use, programs):
    programs.run(textwrap.dedent(CRASH) + textwrap.dedent(USES[use]))


def test_a_recovered_private_daemon_is_listed_once_and_ends_with_its_supervisor(programs):
    source = """
    q = brokerd.Queue()
    crash()
    print(brokerd.status()["pid"])
    input()
    """
    program = programs.start(CRASH + source)
    pid = int(program.stdout.readline())
    supervisor = parent_of(pid)
    assert os.getsid(pid) == supervisor
    rows = [row for row in brokerctl("daemons") if row["started_by"].endswith(f"[{program.pid}]")]
    assert [row["pid"] for row in rows] == [pid]
    program.kill()
    wait_until(lambda: not is_running(pid) and not is_running(supervisor))


def test_the_installed_command_restarts_and_then_recovers(default_socket):
    socket = default_socket.with_name("test.sock")
    command = [COMMANDS / "brokerd", "--supervise", "--socket", socket, "--arena-size", "16MiB"]
    supervisor = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    try:
        assert "listening" in supervisor.stderr.readline()
        brokerd.connect(socket)
        first, q = brokerd.status()["pid"], brokerd.Queue()
        q.put(bytes(1 << 20))
        second = brokerctl("--socket", socket, "restart")["pid"]
        os.kill(second, signal.SIGKILL)
        assert len({first, second, brokerd.status()["pid"]}) == 3
        assert q.get() == bytes(1 << 20) and brokerd.status()["restarts"] == 2
        supervisor.terminate()
        assert supervisor.wait(DEADLINE) == 0
        assert list(socket.parent.iterdir()) == [default_socket]
    finally:
        brokerd.disconnect()
        supervisor.kill()
        supervisor.communicate()
