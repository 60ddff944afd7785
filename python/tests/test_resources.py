"""Processors, GPUs and named resources, and how a pool's workers are set up."""

import os
import time

import brokerd
import pytest
from brokerd import Workers, remote
from support import DEADLINE, wait_until

pytestmark = pytest.mark.usefixtures("daemon")


def get(refs):
    return brokerd.get(refs, timeout=DEADLINE)


def waiting_for(name):
    return sum(it["waiting"] for it in brokerd.scheduler_info()["resources"] if it["name"] == name)


@remote
def hold(begun, gate, label=None):
    begun.put(label or os.environ.get("CUDA_VISIBLE_DEVICES"))
    gate.get()


@remote
class Holder:
    def variable(self, name):
        return os.environ.get(name)


def test_a_named_resource_admits_only_so_many():
    begun, gate = brokerd.Queue(), brokerd.Queue()
    with Workers(3, resources={"db": 1}):
        for number in range(1, 4):
            hold.options(resources={"db": 0.5}).remote(begun, gate, number)
        assert {begun.get(timeout=DEADLINE), begun.get(timeout=DEADLINE)} == {1, 2}
        assert waiting_for("db") == 1 and get(remote(abs).remote(-1)) == 1
        gate.put_many([None] * 3)
        assert begun.get(timeout=DEADLINE) == 3


def test_each_holder_sees_only_its_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    begun, gate = brokerd.Queue(), brokerd.Queue()
    with Workers(2):
        halves = [Holder.options(num_gpus=0.5).remote() for _ in range(2)]
        assert get([it.variable.remote("CUDA_VISIBLE_DEVICES") for it in halves]) == ["5", "5"]
        hold.options(num_gpus=1).remote(begun, gate)
        assert begun.get(timeout=DEADLINE) == "7"
        both = hold.options(num_gpus=2).remote(begun, gate)
        gate.put_many([None] * 2)
        wait_until(lambda: waiting_for("GPU") == 1)
        del halves
        assert begun.get(timeout=DEADLINE) == "5,7" and get(both) is None


@pytest.mark.parametrize("needs", [{"num_cpus": 3}, {"num_gpus": 1}, {"resources": {"db": 1}}])
def test_a_need_that_can_never_be_met_fails_at_once(needs):
    with Workers(2, num_gpus=0):
        with pytest.raises(ValueError, match="can never be met"):
            get(remote(abs).options(**needs).remote(1))
        with pytest.raises(ValueError, match="can never be met"):
            Holder.options(**needs).remote()


def test_a_large_need_is_not_starved():
    begun, gate = brokerd.Queue(), brokerd.Queue()
    with Workers(2):
        hold.remote(begun, gate, "first")
        assert begun.get(timeout=DEADLINE) == "first"
        hold.options(num_cpus=2).remote(begun, gate, "large")
        for _ in range(10):
            hold.remote(begun, gate, "small")
        gate.put_many([None] * 12)
        assert begun.get(timeout=DEADLINE) == "large"


def test_a_task_that_waits_gives_its_processors_back():
    @remote(num_cpus=2)
    def depth(n):
        return brokerd.get(depth.remote(n - 1)) + 1 if n else brokerd.get(remote(abs).remote(0))

    with Workers(2):
        assert get(depth.remote(2)) == 2


def test_threads_default_to_a_worker_s_share_unless_the_user_has_chosen(monkeypatch):
    names, processors = (
        ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"],
        len(os.sched_getaffinity(0)),
    )
    threads = remote(lambda: {os.environ.get(name) for name in names})
    for name in names:
        monkeypatch.delenv(name, raising=False)
    with Workers(1):
        assert get(threads.remote()) == {str(processors)}
    with Workers(processors + 1):
        assert get([threads.remote(), threads.options(num_cpus=2).remote()]) == [{"1"}, {"2"}]
        assert get(Holder.remote().variable.remote(names[0])) == "1"
    monkeypatch.setenv(names[0], "3")
    with Workers(1):
        assert get(threads.remote()) == {"3", None}


def test_an_initializer_sets_each_worker_up(programs):
    source = """
        import os, brokerd

        MODEL = None

        def load(name):
            global MODEL
            MODEL = name

        @brokerd.remote
        def predict():
            return MODEL

        with brokerd.Workers(2, load, ("small",)):
            print(brokerd.get(predict.remote()))
            brokerd.remote(os._exit).remote(1)
            print(*brokerd.get([predict.remote(), predict.options(num_cpus=2).remote()]))
    """
    assert programs.run(source).split() == ["small"] * 3


def test_a_failing_initializer_fails_the_pool(capfd):
    with pytest.raises(brokerd.WorkerLost, match="die as they start"):
        Workers(1, time.sleep, ("long",))
    assert "TypeError" in capfd.readouterr().err


