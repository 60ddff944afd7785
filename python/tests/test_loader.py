"""The loader beside torch's, which defines its results."""

import collections
import io
import itertools
import json
import multiprocessing
import os
import random
import warnings

import numpy as np
import pytest
from brokerd import data
from support import assert_drains, finish, in_arena

torch = pytest.importorskip("torch")
theirs = torch.utils.data
pytestmark = [
    pytest.mark.usefixtures("daemon"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]

Pair = collections.namedtuple("Pair", "left right")


class Mixed:
    def __len__(self):
        return 11

    def __getitem__(self, n):
        return {
            "image": torch.full((3, 20, 30), n, dtype=torch.bfloat16).permute(1, 2, 0),
            "array": np.full((40, 50), n, np.float32)[:, ::2],
            "tuple": (n, n / 2, f"s{n}", b"b", n > 3, np.int16(n), np.array(n), torch.tensor(n)),
            "named": Pair([np.arange(3) + n, torch.zeros(0, 2)], collections.OrderedDict(n=n)),
        }


class Together(Mixed):
    def __getitems__(self, indices):
        return [(n, len(indices)) for n in indices]


class Sharded(theirs.IterableDataset):
    def __len__(self):
        return 23

    def __iter__(self):
        info = theirs.get_worker_info()
        shards = [range(3), range(3, 23)]
        return iter(shards[info.id] if info else range(23))


class Noise(theirs.IterableDataset):
    def __iter__(self):
        info = theirs.get_worker_info()
        for n in range(info.id, 8, info.num_workers) if info else range(8):
            yield Random()[n]


class Random:
    def __init__(self):
        self.loaded = torch.zeros(24).share_memory_()

    def __len__(self):
        return 24

    def __getitem__(self, n):
        self.loaded[n] = 1
        return n, random.random(), np.random.random(), torch.rand(())


def assert_same(ours, expected):
    assert type(ours) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert ours.dtype == expected.dtype and torch.equal(ours, expected)
    elif isinstance(expected, dict):
        assert_same(list(ours.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(ours, expected, strict=True):
            assert_same(*pair)
    else:
        assert ours == expected


def two_epochs(kind, dataset, arguments):
    torch.manual_seed(1)
    loader = kind(dataset, **arguments)
    return [len(loader), list(loader), list(loader), torch.rand(1)]


def seeded():
    return torch.Generator().manual_seed(5)


CASES = {
    "defaults": lambda: (Mixed(), {}),
    "shuffle": lambda: (Mixed(), {"batch_size": 4, "shuffle": True, "drop_last": True}),
    "generator": lambda: (Mixed(), {"batch_size": 3, "shuffle": True, "generator": seeded()}),
    "unbatched": lambda: (Mixed(), {"batch_size": None, "sampler": [3, 1, 3]}),
    "weighted": lambda: (Mixed(), {"sampler": theirs.WeightedRandomSampler([1, 5, 2], 7)}),
    "batch sampler": lambda: (Mixed(), {"batch_sampler": [[4], [0, 9, 2], (1, 1)]}),
    "collate_fn": lambda: (range(9), {"batch_size": 2, "collate_fn": sum}),
    "__getitems__": lambda: (Together(), {"batch_size": 4}),
    "iterable": lambda: (Sharded(), {"batch_size": 2}),
    "iterable, drop_last": lambda: (Sharded(), {"batch_size": 2, "drop_last": True}),
    "iterable, unbatched": lambda: (Sharded(), {"batch_size": None}),
}
WORKERS = {
    "none": {},
    "two": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 1},
}


@pytest.mark.parametrize(
    ("case", "workers"),
    [
        *itertools.product(CASES, ["none", "two"]),
        *itertools.product(["shuffle", "generator", "iterable"], ["persistent"]),
    ],
)
def test_it_gives_what_torchs_gives(case, workers):
    def run(kind):
        dataset, arguments = CASES[case]()
        return two_epochs(kind, dataset, arguments | WORKERS[workers])

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the iterable dataset")
        assert_same(run(data.DataLoader), run(theirs.DataLoader))
    assert_drains()


@pytest.mark.parametrize("persistent", [False, True])
def test_each_batch_has_torchs_worker_with_its_random_streams_and_information(persistent):
    class Informed(Random):
        def __getitem__(self, n):
            info = theirs.get_worker_info()
            assert isinstance(info, theirs._utils.worker.WorkerInfo) and info.dataset is self
            assert repr(info).endswith(f"seed={info.seed}, dataset={self})")
            facts = (info.id, info.num_workers, info.seed, self.mark, torch.get_num_threads())
            return facts, super().__getitem__(n)

    def mark(number):
        theirs.get_worker_info().dataset.mark = number + 7

    arguments = {"batch_size": 2, "shuffle": True, "num_workers": 3, "worker_init_fn": mark}
    arguments["persistent_workers"] = persistent
    assert_same(
        *(two_epochs(k, Informed(), arguments) for k in (data.DataLoader, theirs.DataLoader))
    )


@pytest.mark.parametrize("make", [Random, Noise])
def test_an_epoch_that_is_left_moves_persistent_workers_on_as_in_torch(make):
    def run(kind):
        torch.manual_seed(0)
        loader = kind(make(), num_workers=2, persistent_workers=True)
        return [list(itertools.islice(loader, count)) for count in (1, 0, 3, 99)]

    assert_same(run(data.DataLoader), run(theirs.DataLoader))
    assert_drains()


def test_a_stream_is_opened_when_torch_opens_it():
    class Shuffled(theirs.IterableDataset):
        def __iter__(self):
            return iter(torch.randperm(20))

    def run(kind):
        torch.manual_seed(0)
        epoch = iter(kind(Shuffled(), 20))
        return torch.rand(1), list(epoch)

    assert_same(run(data.DataLoader), run(theirs.DataLoader))


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("shuffle", [None, False, True])
def test_datapipes_are_sharded_and_seeded_as_in_torch(workers, shuffle):
    def run(kind):
        pipe = theirs.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()
        return two_epochs(kind, pipe, {"batch_size": 3, "shuffle": shuffle} | WORKERS[workers])

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the iterable dataset")
        ours = run(data.DataLoader)
    assert_same(ours, run(theirs.DataLoader))
    assert sorted(torch.cat(ours[1]).tolist()) == [*range(20)]


class Dated:
    def __init__(self, name):
        self.name = name
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self.__dict__[self.name] = epoch

    def __len__(self):
        return 2

    def __getitem__(self, n):
        return getattr(self, self.name), os.getpid(), random.random(), theirs.get_worker_info().seed


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("name", ["epoch", "round"])
@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: theirs.Subset(it, [1, 0])])
def test_persistent_workers_see_set_epoch(name, wrap, seed):
    dataset = Dated(name)
    loader = data.DataLoader(wrap(dataset), None, num_workers=2, persistent_workers=True, seed=seed)
    samples = [sample for epoch in (0, 1, 5) for sample in dataset.set_epoch(epoch) or loader]
    epochs, processes, draws, seeds = zip(*samples, strict=True)
    assert epochs == (0, 0, 1, 1, 5, 5) and len(set(draws)) == 6
    assert name != "epoch" or len(set(processes)) <= 2
    assert len(set(seeds)) == len(set(processes))


