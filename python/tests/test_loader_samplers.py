"""Samplers, datasets and subclasses that keep state in their own ways."""

import itertools
import json
import random
from collections import OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
from brokerd import data
from brokerd.data._state import portable

torch = pytest.importorskip("torch")
theirs = torch.utils.data
pytestmark = pytest.mark.usefixtures("daemon")

PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def flat(batches):
    return [int(n) for batch in batches for n in batch]


def resume(make, state):
    loader = make()
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


class Reshuffled(list):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch
        random.shuffle(self)


def test_persistent_workers_share_the_shuffle_that_set_epoch_makes():
    dataset = Reshuffled(range(12))
    loader = data.DataLoader(dataset, 2, **PERSISTENT)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        assert flat(loader) == dataset


class SelfCounting(theirs.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.epoch += 1
        yield self.epoch * 10 + theirs.get_worker_info().id


def test_a_stream_that_counts_its_own_epochs_goes_on_counting():
    loader = data.DataLoader(SelfCounting(), **PERSISTENT)
    assert [flat(loader) for _ in range(3)] == [[10, 11], [20, 21], [30, 31]]


class Buckets:
    """Shuffles each bucket only when it gets there."""

    def __init__(self, generator):
        self.shuffler = generator

    def __len__(self):
        return 24

    def __iter__(self):
        for start in range(0, 24, 6):
            bucket = list(range(start, start + 6))
            self.shuffler.shuffle(bucket)
            yield from bucket


@pytest.mark.parametrize("kind", [random.Random, np.random.RandomState, np.random.default_rng])
def test_a_samplers_own_generator_is_restored(kind):
    def make():
        return data.DataLoader(range(24), 2, sampler=Buckets(kind(0)))

    loader = make()
    list(loader)
    epoch = iter(loader)
    list(itertools.islice(epoch, 7))
    resumed = resume(make, loader.state_dict())
    assert [flat(resumed), flat(resumed)] == [flat(epoch), flat(loader)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_that_gives_another_order_loses_no_sample(workers):
    def make():
        return data.DataLoader(range(24), 2, sampler=Buckets(random), num_workers=workers)

    random.seed(0)
    loader = make()
    list(itertools.islice(loader, 10))
    with pytest.warns(UserWarning, match="another order"):
        assert sorted(flat(resume(make, loader.state_dict()))) == [*range(24)]


def test_a_state_from_the_last_batch_fits_any_next_epoch():
    def make(batch_size=2, epoch=0):
        sampler = theirs.DistributedSampler(range(12), 1, 0)
        sampler.set_epoch(epoch)
        return data.DataLoader(range(12), batch_size, sampler=sampler)

    loader = make()
    list(itertools.islice(loader, 6))
    state, expected = loader.state_dict(), flat(make(epoch=1))
    assert flat(resume(lambda: make(epoch=1), state)) == expected
    for batch_size in (2, 3):
        resumed = resume(lambda size=batch_size: make(size), state)
        resumed.sampler.set_epoch(1)
        assert flat(resumed) == expected


def test_a_seed_that_is_added_between_epochs_counts():
    loader = data.DataLoader(range(4))
    list(loader)
    assert resume(lambda: data.DataLoader(range(4), seed=7), loader.state_dict()).seed == 7


class Holder(theirs.IterableDataset):
    def __init__(self, held=None):
        self.held, self.done = held, 0

    def __iter__(self):
        while self.done < 4:
            self.done += 1
            yield self.done

    def state_dict(self):
        return {"held": self.held, "done": self.done}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_streams_state_can_hold_the_standard_containers():
    held = [deque([1], 3), OrderedDict(a=Path("b")), frozenset("c")]
    loader = data.DataLoader(Holder(held))
    next(iter(loader))
    resumed = resume(lambda: data.DataLoader(Holder()), portable(loader.state_dict()))
    assert flat(resumed) == [2, 3, 4]
    assert repr(resumed.dataset.held) == repr(held)


def test_a_framework_saves_no_state_that_it_could_not_load():
    loader = data.DataLoader(Holder(random.Random(0)))
    next(iter(loader))
    with pytest.warns(UserWarning, match="holds a Random"):
        state = portable(loader.state_dict())
    with pytest.warns(UserWarning, match="starts again"):
        assert flat(resume(lambda: data.DataLoader(Holder()), state)) == [1, 2, 3, 4]


def test_a_subclass_can_unlock_its_sampler_as_in_torch():
    class Backwards(data.DataLoader):
        def __init__(self, *args):
            super().__init__(*args)
            self._DataLoader__initialized = False
            self.batch_sampler = list(self.batch_sampler)[::-1]
            self._DataLoader__initialized = True

    assert flat(Backwards(range(4), 2)) == [2, 3, 0, 1]
