"""Actors: their calls, their handles and their lives."""

import asyncio
import os
import signal
import threading
import time

import brokerd
import numpy as np
import pytest
from brokerd import ActorDied, remote
from support import DEADLINE, MIB, assert_drains, die, in_arena, is_running, wait_until

pytestmark = pytest.mark.usefixtures("daemon")


def get(refs):
    return brokerd.get(refs, timeout=DEADLINE)


def actors():
    return brokerd.scheduler_info()["actors"]


@remote
class Log:
    def __init__(self, *entries):
        self.entries = list(entries)

    def add(self, entry):
        self.entries.append(entry)
        return list(self.entries)

    def double(self, number: int) -> int:
        return 2 * number

    def run(self, function, *args):
        return function(*args)

    def pid(self):
        return os.getpid()


def test_an_actor_keeps_its_state_and_its_caller_s_order():
    log = Log.remote(brokerd.put("first"))
    assert get([log.add.remote(number) for number in range(500)][-1]) == ["first", *range(500)]
    assert get(log.pid.remote()) != os.getpid()
    assert Log("here").add(1) == ["here", 1]


def test_arguments_are_read_in_place_and_checked():
    log = Log.remote()
    assert get(log.run.remote(in_arena, brokerd.put(np.ones(MIB))))
    with pytest.raises(TypeError, match=r"Log\.double.*must be int, not str"):
        log.double.remote("1")
    with pytest.raises(TypeError, match="must be int, not str"):
        get(log.double.remote(brokerd.put("1")))
    with pytest.raises(AttributeError, match="no method 'missing'"):
        log.missing.remote()
    with pytest.raises(TypeError, match=r"use add\.remote"):
        log.add(1)
    assert get(log.run.options(num_returns=2).remote(divmod, 7, 2)) == [3, 1]


def test_a_call_that_waits_for_an_argument_holds_up_only_its_caller():
    log, promise = Log.remote(), brokerd.Promise()
    log.add.remote(promise.ref)
    last = log.add.remote("behind")
    with brokerd.Workers(1):
        assert get(remote(lambda it: it.add.remote("other")).remote(log)) == ["other"]
    promise.fulfil("late")
    assert get(last) == ["other", "late", "behind"]


def test_an_exception_leaves_the_actor_alive():
    log = Log.remote(1)
    with pytest.raises(ZeroDivisionError):
        get(log.run.remote(divmod, 1, 0))
    assert get(log.add.remote(2)) == [1, 2]


def test_a_failed_constructor_reaches_every_call_with_its_traceback():
    @remote(max_restarts=3)
    class Broken:
        def __init__(self):
            raise KeyError("weights")

        def ping(self): ...

    broken = Broken.remote()
    for _ in range(2):
        with pytest.raises(ActorDied, match=r"(?s)KeyError: 'weights'.*in __init__"):
            get(broken.ping.remote())


def test_a_handle_travels_and_the_actor_ends_with_the_last():
    log, queue = Log.remote(), brokerd.Queue()
    pid = get(log.pid.remote())
    queue.put(brokerd.put({"log": log}))
    del log
    arrived = get(queue.get())["log"]
    assert get(arrived.add.remote(1)) == [1]
    slow, last = arrived.run.remote(time.sleep, 0.2), arrived.add.remote(2)
    del arrived
    assert get([slow, last]) == [None, [1, 2]]
    wait_until(lambda: not is_running(pid) and not actors())
    del slow, last
    assert_drains()


def test_death_fails_running_and_later_calls_with_the_signal():
    log = Log.remote()
    calls = [log.run.remote(die), log.add.remote(1)]
    for call in [*calls, log.add.remote(2)]:
        with pytest.raises(ActorDied, match=r"Log actor .*signal 9"):
            get(call)
    assert issubclass(ActorDied, brokerd.WorkerLost)


def die_once(path):
    if not path.exists():
        path.touch()
        die()