def test_with_a_seed_the_samplers_rank_and_epoch_count():
    def draws(rank, epoch, iterations=1):
        sampler = theirs.DistributedSampler(Random(), 2, rank, shuffle=False)
        sampler.set_epoch(epoch)
        loader = data.DataLoader(Random(), 4, sampler=sampler, seed=0)
        return [float(n) for _ in range(iterations) for batch in loader for n in batch[1]]

    assert draws(1, 1) == draws(1, 1)
    everything = draws(0, 0, iterations=2) + draws(0, 1) + draws(1, 0) + draws(1, 1)
    assert len(set(everything)) == len(everything) == 60


def test_more_workers_than_processors_draw_a_warning():
    processors = len(os.sched_getaffinity(0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for workers in (processors, processors + 1):
            data.DataLoader(range(4), num_workers=workers)
    (warning,) = caught
    assert f"create {processors + 1} worker" in str(warning.message)
    assert warning.filename == __file__


def test_a_daemonic_process_can_have_workers(start):
    def job():
        assert len(list(data.DataLoader(range(8), 2, num_workers=2))) == 4
        with data.spawn_process("abc") as letters:
            assert letters[1] == "b"
        assert multiprocessing.current_process().daemon

    finish(start(job))


def test_a_distributed_sampler_follows_set_epoch():
    def run(kind):
        sampler = theirs.DistributedSampler(range(20), num_replicas=2, rank=1)
        loader = kind(range(20), 4, sampler=sampler, num_workers=2, persistent_workers=True)
        return [sampler.set_epoch(epoch) or torch.cat(list(loader)) for epoch in (0, 1, 0)]

    ours = run(data.DataLoader)
    assert_same(ours, run(theirs.DataLoader))
    assert torch.equal(ours[0], ours[2]) and not torch.equal(ours[0], ours[1])


def test_mixed_types_are_promoted_and_mixed_shapes_are_torchs_error():
    mixed = [torch.ones(2, dtype=torch.int32), torch.ones(2) / 2]
    assert_same(list(data.DataLoader(mixed, 2, num_workers=1)), list(theirs.DataLoader(mixed, 2)))
    with pytest.raises(RuntimeError, match=r"(?s)equal size.*samples \[0, 1\]"):
        list(data.DataLoader([torch.ones(2), torch.ones(3)], 2, num_workers=1))


def test_spawned_workers_give_the_same():
    dataset = theirs.TensorDataset(torch.rand(10, 2000), torch.arange(10))
    ours = data.DataLoader(dataset, 4, num_workers=1, multiprocessing_context="spawn")
    assert isinstance(ours, theirs.DataLoader)
    assert_same(list(ours), list(theirs.DataLoader(dataset, 4)))


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"batch_size": 0},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"multiprocessing_context": "fork"},
        {"multiprocessing_context": "knife", "num_workers": 1},
        {"shuffle": True, "sampler": [0]},
        {"batch_sampler": [[0]], "drop_last": True},
        {"batch_size": None, "drop_last": True},
    ],
    ids=str,
)
def test_it_refuses_what_torchs_refuses(arguments):
    for kind in (data.DataLoader, theirs.DataLoader):
        with pytest.raises(ValueError):
            kind(range(4), **arguments)


