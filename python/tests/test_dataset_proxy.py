import multiprocessing
import os
import sys
import threading
import traceback
from pathlib import Path

import brokerd
import numpy as np
import pytest
from brokerd import data
from support import DEADLINE, assert_drains, die, in_arena, is_running, wait_until

pytestmark = pytest.mark.usefixtures("daemon")


@pytest.fixture(params=[data.spawn_process, data.spawn_thread], ids=["process", "thread"])
def spawn(request):
    return request.param


class Results:
    """An indexed dataset of what its functions return. It has no `__iter__`."""

    def __init__(self, *functions):
        self.functions = functions

    def __len__(self):
        return len(self.functions)

    def __getitem__(self, index):
        return self.functions[index]()


class Gated:
    def __init__(self, gate):
        self.gate = gate

    def __iter__(self):
        wait_until(Path(self.gate).exists)
        yield from (None, np.ones(100_000))


class Unloadable(list):
    def __reduce__(self):
        return int, ("not a number",)


def test_it_iterates_resets_and_indexes_a_copy(spawn):
    original = [0, 1, 2, 3]
    with spawn(original) as proxy:
        original.clear()
        first = iter(proxy)
        assert (next(first), len(proxy), proxy[-1], next(first)) == (0, 4, 3, 1)
        assert proxy.poll(DEADLINE)
        assert list(proxy) == list(proxy) == [0, 1, 2, 3]
        assert next(proxy, "exhausted") == "exhausted"
        with pytest.raises(RuntimeError, match="reset"):
            next(first)
    with pytest.raises(ValueError, match="closed"):
        proxy[0]


def test_every_start_method_works(context):
    with data.spawn_process(Results(os.getpid), context) as proxy:
        (pid,) = proxy
        assert pid != os.getpid() and is_running(pid)
    assert not is_running(pid)


def test_polling_does_not_block(spawn, tmp_path):
    with spawn(Gated(tmp_path / "gate")) as proxy:
        items = iter(proxy)
        assert not proxy.poll() and not proxy.poll(0.01)
        (tmp_path / "gate").touch()
        wait_until(proxy.poll)
        assert next(items) is None and in_arena(next(items))
        with pytest.raises(TypeError, match="len"):
            len(proxy)
        assert items.poll(DEADLINE) and list(items) == []
    assert_drains()


def test_exceptions_arrive_with_their_tracebacks_and_the_worker_goes_on(spawn):
    with spawn(Results(lambda: 1 / 0, threading.Lock, lambda: "fine")) as proxy:
        with pytest.raises(IndexError) as caught:
            proxy[3]
        assert "self.functions[index]" in "".join(traceback.format_exception(caught.value))
        items = iter(proxy)
        with pytest.raises(ZeroDivisionError):
            next(items)
        with pytest.raises(TypeError, match="pickle"):
            next(items)
        assert list(items) == ["fine"]


def test_a_sample_that_raises_stop_iteration_is_not_the_end_of_the_data(spawn):
    with spawn(Results(int, iter([]).__next__, int)) as proxy:
        with pytest.raises(RuntimeError, match=r"StopIteration \(in sample 1\)"):
            list(proxy)
        assert next(proxy) == 0


def test_what_cannot_be_served_is_a_clear_error(spawn):
    for wrong in (5, None, list):
        with pytest.raises(TypeError, match="__iter__ or __getitem__"):
            spawn(wrong)
    with pytest.raises(TypeError, match="cloudpickle fails too"):
        spawn([threading.Lock()])
    with pytest.raises(ValueError, match="not a number"):
        spawn(Unloadable())


def test_collection_ends_the_worker_once_its_iterator_has_gone_too(spawn):
    before = set(threading.enumerate())
    items = iter(spawn(range(3)))
    assert list(items) == [0, 1, 2]
    del items
    wait_until(lambda: set(threading.enumerate()) <= before)
    assert multiprocessing.active_children() == []


def test_closing_ends_a_stuck_process(tmp_path):
    with data.spawn_process(Gated(tmp_path / "never")) as proxy:
        assert not proxy.poll(0.1)
    assert multiprocessing.active_children() == []


def test_a_dead_worker_is_not_the_end_of_the_data():
    with data.spawn_process(Results(die)) as proxy:
        for _ in range(2):
            with pytest.raises(brokerd.WorkerLost):
                next(proxy)


def test_only_the_worker_is_limited_to_one_thread(spawn):
    torch = pytest.importorskip("torch")
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with spawn(Results(lambda: sys.modules["torch"].get_num_threads())) as proxy:
            assert (proxy[0], torch.get_num_threads()) == (1, 2)
    finally:
        torch.set_num_threads(before)