def test_a_restart_reruns_the_constructor_and_no_call_twice(tmp_path):
    log = Log.options(max_restarts=1).remote(brokerd.put("kept"))
    log.add.remote("forgotten")
    fatal, later = (
        log.run.remote(die_once, tmp_path / "died"),
        [log.add.remote(n) for n in range(50)],
    )
    with pytest.raises(ActorDied, match="restarted"):
        get(fatal)
    assert get(later[-1]) == ["kept", *range(50)]
    assert [it["restarts"] for it in actors()] == [1]
    log.run.remote(die)
    with pytest.raises(ActorDied):
        get(log.pid.remote())


def test_retried_calls_stay_in_order(tmp_path):
    @remote(max_restarts=-1, max_task_retries=-1)
    class Fragile:
        def write(self, number):
            if number % 20 == 7:
                die_once(tmp_path / str(number))
            with open(tmp_path / "log", "a") as log:
                print(number, file=log)

    fragile = Fragile.remote()
    get([fragile.write.remote(number) for number in range(60)])
    assert [*map(int, (tmp_path / "log").read_text().split())] == [*range(60)]


def test_kill_and_a_clean_exit():
    killed, crashed = Log.options(max_restarts=1).remote(), Log.options(max_restarts=1).remote()
    left = Log.options(max_restarts=1).remote()
    pids = get([it.pid.remote() for it in (killed, crashed, left)])
    brokerd.kill(killed)
    brokerd.kill(crashed, no_restart=False)
    left.run.remote(brokerd.exit_actor)
    for actor, fate in [(killed, "was killed by"), (left, "has exited")]:
        with pytest.raises(ActorDied, match=fate):
            get(actor.pid.remote())
    assert get(crashed.pid.remote()) not in pids
    wait_until(lambda: not any(map(is_running, pids)))


def test_a_name_is_taken_once_even_in_a_race():
    def join(number):
        return (
            Log.options(name="shared", get_if_exists=True, lifetime="detached")
            .remote()
            .add.remote(number)
        )

    with brokerd.Workers(3):
        get([remote(join).remote(number) for number in range(6)])
    shared = brokerd.get_actor("shared")
    assert sorted(get(shared.add.remote(6))) == [*range(7)]
    with pytest.raises(brokerd.BrokerError, match="already"):
        Log.options(name="shared").remote()
    brokerd.kill(shared)
    with pytest.raises(brokerd.NotFound):
        brokerd.get_actor("shared")
    assert get(Log.options(name="shared").remote().add.remote(0)) == [0]