def test_pin_memory_pins_if_it_can(monkeypatch):
    class Pinnable:
        def pin_memory(self):
            return "pinned"

    loader = data.DataLoader(range(1), collate_fn=lambda _: Pinnable(), pin_memory=True)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="no GPU"):
        assert isinstance(next(iter(loader)), Pinnable)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    assert list(loader) == ["pinned"]


@pytest.mark.parametrize("collate_fn", [None, lambda samples: theirs.default_collate(samples)])
def test_batches_are_in_the_arena_and_small_fields_are_not(collate_fn):
    samples = [(torch.full((50_000,), n), n) for n in range(8)]
    batches = list(data.DataLoader(samples, 2, num_workers=2, collate_fn=collate_fn))
    for pixels, _ in batches:
        assert in_arena(pixels.data_ptr()) and not pixels.is_shared()
        pixels += 1
    assert torch.cat([pixels[:, -1] for pixels, _ in batches]).tolist() == list(range(1, 9))
    labels = [labels for _, labels in batches]
    del batches, pixels
    assert_drains()
    assert torch.cat(labels).tolist() == list(range(8))


def test_a_field_of_middling_size_pins_nothing():
    samples = [(np.ones(100_000), np.ones(5000), torch.ones(5000))] * 4
    kept = [batch[1:] for batch in data.DataLoader(samples, 2, num_workers=1)]
    assert_drains()
    assert all(field.all() for fields in kept for field in fields)


def random_state():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("iterable", [False, True])
def test_a_seed_makes_workers_irrelevant(iterable):
    def run(workers, seed=3):
        dataset, arguments = (Noise(), (None,)) if iterable else (Random(), (4, True))
        loader = data.DataLoader(dataset, *arguments, num_workers=workers, seed=seed)
        return [list(loader), list(loader)]

    def draws(*epochs):
        fields = (field for epoch in epochs for batch in epoch for field in batch[1:])
        return np.concatenate([np.ravel(np.asarray(field)) for field in fields])

    before, expected = random_state(), run(0)
    assert_same(run(1), expected)
    assert_same(run(4), expected)
    assert random_state() == before
    everything = draws(*expected, *run(0, seed=4))
    assert len(set(everything)) == len(everything)


