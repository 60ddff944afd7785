"""This process's place in a job of several."""

import functools
import os
from typing import Any

from ._torch import torch


def is_initialized() -> bool:
    return bool(torch and torch.distributed.is_available() and torch.distributed.is_initialized())


def place() -> tuple[int, int]:
    """The rank and the number of ranks in torch's process group."""
    if is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def rank() -> int:
    """The rank in the process group, or the one that a launcher has announced."""
    announced = os.environ.get("RANK", "")
    return int(announced) if announced.isdecimal() and not is_initialized() else place()[0]


def from_first_rank(number: int) -> int:
    """Every rank must call this."""
    if not is_initialized():
        return number
    shared = torch.tensor(number, device="cpu")
    torch.distributed.broadcast(shared, 0, _cpu_group(torch.distributed.group.WORLD))
    return int(shared)


def from_all_ranks(value: Any) -> list[Any]:
    """Every rank must call this."""
    values = [None] * place()[1]
    torch.distributed.all_gather_object(values, value)
    return values


@functools.lru_cache(maxsize=1)
def _cpu_group(_world: object) -> Any:
    return torch.distributed.new_group(backend="gloo")
