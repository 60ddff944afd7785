"""Input for training: a `DataLoader`, datasets that live in workers, and lists that they share."""

from typing import TYPE_CHECKING

from ._info import get_worker_info
from ._proxy import DatasetProxy, spawn_process, spawn_thread
from ._shared_list import SharedList

if TYPE_CHECKING:
    from ._loader import DataLoader

__all__ = [
    "DataLoader",
    "DatasetProxy",
    "SharedList",
    "get_worker_info",
    "spawn_process",
    "spawn_thread",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "DataLoader":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # Its base class is torch's, which takes seconds to import.
        from ._loader import DataLoader

        return DataLoader
