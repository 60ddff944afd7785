"""The loader with samples that are slow, raise, crash or hang, and with little memory."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

import brokerd
import numpy as np
import pytest
from brokerd import data
from support import DEADLINE, MIB, assert_drains, die, is_running, wait_until

pytestmark = [
    pytest.mark.usefixtures("daemon"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


class Samples:
    """The numbers up to `count`, each after a call of its hook, if it has one."""

    def __init__(self, count, hooks, make=int):
        self.count, self.hooks, self.make = count, hooks, make

    def __len__(self):
        return self.count

    def __getitem__(self, n):
        self.hooks.get(n, int)()
        return self.make(n)


class Together(Samples):
    def __getitems__(self, indices):
        return [self[n] for n in indices]


class Stream:
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        info = data.get_worker_info()
        for n in range(info.id, len(self.samples), info.num_workers):
            yield self.samples[n]


class Odd(Exception):
    def __init__(self, path, code):
        super().__init__(f"{path} is odd")
        self.code = code


def fail():
    raise Odd("a.jpg", 7)


def hang():
    threading.Event().wait()


def once(path, action):
    def hook():
        if not path.exists():
            path.touch()
            action()

    return hook


def flat(batches):
    return [int(n) for batch in batches for n in batch]


@pytest.mark.parametrize("seed", [None, 0])
def test_a_batch_waits_for_its_own_worker_while_another_is_free(seed, tmp_path):
    last = tmp_path / "last"
    hooks = {0: lambda: wait_until(last.exists), 7: last.touch}
    samples = Samples(8, hooks, lambda _: data.get_worker_info().id)
    assert flat(data.DataLoader(samples, num_workers=2, prefetch_factor=4, seed=seed)) == [0, 1] * 4


def test_out_of_order_a_slow_batch_holds_up_nothing_and_is_resumed(tmp_path):
    go = tmp_path / "go"
    samples = Samples(12, {1: lambda: wait_until(go.exists)})
    loader = data.DataLoader(samples, num_workers=2, in_order=False)
    epoch = iter(loader)
    assert flat(next(epoch) for _ in range(8)) == [0, *range(2, 9)]
    resumed = data.DataLoader(samples)
    resumed.load_state_dict(loader.state_dict())
    go.touch()
    assert sorted(flat(epoch)) == flat(resumed) == [1, 9, 10, 11]


@pytest.mark.arena("16MiB")
@pytest.mark.parametrize("late_size", [3 * MIB, 12 * MIB])
def test_later_and_kept_batches_leave_room_for_a_late_one(late_size, tmp_path):
    def make(n):
        return np.full(late_size if n == 0 else 3 * MIB, n, np.uint8)

    last = tmp_path / "last"
    samples = Samples(10, {0: lambda: wait_until(last.exists), 9: last.touch}, make)
    batches = list(data.DataLoader(samples, num_workers=2, prefetch_factor=5, seed=0))
    assert [(int(b.min()), int(b.max())) for b in batches] == [(n, n) for n in range(10)]
    del batches
    assert_drains()


@pytest.mark.parametrize("collate", [None, np.stack], ids=["default", "custom"])
@pytest.mark.parametrize(
    "spill_size",
    [
        pytest.param(it, marks=pytest.mark.arena("16MiB", "--spill-size", it))
        for it in ["0", "1GiB"]
    ],
)
def test_a_batch_may_be_larger_than_the_arena(collate, spill_size):
    samples = Samples(9, {}, lambda n: np.full(9 * MIB, n, np.uint8))
    batches = data.DataLoader(samples, 2, num_workers=2, collate_fn=collate, timeout=DEADLINE)
    rows = [(len(row), int(row.min()), int(row.max())) for batch in batches for row in batch]
    assert rows == [(9 * MIB, n, n) for n in range(9)]
    assert_drains()


@pytest.mark.parametrize("persistent", [False, True])
def test_leaving_an_epoch_early_leaks_nothing(persistent, monkeypatch):
    # The batch of a worker that is held up for longer stays until the next epoch.
    monkeypatch.setattr("brokerd.data._pool.GRACE_SECONDS", DEADLINE)
    samples = Samples(40, {}, lambda n: np.full(100_000, n))
    loader = data.DataLoader(samples, 2, num_workers=2, persistent_workers=persistent)
    for _ in range(5):
        assert int(next(iter(loader))[0, 0]) == 0
        assert_drains()
    assert len(multiprocessing.active_children()) == 2 * persistent
    unfinished = iter(loader)
    next(unfinished)
    assert flat(batch[:, 0] for batch in loader) == [*range(40)]
    del loader, unfinished
    assert multiprocessing.active_children() == []
    assert_drains()


def test_an_unsharded_stream_draws_a_warning():
    class Unsharded:
        def __iter__(self):
            return iter(range(2))

    with pytest.warns(UserWarning, match="Unsharded is not sharded") as caught:
        assert flat(data.DataLoader(Unsharded(), num_workers=2)) == [0, 0, 1, 1]
    assert [it.filename for it in caught if it.category is UserWarning] == [__file__]


@pytest.mark.parametrize("kind", [Samples, Together, lambda *args: Stream(Samples(*args))])
@pytest.mark.parametrize("seed", [0, None])
def test_a_killed_workers_batch_is_redone_alike(kind, seed, tmp_path):
    make_loader = data.DataLoader

    def run(hooks):
        dataset = kind(24, hooks, lambda n: n + np.random.random())
        np.random.seed(0)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(0)
        loader = make_loader(dataset, 2, num_workers=2, seed=seed, replay=True)
        return [batch.tolist() for batch in loader]

    assert run({n: once(tmp_path / str(n), die) for n in (0, 9, 23)}) == run({})
    assert len(list(tmp_path.iterdir())) == 3


def test_kills_at_any_moment_lose_and_repeat_nothing():
    samples, seen = Samples(120, {}, lambda n: np.full(50_000, n)), []
    for batch in data.DataLoader(samples, 2, num_workers=3):
        seen += flat([batch[:, -1]])
        if len(seen) % 16 == 0:
            workers = multiprocessing.active_children()
            for worker in workers[: 1 + len(seen) % 3]:
                worker.kill()
    assert seen == [*range(120)]


@pytest.mark.parametrize("kind", [Samples, Together])
@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_names_its_sample_and_the_epoch_can_go_on(workers, kind):
    epoch = iter(data.DataLoader(kind(9, {4: fail}), 3, num_workers=workers))
    assert flat([next(epoch)]) == [0, 1, 2]
    with pytest.raises(Odd, match=r"^a.jpg is odd \(in sample 4\)$") as caught:
        next(epoch)
    assert caught.value.code == 7
    assert "in fail" in "".join(traceback.format_exception(caught.value))
    assert flat(epoch) == [6, 7, 8]


@pytest.mark.parametrize(
    ("hook", "kind", "text"),
    [
        (lambda: open("/no/such"), FileNotFoundError, "sample 1.*/no/such"),  # noqa: SIM115
        (lambda: next(iter([])), RuntimeError, "StopIteration.*sample 1"),
        (lambda: {}[5], KeyError, "5.*sample 1"),
    ],
)
def test_exceptions_of_every_form_name_the_sample(hook, kind, text):
    with pytest.raises(kind) as caught:
        list(data.DataLoader(Samples(3, {1: hook}), num_workers=1))
    assert caught.match(text) and "sample 1" in str(caught.value)


@pytest.mark.parametrize("kind", [Samples, Together])
def test_a_sample_that_keeps_crashing_is_named(kind):
    with pytest.raises(brokerd.WorkerLost, match=r"signal 9 .* in sample 5,"):
        list(data.DataLoader(kind(9, {5: die}), 3, num_workers=2))


def test_a_stream_cannot_skip_what_would_end_it():
    for hook, kind in [(die, brokerd.WorkerLost), (fail, Odd)]:
        loader = data.DataLoader(Stream(Samples(9, {5: hook})), num_workers=2, on_error="skip")
        with pytest.raises(kind, match="sample 2 of worker 1"):
            list(loader)


def test_a_sample_that_hangs_is_named(tmp_path):
    begun = tmp_path / "begun"
    epoch = iter(data.DataLoader(Samples(3, {1: once(begun, hang)}), 3, num_workers=1, timeout=1))
    wait_until(begun.exists)
    with pytest.raises(TimeoutError, match=r"timed out after 1 seconds in sample 1$"):
        list(epoch)
    assert multiprocessing.active_children() == []


@pytest.mark.parametrize("kind", [Samples, Together])
def test_skipping_goes_on_and_lists_the_samples(kind, caplog):
    hooks = {1: fail, 3: die, 4: fail, 5: fail, 7: hang}
    loader = data.DataLoader(kind(10, hooks), 3, num_workers=2, timeout=3, on_error="skip")
    assert [batch.tolist() for batch in loader] == [[0, 2], [6, 8], [9]]
    assert sorted(loader.skipped) == [1, 3, 4, 5, 7] and "a.jpg is odd" in caplog.text

    loader = data.DataLoader(kind(4, {2: fail}), 2, on_error="skip")
    assert (flat(loader), loader.skipped) == ([0, 1, 3], [2])


def test_a_worker_goes_before_its_trainer_when_memory_runs_out():
    def adjustment(_):
        return int(Path("/proc/self/oom_score_adj").read_text())

    (of_worker,) = data.DataLoader(Samples(1, {}, adjustment), None, num_workers=1)
    assert of_worker > adjustment(0) or of_worker == 1000


def test_a_worker_that_cannot_start_is_an_error():
    for hook, kind, text in [(fail, Odd, "worker_init_fn"), (die, brokerd.WorkerLost, "starting")]:
        loader = data.DataLoader(range(4), num_workers=1, worker_init_fn=lambda _, f=hook: f())
        with pytest.raises(kind, match=text):
            list(loader)


def test_a_batch_that_cannot_be_pickled_is_an_error():
    with pytest.raises(TypeError, match=r"pickle.*samples \[0\]"):
        list(data.DataLoader(range(2), num_workers=1, collate_fn=lambda _: threading.Lock()))


def test_the_daemons_death_is_an_error(daemon):
    epoch = iter(data.DataLoader(range(1000), num_workers=2))
    daemon.kill()
    with pytest.raises(brokerd.Disconnected):
        list(epoch)
    assert multiprocessing.active_children() == []


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_end_with_the_trainer_even_in_native_code(method, programs):
    source = """
        import ctypes, os, sys
        sys.modules["torch"] = None
        from brokerd import data

        class Stuck:
            def __len__(self): return 2
            def __getitem__(self, n):
                os.write(1, b"%d\\n" % os.getpid())
                ctypes.PyDLL(None).sleep(1000)  # keeps the GIL

        if __name__ == "__main__":
            list(data.DataLoader(Stuck(), num_workers=2, multiprocessing_context=sys.argv[1]))
    """
    trainer = programs.start(source, method)
    workers = [int(trainer.stdout.readline()) for _ in range(2)]
    os.kill(trainer.pid, signal.SIGKILL)
    trainer.wait(DEADLINE)
    wait_until(lambda: not any(map(is_running, workers)))