def test_an_actor_takes_nothing_before_its_arguments_are_ready():
    @remote(resources={"db": 1})
    class Keeps:
        def __init__(self, value):
            self.value = value

        def read(self):
            return self.value

    with Workers(1, resources={"db": 1}):
        start = brokerd.Promise()
        actor = Keeps.remote(remote(resources={"db": 1})(lambda x: x + 1).remote(start.ref))
        start.fulfil(1)
        assert get(actor.read.remote()) == 2


def test_a_task_with_its_own_process_outlives_its_submitter_and_ends_with_its_pool():
    inner = remote(num_cpus=2)(lambda: 7)
    with Workers(2) as pool:
        assert get(remote(num_cpus=2)(lambda: inner.remote()).remote()) == 7
        begun, gate = brokerd.Queue(), brokerd.Queue()
        unfinished = [hold.options(num_cpus=2).remote(begun, gate) for _ in range(2)]
        begun.get(timeout=DEADLINE)
        pool.terminate()
        for ref in unfinished:
            with pytest.raises(brokerd.WorkerLost, match="with its pool"):
                get(ref)


def test_a_need_of_two_resources_is_not_passed_for_ever():
    with Workers(3, resources={"a": 1, "b": 1}):
        begun, gates = brokerd.Queue(), [brokerd.Queue() for _ in range(2)]
        hold.options(resources={"a": 1}).remote(begun, gates[0], "a")
        assert begun.get(timeout=DEADLINE) == "a"
        hold.options(resources={"a": 1, "b": 1}).remote(begun, gates[1], "both")
        hold.options(resources={"b": 1}).remote(begun, gates[1], "b")
        wait_until(lambda: waiting_for("b") == 2)
        gates[0].put(None)
        gates[1].put_many([None, None])
        assert [begun.get(timeout=DEADLINE) for _ in range(2)] == ["both", "b"]


def test_a_part_of_a_gpu_that_only_an_actor_s_end_would_free_lets_others_pass(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with Workers(1):
        holders = [Holder.options(num_gpus=0.6).remote() for _ in range(3)]
        assert get(remote(num_gpus=0.25)(lambda: 1).remote()) == 1
        assert len(holders) - 2 == waiting_for("GPU")


@pytest.mark.parametrize("needs", [{"resources": {"db": 1}}, {"num_gpus": 1}])
def test_a_task_that_needs_what_its_waiting_parent_holds_fails(needs, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    child = remote(**needs)(lambda *_: "ran")

    def wait():
        return brokerd.get(child.remote())

    def wait_behind_an_argument():
        return brokerd.get(child.remote(remote(time.sleep).remote(0.1)))

    @remote(**needs)
    class Parent:
        def method(self):
            return wait()

    with Workers(2, resources={"db": 1}):
        for parent in wait, wait_behind_an_argument:
            with pytest.raises(ValueError, match="whose holders wait for it"):
                get(remote(**needs)(parent).remote())
        assert get(remote(**needs)(lambda: child.remote()).remote()) == "ran"
        with pytest.raises(ValueError, match="whose holders wait for it"):
            get(Parent.remote().method.remote())


def test_a_task_that_needs_the_processors_of_a_waiting_actor_fails():
    @remote(num_cpus=2)
    class Parent:
        def method(self):
            return brokerd.get(remote(abs).remote(-1))

    with Workers(2), pytest.raises(ValueError, match="whose holders wait for it"):
        get(Parent.remote().method.remote())


def test_parts_of_two_gpus_do_not_add_up_for_a_child(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    begun, gate = brokerd.Queue(), brokerd.Queue()

    @remote(num_gpus=0.6)
    def parent():
        hold(begun, gate)
        try:
            return brokerd.get(remote(num_gpus=0.6)(lambda: "ran").remote())
        except ValueError:
            return "refused"

    with Workers(4):
        parents = [parent.remote(), parent.remote()]
        assert {begun.get(timeout=DEADLINE) for _ in parents} == {"0", "1"}
        gate.put_many([None, None])
        assert sorted(get(parents)) == ["ran", "refused"]


def test_a_task_waits_for_a_resource_that_another_holder_will_free():
    begun, gate = brokerd.Queue(), brokerd.Queue()
    one = {"resources": {"db": 1}}
    child = remote(**one)(lambda: "ran")
    with Workers(3, resources={"db": 2}):
        hold.options(**one).remote(begun, gate, 1)
        begun.get(timeout=DEADLINE)
        parent = remote(**one)(lambda: brokerd.get(child.remote())).remote()
        wait_until(lambda: waiting_for("db") == 1)
        assert brokerd.wait([parent], timeout=0.3)[0] == []
        gate.put(None)
        assert get(parent) == "ran"
