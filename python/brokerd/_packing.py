"""What a pickle leaves out of band, for reducers to add to."""

from collections.abc import Callable
from contextvars import ContextVar
from pickle import PickleBuffer
from typing import Any, Protocol, TypeVar

from ._native import Handle, Ref

# Stands in the pickle for a buffer. It is writable, so that the buffer is not marked read-only.
_PLACEHOLDER = PickleBuffer(bytearray())


class Finisher(Protocol):
    """Has parts to fill in once the whole item has been pickled."""

    def finish(self) -> None: ...


F = TypeVar("F", bound=Finisher)


class Undoing(list[Callable[[], object]]):
    """What to call if the item cannot be pickled, for reducers that have set something aside."""

    def finish(self) -> None:
        self.clear()


class Packing:
    """The parts of one item. It serves the pickler as a file."""

    __slots__ = ("buffers", "chunks", "contained", "finishers", "sharing", "write")

    def __init__(self, sharing: bool | Handle = False) -> None:
        # Whether shared memory stays shared, or the queue on which that depends.
        self.sharing = sharing
        self.finishers: dict[type, Any] = {}
        self.chunks: list[object] = []
        self.buffers: list[object] = []
        self.contained: list[Handle | Ref[Any]] = []
        self.write = self.chunks.append

    def finisher(self, kind: type[F]) -> F:
        """The item's one instance of `kind`."""
        found: F = self.finishers.get(kind) or self.finishers.setdefault(kind, kind())
        return found

    def may_share(self) -> bool:
        """Whether the item goes to one reader, as it does in `multiprocessing`.

        A topic has several, and a durable queue outlasts the memory.
        """
        if isinstance(self.sharing, Handle):
            queue, info = self.sharing, self.sharing.info()
            self.sharing = info["kind"] == "queue" and not info["durable"]
            if self.sharing and info["name"]:
                # An item that holds a handle is known to be local, so neither a later
                # `make_durable` nor a bridge takes it for one that can outlast the memory.
                self.contained.append(queue)
        return self.sharing

    def add_pickle_buffer(self, buffer: PickleBuffer) -> None:
        if buffer is not _PLACEHOLDER:
            self.buffers.append(buffer.raw())


current: ContextVar[Packing] = ContextVar("brokerd_packing")


def out_of_band(part: object) -> PickleBuffer:
    """Send `part` beside the pickle. The result must be the first argument of the reduction.

    A part is a buffer with any strides, the length of a blank, or the tuple `(owner, address,
    element size, shape, strides)`. It arrives as a `Memory` with the elements in row-major order.
    A list of parts arrives as one, and can be filled in later by a finisher.
    """
    current.get().buffers.append(part)
    return _PLACEHOLDER


def contain(handle: Handle | Ref[Any]) -> bool:
    """Hold a queue or a value while the message or process that is being pickled is on its way.

    True if it is a process.
    """
    packing = current.get(None)
    if packing is not None:
        packing.contained.append(handle)
        return False
    from multiprocessing.context import get_spawning_popen

    if (popen := get_spawning_popen()) is not None:
        vars(popen).setdefault("_brokerd_in_transit", []).append(handle)
    return popen is not None
