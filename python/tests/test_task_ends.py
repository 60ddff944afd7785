"""How pools, workers and producers end."""

import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import brokerd
import pytest
from brokerd import get, remote
from support import DEADLINE, is_running, wait_until

pytestmark = pytest.mark.usefixtures("daemon")

CHAIN = """
    import brokerd, multiprocessing, sys, threading, time

    @brokerd.remote
    def count_down(n):
        time.sleep(0.05)
        count_down.remote(n - 1) if n else print("done")

    def submit():
        count_down.remote(3)

    def submit_late():
        threading.main_thread().join()
        submit()

    if __name__ == "__main__":
        exec(sys.argv[1])
"""


@pytest.mark.parametrize(
    "main",
    [
        "submit()",
        "submit(); sys.exit()",
        "with brokerd.Workers(1): submit(); sys.exit(0)",
        "brokerd.Workers(1); threading.Thread(target=submit_late).start()",
        "multiprocessing.get_context('fork').Process(target=submit).start()",
        "sys.frozen, sys.executable = True, '/bin/false'; submit()",
    ],
)
def test_a_normal_exit_waits_for_tasks_and_theirs(programs, main):
    assert programs.run(CHAIN, main) == "done"


def test_leaving_a_pool_waits_for_its_tasks_but_not_for_cancelled_ones_or_others():
    never, done = brokerd.Promise(), brokerd.Queue()
    with brokerd.Workers(1):
        elsewhere = remote(abs).remote(never.ref)
        with brokerd.Workers(1) as pool:
            brokerd.cancel(remote(time.sleep).remote(3600))
            last = remote(abs).remote(remote(lambda: time.sleep(0.1) or -1).remote())
            remote(done.put).remote(last)
            pids = pool.pids
        assert get(last, timeout=0) == done.get_nowait() == 1 and not any(map(is_running, pids))
        brokerd.cancel(elsewhere)


def test_an_exception_leaves_a_pool_at_once():
    with pytest.raises(KeyError), brokerd.Workers(1):
        ref = remote(time.sleep).remote(3600)
        raise KeyError
    with pytest.raises(brokerd.WorkerLost):
        get(ref, timeout=DEADLINE)


SLEEPER = """
    import brokerd, sys, time
    brokerd.remote(lambda: print("begun") or time.sleep(3600)).remote()
    exec(input())
"""


def test_an_exception_ends_the_program_at_once(programs):
    program = programs.start(SLEEPER)
    assert program.stdout.readline() == "begun\n"
    _, errors = program.communicate("raise KeyError\n", timeout=DEADLINE)
    assert program.returncode == 1 and errors.endswith("KeyError\n")


def test_ctrl_c_ends_the_wait_at_exit(programs):
    program = programs.start(SLEEPER)
    assert program.stdout.readline() == "begun\n"
    program.stdin.write("import atexit; atexit.register(print, 'exiting')\n")
    program.stdin.flush()
    assert program.stdout.readline() == "exiting\n"
    wait_until(lambda: program.send_signal(signal.SIGINT) or program.poll() is not None)
    wait_until(lambda: not brokerd.scheduler_info()["tasks"])


def test_an_exit_does_not_wait_for_the_program_s_own_promise(programs):
    source = """
        import brokerd
        promise = brokerd.Promise()
        brokerd.remote(print).remote(promise.ref)
        brokerd.remote(lambda box: brokerd.get(box[0])).remote([promise.ref])
    """
    assert programs.run(source) == ""


def test_a_worker_that_starts_after_its_pool_has_ended_says_nothing(capfd):
    from brokerd._children import Child
    from brokerd._tasks import launch, surroundings

    # Only the process is kept, so its lifeline is cut while the interpreter starts.
    late = Child(launch.Interpreters(surroundings.environment()), None, time.sleep, 3600).process
    late.join(DEADLINE)
    assert late.exitcode is not None and capfd.readouterr().err == ""


def oom_score(pid="self"):
    return int(Path(f"/proc/{pid}/oom_score").read_text())


def test_workers_go_before_the_daemon_when_memory_runs_out(daemon, tmp_path):
    with brokerd.Workers(1), brokerd.Executor(1) as executor:
        scores = [get(remote(oom_score).remote()), executor.submit(oom_score).result()]
    (tmp_path / "jobs.py").write_text("def job(): pass")
    with subprocess.Popen([sys.executable, "-m", "brokerd", "worker", "jobs"], cwd=tmp_path) as it:
        try:
            wait_until(lambda: it.pid in [w["pid"] for w in brokerd.scheduler_info()["workers"]])
            scores.append(oom_score(it.pid))
        finally:
            it.kill()
    # Memory alone moves these by a few points.
    assert min(scores) > max(oom_score(daemon.process.pid), oom_score()) + 100


def explode(depth):
    return explode_again(depth - 1) if depth else {}["price"]


def explode_again(depth):
    return explode(depth)


@pytest.mark.parametrize("how", ["with", "thread", "process"])
def test_a_lost_producer_s_traceback_reaches_the_consumer(how):
    q = brokerd.Queue()
    if how == "with":
        with pytest.raises(KeyError), q.producer():
            explode(50)
    else:
        brokerd.Producers(q, [partial(explode, 50)], processes=how == "process")
    with pytest.raises(brokerd.ProducerLost, match=r"KeyError: 'price'$") as caught:
        q.get(timeout=DEADLINE)
    last = str(caught.value.__cause__).splitlines()[-2:]
    assert last[0].endswith("in explode") and '{}["price"]' in last[1]