def through_json(state):
    return json.loads(json.dumps(state))


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(("before", "after", "save"), [(0, 3, through_json), (2, 0, through_torch)])
def test_a_state_resumes_without_loading_what_came_before(before, after, save):
    first = data.DataLoader(Random(), 4, True, num_workers=before, seed=1)
    list(first)
    epoch = iter(first)
    seen = torch.cat([next(epoch)[0] for _ in range(2)])
    state = save(first.state_dict())

    second = data.DataLoader(Random(), 4, True, num_workers=after, seed=1)
    second.load_state_dict(state)
    assert_same(list(second), list(epoch))
    assert second.dataset.loaded.sum() == 16 and not second.dataset.loaded[seen].any()
    second.load_state_dict(save(first.state_dict()))
    assert_same(list(second), list(first))

    with pytest.raises(ValueError, match="batch_size is 4 and this loader's is 5"):
        data.DataLoader(Random(), 5).load_state_dict(state)
    with pytest.raises(ValueError, match="sampler is 'RandomSampler' and this loader's is 'Seq"):
        data.DataLoader(Random(), 4).load_state_dict(state)


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0)])
@pytest.mark.parametrize("order", ["global", "generator", "distributed"])
def test_the_order_resumes_without_a_seed(order, before, after):
    def make(workers):
        arguments = {
            "global": {"shuffle": True},
            "generator": {"shuffle": True, "generator": seeded()},
            "distributed": {"sampler": theirs.DistributedSampler(range(40), 1, 0)},
        }
        return data.DataLoader(range(40), 4, num_workers=workers, **arguments[order])

    first, second = make(before), make(after)
    list(first)
    if order == "distributed":
        first.sampler.set_epoch(1)
    epoch = iter(first)
    list(itertools.islice(epoch, 3))
    second.load_state_dict(through_json(first.state_dict()))
    assert through_json(second.state_dict()) == through_json(first.state_dict())
    assert_same(list(second), list(epoch))


@pytest.mark.parametrize("workers", WORKERS)
def test_a_generator_resumes_between_epochs(workers):
    first, second = (
        data.DataLoader(range(12), 6, True, generator=seeded(), **WORKERS[workers]) for _ in "12"
    )
    list(first)
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(first))


@pytest.mark.parametrize("kind", ["PCG64", "MT19937", "Philox", "SFC64"])
def test_a_sampler_with_a_generator_of_numpys_resumes(kind):
    class Shuffled:
        def __init__(self):
            self.generator = np.random.Generator(getattr(np.random, kind)())

        def __iter__(self):
            return iter(self.generator.permutation(20).tolist())

    first, second = (data.DataLoader(range(20), 2, sampler=Shuffled()) for _ in "12")
    epoch = iter(first)
    next(epoch)
    second.load_state_dict(through_json(first.state_dict()))
    assert_same(list(second), list(epoch))


def test_it_works_without_torch(programs):
    source = """
        import multiprocessing, sys
        multiprocessing.set_start_method("fork")
        sys.modules["torch"] = None
        import brokerd
        assert "numpy" not in sys.modules
        import numpy as np
        from brokerd import data

        class Noisy:
            def __len__(self): return 10
            def __getitem__(self, n): return {"x": np.random.rand(3000), "y": (n, str(n))}

        def run(workers):
            return list(data.DataLoader(Noisy(), 4, True, num_workers=workers, seed=0))

        for a, b in zip(run(0), run(2), strict=True):
            assert type(b["x"]) is np.ndarray and b["x"].flags.writeable
            assert (a["x"] == b["x"]).all() and list(map(str, a["y"][0])) == b["y"][1]
        assert sorted(np.concatenate(list(data.DataLoader(range(9), 2, True)))) == [*range(9)]

        class Shards:
            def __iter__(self): yield data.get_worker_info().id

        print([int(n) for n in data.DataLoader(Shards(), None, num_workers=2)])
        try:
            list(data.DataLoader([{"x": np.ones(1)}, {"x": np.ones(2)}], 2, num_workers=1))
        except ValueError as error:
            print(error)
    """
    assert programs.run(source).splitlines() == [
        "[0, 1]",
        "cannot stack example['x']: it has the shapes (1,) and (2,); resize or pad "
        "them (in collating the batch of samples [0, 1])",
    ]