CREATOR = """
    import os, sys, brokerd

    @brokerd.remote
    class Named:
        def pid(self):
            return os.getpid()

    options = {"owned": {}, "detached": {"lifetime": "detached", "max_restarts": 1}}
    kept = [Named.options(name=name, **it).remote() for name, it in options.items()]
    print(*brokerd.get([it.pid.remote() for it in kept]))
    sys.stdin.read()
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_actor_ends_with_its_creator_unless_it_is_detached(programs, is_killed):
    creator = programs.start(CREATOR)
    owned_pid, detached_pid = map(int, creator.stdout.readline().split())
    owned = brokerd.get_actor("owned")
    creator.kill() if is_killed else None
    creator.communicate(timeout=DEADLINE)
    wait_until(lambda: not is_running(owned_pid))
    with pytest.raises(ActorDied):
        get(owned.pid.remote())
    detached = brokerd.get_actor("detached")
    assert get(detached.pid.remote()) == detached_pid
    os.kill(detached_pid, signal.SIGKILL)
    successor = get(detached.pid.options(max_task_retries=1).remote())
    brokerd.kill(detached)
    wait_until(lambda: not is_running(successor))


def test_async_methods_and_threads_run_calls_side_by_side():
    @remote
    class Gate:
        def __init__(self):
            self.barrier = asyncio.Barrier(20)

        async def meet(self, refs):
            await self.barrier.wait()
            return await refs[0]

    @remote(max_concurrency=4)
    class Threads:
        def __init__(self):
            self.barrier = threading.Barrier(4)

        def meet(self):
            return self.barrier.wait()

    gate, threads = Gate.remote(), Threads.remote()
    assert get([gate.meet.remote([brokerd.put(n)]) for n in range(20)]) == [*range(20)]
    assert sorted(get([threads.meet.remote() for _ in range(4)])) == [*range(4)]


@pytest.mark.parametrize("is_async", [False, True])
def test_calls_can_be_cancelled(is_async):
    class Sleeper:
        def sleep(self, begun):
            begun.put(1)
            time.sleep(3600)

        def ping(self):
            return "pong"

    class AsyncSleeper(Sleeper):
        async def sleep(self, begun):
            begun.put(1)
            await asyncio.sleep(3600)

    begun = brokerd.Queue()
    sleeper = remote(AsyncSleeper if is_async else Sleeper, max_concurrency=1).remote()
    running, queued = sleeper.sleep.remote(begun), sleeper.sleep.remote(begun)
    begun.get(timeout=DEADLINE)
    for call in (queued, running):
        brokerd.cancel(call)
        with pytest.raises(brokerd.Cancelled):
            get(call)
    assert get(sleeper.ping.remote()) == "pong" and begun.empty()


def test_actors_that_wait_for_each_other_get_an_error():
    def ask(other, *rest):
        return brokerd.get(other.run.remote(ask, *rest) if rest else other.pid.remote())

    one, other = Log.remote(), Log.remote()
    for chain in [(one,), (other, one)]:
        with pytest.raises(ValueError, match="wait"):
            get(one.run.remote(ask, *chain))
    with pytest.raises(ValueError, match="wait"):
        get(one.run.remote(lambda: ask(brokerd.current_actor())))
    assert get(one.run.remote(ask, other)) == get(other.pid.remote())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_restarts": -2}, "from -1"),
        ({"lifetime": "forever"}, "not 'forever'"),
        ({"num_returns": 2}, "no option of an actor"),
        ({"get_if_exists": True}, "needs a name"),
        ({"num_cpus": "1"}, "must be a number"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Log.options(**options).remote()


def test_actors_share_their_creator_s_pool_which_starts_with_its_first_task():
    parent = remote(lambda: os.getppid())

    @remote
    class Submits:
        def ask(self):
            return parent.remote()

        def ping(self):
            pass

    pair = [Submits.remote() for _ in range(2)]
    get([actor.ping.remote() for actor in pair])
    assert sum(it["slots"] for it in brokerd.scheduler_info()["workers"]) == 0
    assert get([actor.ask.remote() for actor in pair]) == [os.getpid()] * 2


def test_a_cycle_through_a_stream_or_an_await_is_an_error():
    @remote
    class Peer:
        def ping(self):
            pass

        def stream(self, other):
            yield brokerd.get(other.ping.remote())

        def read(self, other):
            return [brokerd.get(it) for it in other.stream.remote(brokerd.current_actor())]

    @remote(max_concurrency=1)
    class Alone:
        async def again(self):
            await brokerd.current_actor().again.remote()

    for call in [Peer.remote().read.remote(Peer.remote()), Alone.remote().again.remote()]:
        with pytest.raises(ValueError, match="cycle"):
            get(call)


def test_an_async_generator_runs_without_a_reader_and_a_stray_cancellation_is_an_error():
    @remote
    class Async:
        async def fill(self, queue):
            yield queue.put(1)

        async def stray(self):
            raise asyncio.CancelledError

    actor, queue = Async.remote(), brokerd.Queue()
    actor.fill.options(num_returns=0).remote(queue)
    assert queue.get(timeout=DEADLINE) == 1
    with pytest.raises(brokerd.TaskError, match="stray raised CancelledError"):
        get(actor.stray.remote())
