"""Storages that the program has put in shared memory, and that stay shared on a queue."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import _packing
from ._errors import NotFound

# torch names a file of shared memory after the process that made it.
_MAKER = re.compile(r"/torch_(\d+)_")

# Set on a storage that has stayed shared once, which then does not depend on its maker any more.
_MARK = "_brokerd_stays_shared"


def stays_shared(storage: Any) -> bool:
    """Whether the item that is being pickled refers to `storage`, instead of copying it.

    `is_shared()` alone does not say that the program wants it shared: it is also true of a mapped
    file, and of every tensor that a worker has returned, such as a batch from torch's loader.
    """
    if not storage.is_shared() or not (packing := _packing.current.get()).sharing:
        return False
    return (hasattr(storage, _MARK) or _is_deliberate(storage)) and packing.may_share()


def _is_deliberate(storage: Any) -> bool:
    """Whether this process put it in shared memory, or one that it descends from."""
    maker, pid = _MAKER.search(_file_of(storage)), os.getpid()
    with contextlib.suppress(OSError):
        while maker and pid:
            if pid == int(maker[1]):
                return True
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return False


def _file_of(storage: Any) -> str:
    try:
        descriptor = storage._get_shared_fd()
    except RuntimeError:
        # It was made under the sharing strategy "file_system", which keeps no descriptor.
        return os.fsdecode(storage._share_filename_cpu_()[1])
    return os.readlink(f"/proc/self/fd/{descriptor}") if descriptor >= 0 else ""


def reduce(storage: Any) -> tuple[Any, ...]:
    from torch.multiprocessing.reductions import reduce_storage

    setattr(storage, _MARK, True)
    return _attach, (*reduce_storage(storage), os.getpid(), _file_of(storage), storage.nbytes())


def _attach(
    rebuild: Callable[..., Any], args: tuple[Any, ...], sender: int, file: str, size: int
) -> Any:
    from multiprocessing import AuthenticationError

    try:
        storage = rebuild(*args)
    except (AuthenticationError, EOFError, OSError) as error:
        # torch hands the descriptor over once, within one program, and while the sender lives.
        if (storage := _reopen(sender, file, size)) is None:
            raise NotFound(
                f"the shared memory of a tensor has gone: its sender, process {sender}, has ended "
                "or dropped it; keep both until it has arrived, or send tensor.clone()"
            ) from error
    setattr(storage, _MARK, True)
    return storage


def _reopen(sender: int, file: str, size: int) -> Any:
    """The storage in `file`, if this process or the sender still has that open."""
    import torch

    for process in ("self", sender):
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{process}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if os.readlink(link) != file:
                        continue
                    with link.open("r+b") as opened:
                        # The number may have been reused since the first look.
                        if os.readlink(f"/proc/self/fd/{opened.fileno()}") == file:
                            return torch.UntypedStorage._new_shared_fd_cpu(opened.fileno(), size)
    return None
