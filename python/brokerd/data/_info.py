"""What a dataset can learn about the worker that it is in."""

import sys
from typing import Any

_current: "WorkerInfo | None" = None


class WorkerInfo:
    """A worker's `id`, the `num_workers` of its loader, its `seed` and its copy of `dataset`."""

    id: int
    num_workers: int
    seed: int
    dataset: Any
    # A dataset cannot pick its shard without one of the fields that set this.
    _consulted = False

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)

    def __getattribute__(self, name: str) -> Any:
        if name in ("id", "num_workers", "dataset"):
            vars(self)["_consulted"] = True
        return super().__getattribute__(name)

    def __repr__(self) -> str:
        fields = "id={id}, num_workers={num_workers}, seed={seed}, dataset={dataset}"
        return f"WorkerInfo({fields.format_map(vars(self))})"


def get_worker_info() -> WorkerInfo | None:
    """In a `DataLoader`'s worker, what `torch.utils.data.get_worker_info` gives. Else `None`."""
    return _current


def announce(**fields: object) -> WorkerInfo:
    """Make this process a worker, for torch too."""
    global _current
    info: WorkerInfo
    if theirs := sys.modules.get("torch.utils.data._utils.worker"):
        both = type("WorkerInfo", (WorkerInfo, theirs.WorkerInfo), {})
        _current = vars(theirs)["_worker_info"] = info = both(**fields)
    else:
        _current = info = WorkerInfo(**fields)
    return info
