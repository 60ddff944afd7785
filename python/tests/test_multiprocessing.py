"""`brokerd.multiprocessing`: its names, contexts, simple queues and managers."""

import importlib
import multiprocessing
import multiprocessing.pool
import queue
import threading
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import brokerd
import brokerd.multiprocessing as mp
import numpy as np
import pytest
from support import DEADLINE, MIB, die, finish, in_arena, wait_until

pytestmark = pytest.mark.usefixtures("daemon")

OURS = {"JoinableQueue", "Manager", "Pipe", "Pool", "Queue", "SimpleQueue", "get_context"}


@pytest.fixture
def ours(context):
    return mp.get_context(context.get_start_method())


def test_every_other_public_name_is_the_standard_one():
    assert sorted(mp.__all__) == sorted(multiprocessing.__all__)
    differing = {it for it in mp.__all__ if getattr(mp, it) != getattr(multiprocessing, it)}
    assert differing == OURS


@pytest.mark.parametrize("name", ["connection", "context", "managers", "pool", "queues"])
def test_a_replaced_submodule_has_all_the_standard_names(name):
    standard = importlib.import_module(f"multiprocessing.{name}")
    replaced = importlib.import_module(f"brokerd.multiprocessing.{name}")
    assert [it for it in vars(standard) if it[0] != "_" and not hasattr(replaced, it)] == []
    assert set(standard.__all__) <= set(getattr(replaced, "__all__", ()))


def test_other_submodules_are_the_standard_ones(programs):
    output = programs.run("""
        from brokerd.multiprocessing.shared_memory import SharedMemory
        from brokerd.multiprocessing import util
        import brokerd.multiprocessing.dummy.connection as dummy
        import brokerd.multiprocessing as mp
        import sys

        print(SharedMemory.__module__, mp.synchronize.__name__, hasattr(mp, "nothing"))
        print(*(it is sys.modules[it.__spec__.name] for it in (util, dummy)), dummy.__spec__.name)
    """)
    assert output.split() == [
        *("multiprocessing.shared_memory", "multiprocessing.synchronize", "False"),
        *("True", "True", "multiprocessing.dummy.connection"),
    ]


def test_the_registered_names_change_nothing_for_other_code(programs):
    output = programs.run("""
        import multiprocessing as standard

        before = standard.get_all_start_methods()
        import brokerd.multiprocessing as mp

        assert standard.get_context("brokerd") is mp.get_context(before[0])
        assert standard.get_context("brokerd-fork") is mp.get_context("fork")
        assert standard.get_all_start_methods() == before
        assert standard.get_start_method(allow_none=True) is None
        mp.set_start_method("spawn")
        assert standard.get_context("brokerd") is mp.get_context() is mp.get_context("spawn")
        print(type(standard.get_context()).__module__, type(standard.Pipe()[0]).__module__)
        try:
            standard.get_context("brokerd-thread")
        except ValueError as error:
            print(error)
    """)
    assert output.splitlines() == [
        "multiprocessing.context multiprocessing.connection",
        "cannot find context for 'brokerd-thread'",
    ]


def double(inbox, outbox):
    outbox.put(inbox.get() * 2)


def test_a_context_makes_our_queues_for_its_processes(ours):
    inbox, outbox = ours.JoinableQueue(), ours.SimpleQueue()
    assert isinstance(inbox, brokerd.JoinableQueue) and isinstance(ours.Queue(), brokerd.Queue)
    assert isinstance(ours, multiprocessing.context.BaseContext) and ours.get_context() is ours
    child = ours.Process(target=double, args=(inbox, outbox))
    child.start()
    inbox.put(np.ones(MIB))
    finish(child)
    result = outbox.get()
    assert in_arena(result) and (result == 2).all() and outbox.empty()


def test_the_standard_pools_run_on_our_contexts(ours):
    with ProcessPoolExecutor(2, mp_context=ours) as executor:
        assert in_arena(executor.submit(np.ones, MIB).result(DEADLINE))
        with pytest.raises(TypeError, match="pickle"):
            executor.submit(threading.Lock).result(DEADLINE)
        with pytest.raises(BrokenProcessPool):
            executor.submit(die).result(DEADLINE)
    with multiprocessing.pool.Pool(2, context=ours) as pool:
        assert pool.map_async(abs, range(-50, 0)).get(DEADLINE) == list(range(50, 0, -1))
        pool.map_async(abs, range(2000), 1)


def test_a_killed_reader_of_a_simple_queue_holds_up_nobody(start):
    items = mp.SimpleQueue()
    victim = start(items.get)
    wait_until(lambda: items._items.info()["waiting_consumers"] == 1)
    victim.kill()
    victim.join(DEADLINE)
    with pytest.raises(TypeError):
        items.put(threading.Lock())
    assert multiprocessing.connection.wait([items._reader], 0) == []
    items.put("item")
    assert multiprocessing.connection.wait([items._reader], 0) == [items._reader]
    assert items.get() == "item" and items.empty()

    items.close()
    for call in (items.get, items.empty, lambda: items.put(1)):
        with pytest.raises(OSError, match="closed"):
            call()


