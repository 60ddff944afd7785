"""Programs under a scheduler's signals and limits, in a sandbox, and as another user."""

import errno
import os
import platform
import signal
import subprocess
import sys
import textwrap

import pytest
from support import DEADLINE, MIB, Daemon

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

NOBODY = 65534

# A large item under a fork, a stream that earns a direct ring, and a crash. It prints the budget.
EXERCISE = """
import os, brokerd
q = brokerd.Queue()
for number in range(3):
    q.put(bytes([number]) * (1 << 20))
held = q.get(timeout=60)
if os.fork() == 0:
    for number in range(2000):
        q.put(number)
    os._exit(held != bytes(1 << 20))
os.kill(brokerd.status()["pid"], 9)
assert [q.get(timeout=60)[-1] for _ in range(2)] == [1, 2]
assert [q.get(timeout=60) for _ in range(2000)] == list(range(2000))
assert os.wait()[1] == 0
for number in range(100):
    q.put(number)
    assert q.get(timeout=60) == number
print(brokerd.status()["arena"]["budget_bytes"])
"""

FIRST_USE = """
import brokerd
try:
    brokerd.Queue(name="jobs").put(1)
except brokerd.BrokerError as error:
    print(type(error).__name__, error)
"""


def limited(resource, size):
    return f"import resource; resource.setrlimit(resource.RLIMIT_{resource}, ({size}, {size}))\n"


def test_a_private_daemon_sits_out_the_signals_to_its_whole_job(programs):
    source = """
        import os, signal, brokerd
        q = brokerd.Queue()
        q.put("unsaved")
        loop = brokerd.status()["pid"]
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            os.killpg(os.getpgid(loop), number)
        assert brokerd.status()["pid"] == loop
        # A supervisor that had been told to stop would not replace this one.
        os.kill(loop, signal.SIGKILL)
        print(q.get(timeout=60))
    """
    assert programs.run(source) == "unsaved"


@pytest.mark.parametrize(
    ("resource", "mib"), [("AS", 400), ("AS", 4096), ("DATA", 256), ("FSIZE", 30), ("FSIZE", 1024)]
)
def test_the_default_budget_fits_a_ulimit(resource, mib, programs):
    budget = int(programs.run(limited(resource, mib * MIB) + EXERCISE))
    assert mib * MIB / 20 < budget < mib * MIB / 2


def test_it_fits_the_address_space_that_the_program_has_left(programs):
    taken = "import mmap; taken = mmap.mmap(-1, 3500 << 20, mmap.MAP_PRIVATE, prot=0)\n"
    assert int(programs.run(limited("AS", 4096 * MIB) + taken + EXERCISE)) < 100 * MIB


@pytest.mark.parametrize(("resource", "flag"), [("AS", "-v"), ("FSIZE", "-f")])
def test_a_budget_that_cannot_fit_names_its_size_and_the_limit(resource, flag, programs):
    error = programs.run(limited(resource, 1024 * MIB) + FIRST_USE, BROKERD_ARENA_SIZE="2GiB")
    size, limit = {"AS": ("46", "1024 MiB"), "FSIZE": ("4.0 GiB", "1.0 GiB")}[resource]
    assert f"`ulimit {flag}`" in error and f" {size}" in error and limit in error


def test_the_default_budget_fits_what_strict_overcommit_has_left(tmp_path):
    """The setting is the whole machine's, so the program only reads that it is on."""
    (tmp_path / "mode").write_text("2\n")
    (tmp_path / "memory").write_text("CommitLimit:  3145728 kB\nCommitted_AS: 2097152 kB\n")
    pretend = "mount --bind mode /proc/sys/vm/overcommit_memory; mount --bind memory /proc/meminfo"
    shell = ["unshare", "--mount", "sh", "-ec"]
    if subprocess.run([*shell, pretend], cwd=tmp_path, capture_output=True).returncode != 0:
        pytest.skip("needs root, with the right to mount")
    command = [*shell, f'{pretend}; exec "$0" -c "$1"', sys.executable, EXERCISE]
    assert 64 * MIB < int(subprocess.check_output(command, cwd=tmp_path)) < 128 * MIB


@pytest.mark.parametrize("is_running", [True, False])
def test_a_lack_of_descriptors_names_the_limit(is_running, programs):
    source = """
        import contextlib, os, resource, sys, brokerd
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1024))
        brokerd.Queue, brokerd.status
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.dup(1))
        for free in range(16):
            try:
                q = brokerd.Queue()
            except brokerd.BrokerError as error:
                assert "ulimit -n" in str(error), error
                os.close(taken.pop())
            else:
                q.put(b"item")
                print(free, q.get(timeout=60))
                break
    """
    variables = {"BROKERD_PROGRAM_ID": os.urandom(8).hex()}
    if is_running:
        holder = "import brokerd; q = brokerd.Queue(); print(); input()"
        programs.start(holder, **variables).stdout.readline()
    free, item = programs.run(source, **variables).split()
    assert item == "b'item'" and (free == "3" or not is_running)


