"""The streams of Hugging Face's `datasets`, and torchdata's samplers."""

import itertools
import json
import os
import signal

import datasets
import torch
from checks import Ours, Torchs, seed_everything
from torchdata.stateful_dataloader import sampler as stateful

WORLDS = [1]
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]

loads = torch.zeros(24).share_memory_()


def stream(fatal=None):
    def count(example):
        loads[example["n"]] += 1
        if example["n"] == fatal and loads[fatal] == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return example

    return datasets.Dataset.from_dict({"n": range(24)}).to_iterable_dataset(4).map(count)


def flat(batches):
    return [int(n) for batch in batches for n in (batch["n"] if type(batch) is dict else batch)]


def assert_resumes(make, stop, set_epoch=lambda loader, epoch: None):
    """Stop after so many batches of the second epoch, or after it, and go on to the third's end."""
    seed_everything(0)
    first = make()
    list(first)
    set_epoch(first, 1)
    epoch = iter(first)
    seen = flat(itertools.islice(epoch, stop))
    state = json.loads(json.dumps(first.state_dict()))
    rest, last = flat(epoch), flat(set_epoch(first, 2) or first)
    assert sorted(seen + rest) == sorted(last) == [*range(24)]

    seed_everything(1)
    second = make()
    second.load_state_dict(state)
    loads.zero_()
    assert not rest or flat(second) == rest, stop
    reloaded = int(loads[seen].sum())
    assert flat(set_epoch(second, 2) or second) == last, stop
    return reloaded


def name_epoch(loader, epoch):
    loader.dataset.set_epoch(epoch)


def check_a_stream_resumes_without_replaying(_):
    for workers, stop in itertools.product(WORKERS, [3, 8, None]):
        assert assert_resumes(lambda: Ours(stream(), 3, **workers), stop) == 0  # noqa: B023
    assert assert_resumes(lambda: Ours(stream(), 3, **WORKERS[2]), 3, name_epoch) == 0


def check_a_shuffled_stream_keeps_the_samples_in_its_buffer(_):
    def shuffled():
        return stream().shuffle(seed=0, buffer_size=6, max_buffer_input_shards=1)

    for workers in WORKERS:
        assert_resumes(lambda: Ours(shuffled(), 3, **workers), 3, name_epoch)  # noqa: B023


def check_a_killed_workers_stream_goes_on(_):
    expected = flat(Torchs(stream(), 3, num_workers=2))
    loads.zero_()
    assert flat(Ours(stream(fatal=15), 3, num_workers=2)) == expected
    assert loads.sum() == 25


def check_torchdatas_samplers_resume(_):
    def shuffled():
        return stateful.RandomSampler(range(24))

    def distributed():
        return stateful.StatefulDistributedSampler(range(24), 1, 0)

    def name_epoch(loader, epoch):
        getattr(loader.sampler, "set_epoch", int)(epoch)

    for options, workers, stop in itertools.product(
        [
            lambda: {"batch_size": 4, "sampler": shuffled()},
            lambda: {"batch_size": 5, "sampler": distributed()},
            lambda: {"batch_size": 4, "sampler": distributed()},
            lambda: {"batch_sampler": stateful.BatchSampler(shuffled(), 4, False)},
        ],
        WORKERS[:2],
        [2, 6, None],
    ):
        assert_resumes(lambda: Ours(range(24), **options(), **workers), stop, name_epoch)  # noqa: B023
