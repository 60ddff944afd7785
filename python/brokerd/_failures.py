"""How an exception travels to another process: as its pickle, if it has one, and its traceback."""

import contextlib
import itertools
import pickle
import re
import traceback
from collections.abc import Callable
from typing import Any

from ._errors import from_code

# A failure that passes up through a recursion of tasks gains a traceback in each.
_MAX_TRACEBACK = 32_000

# The daemon cuts a producer's reason to this length.
_MAX_REASON_BYTES = 1024
_MAX_SUMMARY_BYTES = 300

_HEADING = "\nTraceback (most recent call last):\n"


class RemoteTraceback(Exception):
    """The cause of an exception that was raised in another process: its traceback there."""

    def __str__(self) -> str:
        return f"\n{self.args[0]}"


def describe(error: BaseException) -> tuple[str, tuple[bytes | None, str]]:
    """A line that any language can show, and the details for `revive`."""
    summary = traceback.TracebackException.from_exception(error)
    kind = type(error).__qualname__
    lines = summary.format_exception_only()
    reason = next((line for line in lines if kind in line), kind).strip()
    text, half = "".join(summary.format()).rstrip(), _MAX_TRACEBACK // 2
    if len(text) > _MAX_TRACEBACK:
        text = f"{text[:half]}\n[the middle of this traceback is left out]\n{text[-half:]}"
    details = _pickled(error), text
    return reason.encode(errors="backslashreplace").decode(), details


def revive(code: str, reason: str, details: object) -> BaseException:
    """The exception as its own type if that can be had here, else as a `TaskError`."""
    stand_in = from_code(code, reason)
    return _rebuild_or(stand_in, *details) if isinstance(details, tuple) else stand_in


def rebuild(pickled: bytes | None, text: str) -> BaseException | None:
    """The exception with its traceback as the cause, if it can be had here."""
    with contextlib.suppress(Exception):
        if pickled and isinstance(error := pickle.loads(pickled), BaseException):
            error.__cause__ = RemoteTraceback(text)
            return error
    return None


def as_reason(error: BaseException) -> str:
    """A producer's reason for failing: the exception, and as much of its traceback as fits."""
    cause = error.__cause__
    if isinstance(cause, RemoteTraceback):
        text = cause.args[0].rpartition(_HEADING[1:])[2]
    else:
        text = "".join(traceback.format_tb(error.__traceback__))
    # Each frame's place and its first line of source, without the markers under that.
    frames = [_printable(it) for it in re.findall(r"^  File .*\n(?:    .*\n)?", text, re.MULTILINE)]
    summary = _printable(_summary_of(error))[:_MAX_SUMMARY_BYTES]
    if frames:
        summary += _HEADING.encode()
    room, gap = _MAX_REASON_BYTES - len(summary), b"  ...\n"
    if sum(map(len, frames)) > room:
        # The innermost frames say the most.
        sizes = itertools.accumulate(map(len, reversed(frames)))
        frames = [gap, *frames[-max(1, sum(size <= room - len(gap) for size in sizes)) :]]
    return b"".join([summary, *frames]).decode(errors="ignore").rstrip()


def from_reason(kind: type[Exception], message: str) -> Exception:
    """The exception for a message that may end in `as_reason`, whose traceback is its cause."""
    summary, heading, frames = message.partition(_HEADING)
    error = kind(summary)
    if heading:
        error.__cause__ = RemoteTraceback(heading.lstrip() + frames)
    return error


def _summary_of(error: BaseException) -> str:
    with contextlib.suppress(Exception):
        return f"{type(error).__name__}: {error}"
    return type(error).__name__


def _printable(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


class Failure:
    """An exception in a form that can always be pickled."""

    def __init__(self, error: BaseException) -> None:
        self._reason, self._details = describe(error)

    def exception(self) -> BaseException:
        return _rebuild_or(RuntimeError(self._reason), *self._details)


def _rebuild_or(stand_in: Exception, pickled: bytes | None, text: str) -> BaseException:
    if (error := rebuild(pickled, text)) is not None:
        return error
    stand_in.__cause__ = RemoteTraceback(text)
    return stand_in


def _pickled(error: BaseException) -> bytes | None:
    with contextlib.suppress(Exception):
        data = _dumps(error)
        copy = pickle.loads(data)
        if type(copy) is type(error) and str(copy) == str(error):
            return data
    # Its constructor takes other arguments than it keeps, or some part cannot be pickled.
    with contextlib.suppress(Exception):
        state = {name: _portable(value) for name, value in vars(error).items()}
        if isinstance(error, BaseExceptionGroup):
            members = list(map(Failure, error.exceptions))
            return _dumps(_Made(_assemble_group, type(error), error.message, members, state))
        return _dumps(_Made(_assemble, type(error), tuple(map(_portable, error.args)), state))
    return None


def _dumps(value: object) -> bytes:
    """A class of `__main__` is the receiver's own if it has one, as after a fork, else a copy."""
    from . import _by_value

    by_value = _by_value.dumps(value)
    with contextlib.suppress(Exception):
        if (by_name := pickle.dumps(value, 5)) != by_value:
            return pickle.dumps(_Made(_load_either, by_name, by_value))
    return by_value


class _Made:
    """Unpickles as `make(*args)`."""

    def __init__(self, make: Callable[..., object], *args: object) -> None:
        self._recipe = make, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


def _load_either(first: bytes, second: bytes) -> object:
    try:
        return pickle.loads(first)
    except Exception:
        return pickle.loads(second)


def _portable(value: object) -> object:
    try:
        _dumps(value)
    except Exception:
        return repr(value)
    return value


def _assemble(
    kind: type[BaseException], args: tuple[object, ...], state: dict[str, object]
) -> BaseException:
    """An exception that is put together without its constructor."""
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


def _assemble_group(
    kind: type[BaseExceptionGroup], message: str, members: list[Failure], state: dict[str, object]
) -> BaseException:
    args = message, [member.exception() for member in members]
    group: BaseException = BaseExceptionGroup.__new__(kind, *args)
    group.args = args
    vars(group).update(state)
    return group
