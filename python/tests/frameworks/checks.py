"""Runs a program's `check_*` functions, alone and on two gloo ranks, and has their datasets.

`CHECKS=word` in the environment chooses those with that word in their names.
"""

import datetime
import multiprocessing
import os
import random
import tempfile
import time
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # Each rank's first optimizer would import it, which takes seconds.
from brokerd import data

Ours, Torchs = data.DataLoader, torch.utils.data.DataLoader


def alone(check):
    check.worlds = [1]
    return check


def on_two_ranks(check):
    check.worlds = [2]
    return check


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def world():
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def of_all_ranks(value):
    values = [value] * world()
    if world() > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def sample(n):
    """Its number, three random draws, and whether one of our workers made it."""
    draws = [random.random(), np.random.random(), float(torch.rand(()))]
    return torch.tensor([n, *draws, data.get_worker_info() is not None], dtype=torch.float64)


class Noisy(torch.utils.data.Dataset):
    def __init__(self, size=None):
        self.size = size or 8 * world()

    def __len__(self):
        return self.size

    def __getitem__(self, n):
        return sample(n)


class Stateless(torch.utils.data.IterableDataset):
    """Eight samples for each rank. It splits them among the ranks only if it is told to."""

    def __init__(self, by_rank=True):
        self.numbers = range(8 * world())[rank() :: world()] if by_rank else range(8 * world())

    def share(self):
        info = torch.utils.data.get_worker_info()
        return self.numbers[info.id :: info.num_workers] if info else self.numbers

    def __iter__(self):
        return map(sample, self.share())


class Stateful(Stateless):
    last = -1

    def __iter__(self):
        share = self.share()
        for n in share[share.index(self.last) + 1 if self.last >= 0 else 0 :]:
            self.last = n
            yield sample(n)
        self.last = -1

    def state_dict(self):
        return {"last": self.last}

    def load_state_dict(self, state):
        self.last = state["last"]


def numbers(batches):
    return [int(row[0]) for batch in batches for row in batch]


def draws(batches):
    return [draw for batch in batches for row in batch for draw in row[1:4]]


def assert_no_draw_repeats(batches):
    everything = [draw for of_rank in of_all_ranks(draws(batches)) for draw in of_rank]
    assert everything and len(set(everything)) == len(everything)


def _run(checks, directory, own_rank, size):
    warnings.simplefilter("ignore")
    if size > 1:
        place = {"RANK": own_rank, "LOCAL_RANK": own_rank, "WORLD_SIZE": size}
        os.environ.update({name: str(value) for name, value in place.items()})
        # The ranks meet through a file, so nothing listens at this address.
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", GLOO_SOCKET_IFNAME="lo")
        torch.distributed.init_process_group(
            "gloo",
            init_method=f"file://{directory}/ranks",
            rank=own_rank,
            world_size=size,
            timeout=datetime.timedelta(minutes=3),
        )
    for name, check in checks.items():
        if size in getattr(check, "worlds", [1, 2]):
            started, own = time.monotonic(), Path(directory, name)
            own.mkdir(exist_ok=True)
            check(own)
            print(
                f"{name} passed on rank {own_rank} of {size} in {time.monotonic() - started:.1f} s"
            )
    of_all_ranks(None)


def main(program):
    chosen = os.environ.get("CHECKS", "")
    checks = {k: v for k, v in vars(program).items() if k.startswith("check_") and chosen in k}
    for size in getattr(program, "WORLDS", [1, 2]):
        with tempfile.TemporaryDirectory(dir=".") as directory:
            context, path = multiprocessing.get_context("fork"), Path(directory).resolve()
            ranks = [
                context.Process(target=_run, args=(checks, path, n, size)) for n in range(size)
            ]
            for process in ranks:
                process.start()
            while running := [process for process in ranks if process.exitcode is None]:
                if any(process.exitcode for process in ranks):
                    running[0].kill()
                wait([process.sentinel for process in running], 1)
            assert [process.exitcode for process in ranks] == [0] * size
