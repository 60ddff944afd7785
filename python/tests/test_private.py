"""The daemon that a program gets when it finds no other."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import brokerd
import pytest
from support import COMMANDS, Daemon, is_running, wait_until

REPORT_AND_WAIT = """
    import sys, brokerd
    q = brokerd.Queue()
    q.put(bytes(1 << 20))
    try:
        print(brokerd.status()["pid"])
        sys.stdin.readline()
    except KeyboardInterrupt:
        print(len(q.get()))
"""

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def assert_ends(pid):
    # Ten times what is promised, for a busy machine.
    wait_until(lambda: not is_running(pid), deadline=20)


@pytest.mark.parametrize("kill", [False, True])
def test_it_ends_with_its_last_client_and_leaves_no_file(kill, programs, tmp_path, default_socket):
    temporary = tmp_path / ("long" * 50) / ("long" * 50)
    temporary.mkdir(parents=True)
    program = programs.start(REPORT_AND_WAIT, TMPDIR=str(temporary))
    pid = int(program.stdout.readline())
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        # Shared memory and the spill file have no name.
        target = os.readlink(descriptor)
        assert target == "/dev/null" or target.endswith(" (deleted)") or not target.startswith("/")
    if kill:
        program.kill()
    program.communicate()
    assert_ends(pid)
    assert list(temporary.iterdir()) == []
    assert list(default_socket.parent.iterdir()) == [default_socket]


def test_it_ends_after_disconnect(programs):
    source = """
        import sys, brokerd
        q = brokerd.Queue()
        print(brokerd.status()["pid"])
        brokerd.disconnect()
        sys.stdin.readline()
        brokerd.Queue().put("a new one starts")
    """
    program = programs.start(source)
    assert_ends(int(program.stdout.readline()))
    programs.output_of(program)


def test_ctrl_c_spares_it(programs):
    program = programs.start(REPORT_AND_WAIT)
    assert os.getsid(int(program.stdout.readline())) != program.pid
    os.killpg(program.pid, signal.SIGINT)
    assert program.stdout.readline() == f"{1 << 20}\n"


def test_the_program_gets_no_thread_no_child_and_keeps_its_descriptors(programs):
    source = """
        import os, brokerd
        reader, writer = os.pipe()
        os.set_inheritable(writer, True)
        q = brokerd.Queue()
        q.put(1), q.get()
        os.close(writer)
        print(len(os.listdir("/proc/self/task")), os.read(reader, 1))
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            print("no child")
    """
    assert programs.run(source) == "1 b''\nno child"


@pytest.mark.parametrize("early_import", ["import brokerd", ""])
def test_workers_that_start_before_the_first_use_share_it(early_import, context, programs):
    source = f"""
        {early_import}
        import multiprocessing, sys

        def daemon_pid(barrier):
            import brokerd
            barrier.wait()
            print(f"{{brokerd.status()['pid']}} ", end="")
            barrier.wait()

        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[1])
            barrier = context.Barrier(3)
            for _ in range(2):
                context.Process(target=daemon_pid, args=[barrier]).start()
            daemon_pid(barrier)
    """
    pids = programs.run(source, context.get_start_method()).split()
    assert len(pids) == 3 and len(set(pids)) == 1


def test_a_subprocess_shares_it_and_another_program_does_not(programs):
    source = """
        import subprocess, sys, brokerd
        print(brokerd.status()["pid"])
        subprocess.run([sys.executable, "-c", "import brokerd; print(brokerd.status()['pid'])"])
    """
    other = programs.start(REPORT_AND_WAIT).stdout.readline().strip()
    parent, child = programs.run(source).split()
    assert parent == child != other


def test_it_serves_a_forked_child_that_outlives_the_parent(programs):
    source = """
        import os, brokerd
        q = brokerd.Queue()
        q.put("inherited")
        reader, writer = os.pipe()
        if os.fork() == 0:
            os.close(writer)
            os.read(reader, 1)
            print(q.get())
    """
    assert programs.run(source) == "inherited"


def test_a_name_warns_once_and_durable_is_an_error(programs):
    source = """
        import warnings, brokerd
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            brokerd.Queue(), brokerd.Queue(name="jobs"), brokerd.Topic("news")
        (warning,) = caught
        print(warning.filename == __file__, warning.message)
        try:
            brokerd.Queue(name="kept", durable=True)
        except brokerd.BrokerError as error:
            print(error)
    """
    warning, error = programs.run(source).splitlines()
    assert warning.startswith("True the queue 'jobs'") and "other programs will not see" in warning
    assert "durable" in error and "private" in error and "leave it out" in error


def test_the_environment_sets_its_budget(programs):
    source = """
        import brokerd
        try:
            print(brokerd.status()["arena"]["budget_bytes"])
        except brokerd.Disconnected as error:
            print(error)
    """
    assert programs.run(source, BROKERD_ARENA_SIZE="32MiB") == str(32 << 20)
    assert "plenty" in programs.run(source, BROKERD_ARENA_SIZE="plenty")


def test_the_environment_sets_where_and_how_much_it_spills(programs):
    source = 'import brokerd; print(brokerd.status()["arena"]["spill_size_bytes"])'
    assert programs.run(source, BROKERD_SPILL_SIZE="48MiB") == str(48 << 20)
    assert programs.start(source, BROKERD_SPILL_DIR="/proc/none").stdout.readline() == "0\n"


def test_a_path_that_does_not_answer_is_an_error(default_socket, monkeypatch):
    missing = default_socket.with_name("missing.sock")
    with pytest.raises(brokerd.Disconnected, match=r"missing\.sock"):
        brokerd.connect(missing)
    monkeypatch.setenv("BROKERD_SOCKET", str(missing))
    with pytest.raises(brokerd.Disconnected, match=r"missing\.sock"):
        brokerd.Queue()


def test_the_default_daemon_is_used_and_its_refusal_warns(programs, default_socket):
    default_socket.unlink()
    shared = Daemon(default_socket, "16MiB")
    source = "import brokerd; print(brokerd.status()['pid'])"
    try:
        assert int(programs.run(source)) == shared.process.pid
        pid, warning = programs.start(source, BROKERD_NAMESPACE="unknown").communicate()
        assert int(pid) != shared.process.pid and "refused" in warning
    finally:
        shared.kill()


def test_brokerctl_finds_and_inspects_it(programs):
    def brokerctl(*args):
        return json.loads(subprocess.check_output([COMMANDS / "brokerctl", "--json", *args]))

    program = programs.start(REPORT_AND_WAIT)
    pid = int(program.stdout.readline())
    (row,) = [row for row in brokerctl("daemons") if row["pid"] == pid]
    assert row["started_by"] == f"program0.py[{program.pid}]"
    status = brokerctl("--socket", row["socket"], "status")
    assert status["pid"] == pid and status["arena"]["live_bytes"] == 1 << 20
    source = "import json, brokerd; print(json.dumps(brokerd.status()))"
    ours = json.loads(programs.run(source, BROKERD_SOCKET=row["socket"]))
    assert ours.keys() == status.keys() and ours["arena"].keys() == status["arena"].keys()


@needs_root
def test_another_users_socket_at_its_address_is_not_trusted(programs):
    program_id = os.urandom(8).hex()
    squatter = f"""
        import os, socket, sys
        os.setuid(65534)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind("\\0brokerd-private-0-{program_id}")
        listener.listen()
        print("listening")
        print(listener.accept()[0].recv(100))
    """
    squatter = programs.start(squatter)
    assert squatter.stdout.readline() == "listening\n"
    program = programs.start("import brokerd; brokerd.Queue()", BROKERD_PROGRAM_ID=program_id)
    assert "belongs to user 65534" in program.communicate()[1]
    assert programs.output_of(squatter) == "b''"


def test_it_needs_no_dev_shm():
    in_own_mounts = ["unshare", "--mount", "sh", "-c"]
    hide = "mount -t tmpfs -o ro,size=4k none /dev/shm"
    if subprocess.run([*in_own_mounts, hide], capture_output=True).returncode != 0:
        pytest.skip("needs root, with the right to mount")
    source = "import brokerd; q = brokerd.Queue(); q.put(bytes(1 << 24)); print(len(q.get()))"
    command = [*in_own_mounts, f'{hide} && exec "$0" -c "$1"', sys.executable, source]
    assert int(subprocess.check_output(command)) == 1 << 24
