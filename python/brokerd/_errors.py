"""The exceptions, and which of them each of the daemon's error codes raises."""

import os
import queue
import sys
import warnings
from types import FrameType


class BrokerError(Exception):
    """The base of brokerd's own exceptions."""


if sys.version_info >= (3, 13):
    _StandardShutDown = queue.ShutDown
else:
    _StandardShutDown = Exception


class ShutDown(BrokerError, _StandardShutDown):
    """The queue takes no more items. For a consumer, it is also drained."""


class ArenaFull(BrokerError):
    """There is no memory for the item, and waiting would not help."""


class TooLarge(ArenaFull, ValueError):
    """The item is larger than the arena or than the queue's `max_bytes`."""


class Disconnected(BrokerError, ConnectionError):
    """The daemon has gone, or could not be reached."""


class ProducerLost(BrokerError):
    """A registered producer failed or died, and its items have been consumed."""


class WorkerLost(BrokerError):
    """The process that was doing the work died."""


class ActorDied(WorkerLost):
    """The actor is dead, or its process ended during the call."""


class TaskError(BrokerError):
    """A task failed in another language, or with an exception that cannot be rebuilt here."""


class Cancelled(BrokerError):
    """The work was cancelled."""


class EpochEnd(BrokerError):
    """An epoch has ended. The next call reads from the following one."""


class ShortBatch(BrokerError):
    """Fewer items than an exact batch remain. They are still queued."""


class ClaimExpired(BrokerError):
    """The claim's deadline passed, and its item went to be retried."""


class NotFound(BrokerError, LookupError):
    """What a name or a handle stood for is gone."""


class OutcomeUnknown(BrokerError, TimeoutError):
    """The daemon did not answer in time, and the operation may or may not take effect."""


class Unreachable(Disconnected):
    """No daemon answers at the address."""


class Invalid(BrokerError, ValueError):
    """An argument makes no sense, is past a limit, or conflicts with a queue's settings."""


class Denied(BrokerError, PermissionError):
    """This user may not do that."""


class StorageError(BrokerError, OSError):
    """The disk of a durable queue is full or has failed."""


_BY_CODE: dict[str, type[Exception]] = {
    "empty": queue.Empty,
    "full": queue.Full,
    "timed_out": TimeoutError,
    "outcome_unknown": OutcomeUnknown,
    "too_large": TooLarge,
    "arena_full": ArenaFull,
    "shut_down": ShutDown,
    "producer_lost": ProducerLost,
    "epoch_end": EpochEnd,
    "short_batch": ShortBatch,
    "claim_expired": ClaimExpired,
    "not_found": NotFound,
    "stale": NotFound,
    "conflict": Invalid,
    "invalid": Invalid,
    "limit": Invalid,
    "denied": Denied,
    "storage": StorageError,
    "task_failed": TaskError,
    "worker_lost": WorkerLost,
    "actor_died": ActorDied,
    "cancelled": Cancelled,
    "unreachable": Unreachable,
    "disconnected": Disconnected,
}


# The extension calls the functions below.


def from_code(code: str, message: str) -> Exception:
    if code == "producer_lost":
        from ._failures import from_reason

        return from_reason(ProducerLost, message)
    return _BY_CODE.get(code, BrokerError)(message)


def warn_of_priority(target: object) -> None:
    # Point at the program's own line, however many of ours lie between.
    frame: FrameType | None = sys._getframe()
    level, package = 1, os.path.dirname(__file__) + os.sep
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    name = getattr(target, "name", None)
    label = "this queue" if name is None else f"queue {name!r}"
    message = f'{label} ignores priorities; create it with order="priority"'
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def keep_rest(error: BaseException, items: list[object]) -> None:
    """Save the good items of a batch in which one raised `error`."""
    vars(error)["items"] = items
    error.add_note(f"The other {len(items)} of the batch are in this exception's `items`.")
