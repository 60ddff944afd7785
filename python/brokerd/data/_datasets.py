"""What the loader can learn of a dataset or a sampler: its parts, its epoch and its state."""

import copy
import dis
import operator
from collections.abc import Callable, Iterable
from typing import Any

from ._torch import torch


def is_indexed(dataset: object) -> bool:
    if torch and isinstance(dataset, torch.utils.data.IterableDataset):
        return False
    if hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__"):
        return True
    if isinstance(dataset, Iterable):
        return False
    raise TypeError(f"a dataset needs __getitem__ or __iter__, unlike {type(dataset).__name__}")


def reachable(roots: Iterable[Any], children: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """The roots and all that they wrap, each once, outermost first."""
    found: dict[int, Any] = {}
    waiting = list(roots)
    for each in waiting:
        if each is not None and id(each) not in found:
            found[id(each)] = each
            waiting += children(each)
    return list(found.values())


def parts(dataset: Any) -> list[Any]:
    """The dataset and those inside it, such as a `Subset`'s or a `ConcatDataset`'s."""

    def children(outer: Any) -> Iterable[Any]:
        for name, value in getattr(outer, "__dict__", {}).items():
            if name == "datasets" and isinstance(value, list | tuple):
                yield from value
            elif name == "dataset" or (torch and isinstance(value, torch.utils.data.Dataset)):
                yield value

    return reachable([dataset], children)


def with_epochs(owners: Iterable[Any]) -> list[Any]:
    return [owner for owner in owners if callable(getattr(owner, "set_epoch", None))]


def epoch_of(owner: Any) -> int | None:
    """What `set_epoch` was last given, if that is kept under one of the usual names."""
    for name in ("epoch", "_epoch", "current_epoch"):
        epoch = getattr(owner, name, None)
        try:
            # It may be a `multiprocessing.Value`, or a tensor in shared memory.
            return operator.index(getattr(epoch, "value", epoch))  # type: ignore[arg-type]
        except TypeError:
            continue
    return None


def set_epochs(owners: Iterable[Any], epochs: Iterable[int | None]) -> None:
    for owner, epoch in zip(with_epochs(owners), epochs, strict=False):
        if epoch is not None and epoch_of(owner) != epoch:
            owner.set_epoch(epoch)


def copies_are_stale(dataset: Any, before: list[int | None], now: list[int | None]) -> bool:
    """Whether workers' copies cannot be brought up to date by repeating its `set_epoch` calls."""
    if None in now:
        return True
    return now != before and not all(map(_only_assigns, with_epochs(parts(dataset))))


def _only_assigns(owner: Any) -> bool:
    """A `set_epoch` that calls anything may shuffle, and would do so differently in each worker."""
    code = getattr(owner.set_epoch, "__code__", None)
    if code is None or code.co_argcount + code.co_kwonlyargcount != 2:
        return False
    return not any(step.opname.startswith("CALL") for step in dis.get_instructions(code))


def is_stateful(owner: object) -> bool:
    """Whether it follows torchdata's protocol."""
    return hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")


def state_of(owner: Any) -> Any:
    """A copy of its state, or `None`. Some have none to give until they have been iterated."""
    try:
        return copy.deepcopy(owner.state_dict()) if is_stateful(owner) else None
    except Exception:
        return None


def set_state_of(owner: Any, state: Any) -> None:
    if state is not None and is_stateful(owner):
        owner.load_state_dict(copy.deepcopy(state))


def forget_loaded_state(dataset: Any) -> None:
    """A Hugging Face stream would start each later epoch where the resumed one started."""
    for part in parts(dataset):
        if getattr(part, "_starting_state_dict", None):
            part.load_state_dict({})


def is_replayed(dataset: Any, replay: bool | None) -> bool:
    """Whether a stream is taken up again by running it from its start."""
    return _has_shuffle_buffer(dataset) if replay is None else bool(replay)


def _has_shuffle_buffer(dataset: Any) -> bool:
    """Whether it is a shuffled Hugging Face stream, whose state leaves out the buffered samples."""

    def inputs(stage: Any) -> list[Any]:
        return [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]

    stages = reachable((getattr(part, "_ex_iterable", None) for part in parts(dataset)), inputs)
    return any(type(stage).__name__ == "BufferShuffledExamplesIterable" for stage in stages)