def test_a_program_that_gvisor_answers_works(programs):
    numbers = {"x86_64": (55, 285, 318), "aarch64": (209, 47, 278)}[platform.machine()]
    getsockopt, fallocate, getrandom = numbers
    # Each is a system call, one of its arguments with a value, and the error for that.
    refusals = [
        (getsockopt, 2, 59, errno.ENOPROTOOPT),  # SO_PEERGROUPS
        (fallocate, 1, 3, errno.EOPNOTSUPP),  # a hole
        (getrandom, 2, 4, errno.EINVAL),  # GRND_INSECURE
        (434, 1, 0, errno.ENOSYS),  # pidfd_open
    ]
    sandbox = f"""
        import ctypes, struct
        LOAD, SKIP_UNLESS, RETURN, ERROR, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
        steps = []
        for call, argument, value, error in {refusals}:
            steps += [(LOAD, 0, 0, 0), (SKIP_UNLESS, 0, 3, call), (LOAD, 0, 0, 16 + 8 * argument)]
            steps += [(SKIP_UNLESS, 0, 1, value), (RETURN, 0, 0, ERROR | error)]
        steps.append((RETURN, 0, 0, ALLOW))
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *it) for it in steps))
        program = struct.pack("HP", len(steps), ctypes.addressof(code))
        prctl = ctypes.CDLL(None).prctl
        assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, program) == 0
    """
    churn = """
        for size in [1, 5, 2, 7, 3, 11] * 10:
            q.put(bytes([size]) * (size << 20))
            assert q.get(timeout=60) == bytes([size]) * (size << 20)
        q.put(bytes(12 << 20)), q.get()
        def log():
            return open(f"/proc/{brokerd.status()['pid']}/fd/2").read()
        while "cannot give" not in log():
            __import__("time").sleep(0.05)
        print(log().count("cannot give"))
    """
    source = textwrap.dedent(sandbox) + EXERCISE + textwrap.dedent(churn)
    assert programs.run(source, BROKERD_ARENA_SIZE="16MiB").split() == [str(16 * MIB), "1"]


@needs_root
def test_a_child_that_becomes_another_user_keeps_its_queues(context, programs):
    source = f"""
        import multiprocessing, os, sys, brokerd

        def child(q):
            # Another user may be unable to read what is imported on first use.
            import brokerd._codec
            os.setgid({NOBODY}), os.setuid({NOBODY})
            if os.fork() == 0:
                q.put(os.getuid())
                os._exit(0)
            assert os.wait()[1] == 0

        if __name__ == "__main__":
            q = brokerd.Queue()
            process = multiprocessing.get_context(sys.argv[1]).Process(target=child, args=[q])
            process.start(), process.join()
            print(process.exitcode, q.get(timeout=5))
    """
    assert programs.run(source, context.get_start_method()) == f"0 {NOBODY}"


@needs_root
def test_it_keeps_them_through_a_crash_and_no_other_process_of_that_user_gets_in(programs):
    source = f"""
        import os, sys, brokerd
        q = brokerd.Queue()
        print(brokerd.status()["pid"], brokerd._connection.chosen()[0])
        if os.fork():
            sys.exit(os.wait()[1])
        os.setuid({NOBODY})
        q.put(b"kept")
        print("in"), input()
        print(q.get(timeout=60))
    """
    program = programs.start(source)
    pid, socket = program.stdout.readline().split()
    assert program.stdout.readline() == "in\n"
    stranger = f"""
        import os, sys, brokerd
        os.setuid({NOBODY})
        for namespace in [None, "/memfd:brokerd-arena (deleted)"]:
            try:
                brokerd.connect(sys.argv[1], namespace)
            except PermissionError:
                print("refused")
    """
    assert programs.run(stranger, socket).split() == ["refused"] * 2
    os.kill(int(pid), signal.SIGKILL)
    assert program.communicate("\n", timeout=DEADLINE) == ("b'kept'\n", "")


@needs_root
def test_a_shared_daemon_goes_by_its_access_lists_alone(programs):
    daemon = Daemon(f"@brokerd-test-{os.urandom(8).hex()}", "16MiB")
    become = f"import os, brokerd; brokerd.status(); brokerd.disconnect(); os.setuid({NOBODY})"
    try:
        assert "Denied" in programs.run(become + FIRST_USE, BROKERD_SOCKET=daemon.socket)
    finally:
        daemon.kill()


@pytest.mark.parametrize("trouble", ["down", "paused", "too large to map"])
def test_a_default_daemon_in_trouble_is_an_error(trouble, programs, default_socket):
    default_socket.unlink()
    shared = Daemon(default_socket, "2GiB")
    try:
        if trouble == "down":
            shared.kill()
        elif trouble == "paused":
            shared.process.send_signal(signal.SIGSTOP)
        limit = limited("AS", 1024 * MIB) if trouble == "too large to map" else ""
        error = programs.run(limit + FIRST_USE)
    finally:
        shared.kill()
    cause = {"down": "nothing listens", "paused": "did not answer"}.get(trouble, "ulimit -v")
    assert cause in error


def test_a_program_that_embeds_python_is_not_launched_again(programs):
    embedded = "import sys; sys.executable = '/bin/false'\n"
    assert programs.run(embedded + EXERCISE, BROKERD_ARENA_SIZE="16MiB") == str(16 * MIB)
