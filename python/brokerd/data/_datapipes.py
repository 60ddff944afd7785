"""Shards and seeds torch's DataPipes, as its loader does."""

from typing import Any

from ._torch import torch


def is_pipe(dataset: object) -> bool:
    data = torch and torch.utils.data
    return bool(data) and isinstance(dataset, data.IterDataPipe | data.MapDataPipe)


def is_iterable_pipe(dataset: object) -> bool:
    return bool(torch) and isinstance(dataset, torch.utils.data.IterDataPipe)


def wrap(pipe: Any, shuffle: bool | None) -> Any:
    """The pipe with its shufflers turned on or off, in the wrapper that lets it be pickled."""
    wrappers = torch.utils.data.datapipes.datapipe
    if not is_iterable_pipe(pipe):
        return wrappers._MapDataPipeSerializationWrapper(pipe)
    # torch drops the shuffler that this adds to a pipe that has none, and so do we.
    torch.utils.data.graph_settings.apply_shuffle_settings(pipe, shuffle)
    return wrappers._IterDataPipeSerializationWrapper(pipe)


def seed(pipe: Any, number: int) -> None:
    torch.utils.data.graph_settings.apply_random_seed(pipe, torch.Generator().manual_seed(number))


def shard(pipe: Any, place: tuple[int, int], worker: int = 0, workers: int = 1) -> bool:
    """Give a worker of a rank its share. False if the pipe has no stage that shards."""
    (rank, ranks), settings = place, torch.utils.data.graph_settings
    settings.apply_sharding(pipe, workers * ranks, worker * ranks + rank)
    stages = settings.get_all_graph_pipes(torch.utils.data.graph.traverse_dps(pipe))
    return any(hasattr(stage, "apply_sharding") for stage in stages)
