"""A resumed or healed loader beside one that was never interrupted."""

import io
import itertools
import json
import multiprocessing
import random
from pathlib import Path

import brokerd
import numpy as np
import pytest
from brokerd import data
from support import die, wait_until

torch = pytest.importorskip("torch")
theirs = torch.utils.data
pytestmark = [
    pytest.mark.usefixtures("daemon"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("error:the iterable dataset"),
]

WORKERS = {
    "none": {},
    "two": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def noise():
    return random.randrange(1000), int(np.random.randint(1000)), int(torch.randint(1000, ()))


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def stored(state):
    file = io.BytesIO()
    torch.save(json.loads(json.dumps(state)), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Noisy:
    def __len__(self):
        return 12

    def __getitem__(self, n):
        return n, *noise()


def share():
    info = data.get_worker_info()
    # Of two workers, one runs out long before the other.
    return [range(3), range(3, 12)][info.id] if info and info.num_workers > 1 else range(12)


class Stateless(theirs.IterableDataset):
    def __init__(self, hook=int):
        self.hook = hook

    def __iter__(self):
        for n in random.sample(share(), len(share())):
            self.hook(n)
            yield n, *noise()


class Stateful(Stateless):
    """Its state holds a count of its epochs, and types that JSON lacks."""

    done = epochs = 0

    def __iter__(self):
        for n in share()[self.done :]:
            self.hook(n)
            self.done += 1
            yield n, self.epochs, *noise()
        self.done, self.epochs = 0, self.epochs + 1

    def state_dict(self):
        return {"at": (np.int64(self.done), torch.tensor(self.epochs)), 1: {b"x"}}

    def load_state_dict(self, state):
        assert state[1] == {b"x"} and type(state["at"]) is tuple
        self.done, self.epochs = (number.item() for number in state["at"])


class Cursor:
    def __init__(self, hook):
        self.hook, self.done = hook, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.done == len(share()):
            raise StopIteration
        self.hook(n := share()[self.done])
        self.done += 1
        return n, *noise()

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class StatefulIterator(Stateless):
    def __iter__(self):
        return Cursor(self.hook)


class OwnIterator(Cursor, theirs.IterableDataset):
    def __init__(self, hook=int):
        super().__init__(hook)

    def __iter__(self):
        self.done = 0
        return self


class StatefulSampler:
    """Its order comes from a generator that the loader cannot see, and that is never seeded."""

    def __init__(self):
        self._random, self._left = random.Random(random.random()), []

    def __len__(self):
        return 12

    def __iter__(self):
        self._left = self._left or self._random.sample(range(12), 12)
        while self._left:
            yield self._left.pop()

    def state_dict(self):
        return {"random": self._random.getstate(), "left": self._left}

    def load_state_dict(self, state):
        self._random.setstate(state["random"])
        self._left = state["left"]


class Pairs:
    """A batch sampler that reads ahead in its sampler."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        indices = list(self.sampler)
        yield from zip(indices[::2], indices[1::2], strict=True)


def assert_resumes(make, stops, epochs=3):
    """Stop after each of these numbers of batches, or between epochs, and go on in a new loader."""
    seed_everything(0)
    loader, batches, states = make(), [], []
    for epoch in range(epochs):
        for count, batch in enumerate(loader, 1):
            batches.append(batch)
            if epoch == 1 and count in stops:
                states.append((len(batches), stored(loader.state_dict())))
        if epoch == 1:
            states.append((len(batches), stored(loader.state_dict())))
            last = len(batches)
    for done, state in states:
        seed_everything(1)
        loader = make()
        loader.load_state_dict(state)
        noise()
        remaining = epochs - 1 - (done == last)
        assert [batch for _ in range(remaining) for batch in loader] == batches[done:], done
    assert len(states) == len(stops) + 1


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("order", ["global", "generator", "seed", "stateful", "wrapped"])
def test_an_indexed_dataset_resumes_anywhere_with_its_random_draws(order, workers):
    def make():
        options = {
            "global": {"batch_size": 2, "shuffle": True},
            "generator": {"batch_size": 2, "shuffle": True, "generator": torch.Generator()},
            "seed": {"batch_size": 2, "shuffle": True, "seed": 5},
            "stateful": {"batch_size": 2, "sampler": StatefulSampler()},
            "wrapped": {"batch_sampler": Pairs(StatefulSampler())},
        }[order]
        return data.DataLoader(Noisy(), collate_fn=list, **options, **WORKERS[workers])

    assert_resumes(make, stops=(1, 6))


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("kind", [Stateful, StatefulIterator, OwnIterator, Stateless])
def test_a_stream_resumes_anywhere(kind, workers):
    def make():
        options = WORKERS[workers] | {"replay": kind is Stateless}
        return data.DataLoader(kind(), 2, collate_fn=list, **options)

    assert_resumes(make, stops=(1, 4, 7 if WORKERS[workers] else 6))


@pytest.mark.parametrize("workers", ["none", "persistent"])
def test_a_datapipe_is_replayed_with_its_shuffle(workers):
    def make():
        pipe = theirs.datapipes.iter.IterableWrapper(range(12)).shuffle().sharding_filter()
        options = {"generator": torch.Generator(), "replay": True} | WORKERS[workers]
        return data.DataLoader(pipe, 2, collate_fn=list, **options)

    assert_resumes(make, stops=(3,))


def test_a_normal_deviate_that_numpy_has_kept_is_not_drawn_twice():
    class Normal(Noisy):
        def __getitem__(self, n):
            return np.random.normal() if n % 3 else n

    assert_resumes(lambda: data.DataLoader(Normal(), None, num_workers=1), stops=(2, 3, 4))


def test_a_seeded_stream_resumes():
    assert_resumes(lambda: data.DataLoader(Stateful(), 5, collate_fn=list, seed=0), stops=(1, 3))


@pytest.mark.parametrize("workers", ["none", "two"])
def test_a_stream_with_a_state_loads_nothing_twice(workers):
    loads = torch.zeros(12).share_memory_()
    first = data.DataLoader(Stateful(), 2, **WORKERS[workers])
    seen = torch.cat([batch[0] for batch in itertools.islice(first, 3)])
    second = data.DataLoader(Stateful(lambda n: loads[n].add_(1)), 2, **WORKERS[workers])
    second.load_state_dict(first.state_dict())
    list(second)
    assert loads.tolist() == [n not in seen for n in range(12)]


def test_a_stream_that_cannot_go_on_says_so():
    first = data.DataLoader(Stateless(), 2)
    next(iter(first))
    second = data.DataLoader(Stateless(), 2)
    with pytest.warns(UserWarning, match="starts again.*Stateless has no state"):
        second.load_state_dict(first.state_dict())
    assert len(list(second)) == 6

    first = data.DataLoader(Stateful(), 2)
    next(iter(first))
    with pytest.raises(ValueError, match="number of streams is 1 and this loader's is 2"):
        data.DataLoader(Stateful(), 2, num_workers=2).load_state_dict(first.state_dict())


def test_a_state_that_cannot_be_had_does_not_stop_a_stream(caplog):
    class Broken(Stateful):
        def state_dict(self):
            raise NotImplementedError

    assert len(list(data.DataLoader(Broken(), 2))) == 6
    assert caplog.text.count("cannot save the state") == 1


def test_between_epochs_the_arguments_may_change():
    first, second = (data.DataLoader(range(n), n // 2, True, seed=0) for n in (8, 12))
    list(first)
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == 2


def test_two_resumed_loaders_do_not_share_their_draws():
    def pair():
        return [data.DataLoader(range(30), 30, True, collate_fn=list) for _ in "12"]

    first, second = pair(), pair()
    for saved, loader in zip(first, second, strict=True):
        loader.load_state_dict(saved.state_dict())
    assert list(map(list, first)) == list(map(list, second))


def test_another_rank_takes_the_position_and_keeps_its_own_noise():
    def make(rank):
        torch.manual_seed(rank)
        sampler = theirs.DistributedSampler(Noisy(), 2, rank, shuffle=False)
        return data.DataLoader(Noisy(), None, sampler=sampler, num_workers=1)

    first = make(0)
    epoch = iter(first)
    next(epoch)
    state, second = first.state_dict(), make(1)
    second.load_state_dict(state)
    rest = list(second)
    assert [sample[0] for sample in rest] == [3, 5, 7, 9, 11]
    assert not {tuple(sample[1:]) for sample in rest} & {tuple(sample[1:]) for sample in epoch}


FORMAT_1 = (Path(__file__).parent / "loader-format-1/states.jsonl").read_text().splitlines()


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("number", range(len(FORMAT_1)))
def test_a_state_of_format_1_gives_the_batches_that_followed_it(number, workers):
    saved = json.loads(FORMAT_1[number])
    dataset, options = {
        "seed": (Noisy(), {"shuffle": True}),
        "global": (range(12), {"shuffle": True}),
        "generator": (range(12), {"shuffle": True, "generator": torch.Generator()}),
        "distributed": (range(24), {"sampler": theirs.DistributedSampler(range(24), 2, 1)}),
    }[saved["loader"]]
    if workers == "persistent" and saved["loader"] == "generator":
        # Persistent workers draw no seed between epochs, and this state's loader drew one.
        workers = "two"
    loader = data.DataLoader(dataset, 3, collate_fn=list, **options, **WORKERS[workers])
    loader.load_state_dict(saved["state"])
    assert saved["state"]["version"] == 1 and json.loads(json.dumps(list(loader))) == saved["next"]


def test_a_state_of_a_later_format_is_refused():
    with pytest.raises(ValueError, match="version is 99"):
        data.DataLoader(range(3)).load_state_dict({"version": 99})


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", [Stateful, StatefulIterator, OwnIterator, Stateless])
def test_a_killed_workers_stream_goes_on_where_it_was(kind, persistent):
    loads = torch.zeros(12).share_memory_()

    def count_and_die(n):
        loads[n] += 1
        if (n, loads[n].item()) in [(0, 1), (8, 2)]:
            die()

    def run(hook):
        seed_everything(0)
        options = {"persistent_workers": persistent, "replay": kind is Stateless}
        loader = data.DataLoader(kind(hook), 2, num_workers=2, collate_fn=list, **options)
        return [list(loader), list(loader)]

    assert run(count_and_die) == run(int)
    # Only the batches that were being made are loaded again.
    assert kind is Stateless or loads.tolist() == [3, 2, 2, 2, 2, 2, 2, 3, 3, 2, 2, 2]


@pytest.mark.parametrize("fatal", [0, 7])
def test_a_stream_without_a_state_is_not_replayed_unasked(fatal):
    examples = brokerd.Queue()
    examples.put_many(range(20))
    examples.shutdown()

    class Fed:
        def __iter__(self):
            return (die() if n == fatal else n for n in examples)

    seen = []
    with pytest.raises(brokerd.WorkerLost, match=rf"signal 9 .* sample {fatal},.*replay=True"):
        seen.extend(data.DataLoader(Fed(), None, num_workers=1))
    assert seen == [*range(fatal)] and examples.get() == fatal + 1


def test_a_stream_is_lost_with_an_idle_worker_too_unless_it_has_ended():
    def kill_idle_worker(count):
        epoch = iter(data.DataLoader(Stateless(), num_workers=1, prefetch_factor=count))
        wait_until(lambda: epoch._source._pool._answers.qsize() == count)
        for worker in multiprocessing.active_children():
            worker.kill()
            worker.join()
        return list(epoch)

    with pytest.raises(brokerd.WorkerLost, match="Stateless has no state"):
        kill_idle_worker(2)
    assert len(kill_idle_worker(20)) == 12