@pytest.mark.parametrize(("kind", "after_get"), [(mp.Queue, 99), (mp.JoinableQueue, 100)])
def test_unfinished_tasks_counts_what_join_waits_for(kind, after_get, start):
    jobs = kind()
    jobs.put_many(range(100))
    finish(start(jobs.get))
    assert jobs.unfinished_tasks == after_get
    with jobs.claim():
        assert jobs.unfinished_tasks == after_get
    assert jobs.unfinished_tasks == after_get - 1
    if kind is mp.JoinableQueue:
        jobs.task_done()
        assert jobs.unfinished_tasks == 98


def answer(table):
    jobs = table["jobs"]
    table["replies"][0].put(item=jobs.get() + 1)
    jobs.task_done()


def test_a_managers_queues_are_ours_and_live_in_its_containers(ours):
    with ours.Manager() as manager:
        table = manager.dict(jobs=manager.Queue(), replies=manager.list([manager.JoinableQueue(1)]))
        child = ours.Process(target=answer, args=[table])
        child.start()
        jobs, replies = table["jobs"], table["replies"][0]
        jobs.put(np.zeros(MIB))
        jobs.join(DEADLINE)
        with pytest.raises(queue.Full):
            replies.put_nowait(None)
        reply = replies.get()
        assert in_arena(reply) and (reply == 1).all()
        finish(child)


@pytest.mark.parametrize("package", [mp, multiprocessing], ids=["ours", "standard"])
def test_a_managers_queue_is_an_argument_of_a_pools_task(package):
    inbox, outbox = mp.Manager().Queue(), mp.Manager().Queue()
    inbox.put(21)
    with package.Pool(1) as pool:
        pool.apply(double, (inbox, outbox))
    assert outbox.get(timeout=DEADLINE) == 42


def test_a_managers_end_is_noticed_as_with_a_standard_one(start):
    def wait_for_end(jobs):
        with pytest.raises(EOFError):
            jobs.get()

    with mp.Manager() as manager:
        jobs = manager.Queue()
        child = start(wait_for_end, jobs)
        assert not jobs.is_shutdown
    finish(child)
    assert jobs.is_shutdown
    with pytest.raises(BrokenPipeError):
        jobs.put(1)


def poll_until_the_manager_ends(jobs, begun):
    jobs.get()
    begun.put(None)
    with pytest.raises(BrokenPipeError):
        jobs.join(DEADLINE)
    for ask in [jobs.empty, jobs.qsize, jobs.full, jobs.task_done]:
        with pytest.raises(BrokenPipeError):
            ask()


def test_an_ended_managers_queue_does_not_look_drained(ours):
    begun = ours.Queue()
    with ours.Manager() as manager:
        jobs = manager.Queue()
        jobs.put(1)
        jobs.put(2)
        child = ours.Process(target=poll_until_the_manager_ends, args=[jobs, begun])
        child.start()
        begun.get(timeout=DEADLINE)
    finish(child)
    with pytest.raises(BrokenPipeError):
        jobs.empty()


def test_a_managers_queue_that_the_program_shut_down_still_answers():
    with mp.Manager() as manager:
        jobs = manager.Queue()
        jobs.shutdown()
        jobs.join(DEADLINE)
        assert jobs.empty() and not jobs.full()


def test_gymnasiums_vector_environment_gives_the_same_results(programs):
    pytest.importorskip("gymnasium")
    output = programs.run("""
        import hashlib
        import gymnasium as gym
        import numpy as np
        import brokerd.multiprocessing

        class Noise(gym.Env):
            observation_space = gym.spaces.Box(0, 255, (210, 160, 3), np.uint8)
            action_space = gym.spaces.Discrete(4)

            def look(self):
                return self.np_random.integers(0, 256, (210, 160, 3), np.uint8)

            def reset(self, *, seed=None, options=None):
                super().reset(seed=seed)
                return self.look(), {}

            def step(self, action):
                ends = self.np_random.random() < 0.1
                return self.look(), float(action), ends, False, {"action": action}

        def play(context):
            envs = gym.vector.AsyncVectorEnv([Noise] * 3, shared_memory=False, context=context)
            digest = hashlib.sha256(envs.reset(seed=1)[0])
            for step in range(50):
                *arrays, info = envs.step(np.arange(step, step + 3) % 4)
                for array in (*arrays, *info.values()):
                    digest.update(array)
            shared = [pipe._shared for pipe in envs.parent_pipes if context != "fork"]
            queued = sum(it.incoming.queue.info()["totals"]["put"] for it in shared)
            envs.close()
            return digest.hexdigest(), queued

        (standard, _), (ours, queued) = play("fork"), play("brokerd-fork")
        print(standard == ours, queued)
    """)
    assert output == "True 153"
