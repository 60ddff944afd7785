"""How a request fails: with a gRPC status, and a text that is fit for the network."""

import logging
import traceback

from grpc import StatusCode

from .._calls.failures import DeadlineExceeded, HandlerError, NoHandler
from .._errors import ArenaFull, Cancelled, Denied, Disconnected, Invalid, NotFound, WorkerLost
from .._failures import RemoteTraceback

_log = logging.getLogger("brokerd.gateway")

# The text travels percent-encoded in a trailer, of which clients take 8 KiB.
_MAX_TEXT_BYTES = 2000

# Subclasses come first.
_CODES: dict[type[Exception], StatusCode] = {
    NoHandler: StatusCode.UNAVAILABLE,
    WorkerLost: StatusCode.UNAVAILABLE,
    Disconnected: StatusCode.UNAVAILABLE,
    DeadlineExceeded: StatusCode.DEADLINE_EXCEEDED,
    Cancelled: StatusCode.CANCELLED,
    ArenaFull: StatusCode.RESOURCE_EXHAUSTED,
    Denied: StatusCode.PERMISSION_DENIED,
    # It is the sequence that is not found.
    NotFound: StatusCode.INVALID_ARGUMENT,
    Invalid: StatusCode.INVALID_ARGUMENT,
}


class Failure(Exception):
    """The end of one request."""

    def __init__(self, code: StatusCode, text: str) -> None:
        encoded = text.encode(errors="backslashreplace")
        if len(encoded) > _MAX_TEXT_BYTES:
            encoded = encoded[:_MAX_TEXT_BYTES] + b"..."
        super().__init__(encoded.decode(errors="ignore"))
        self.code = code


def invalid(text: str) -> Failure:
    return Failure(StatusCode.INVALID_ARGUMENT, text)


def too_large(text: str) -> Failure:
    return Failure(StatusCode.RESOURCE_EXHAUSTED, text)


def unsupported(text: str) -> Failure:
    return Failure(StatusCode.UNIMPLEMENTED, text)


def quoted(text: str) -> str:
    """A client's text in a message."""
    return repr(text) if len(text) <= 200 else f"{text[:200]!r}..."


def failure_of(error: Exception) -> Failure:
    """What a client is told. A traceback goes only to the gateway's log."""
    if isinstance(error, Failure):
        # A copy, because the frames of the original keep the request in memory.
        return Failure(error.code, str(error))
    is_handlers = isinstance(error.__cause__, RemoteTraceback)
    for kind, code in _CODES.items():
        if isinstance(error, kind) and not is_handlers:
            return Failure(code, str(error))
    if isinstance(error, HandlerError):
        details = str(error)
        summary = details.rstrip().rpartition("\n")[2]
    else:
        details = (
            str(error.__cause__) if is_handlers else "".join(traceback.format_exception(error))
        )
        summary = f"{type(error).__name__}: {error}"
    lines = (line if line.isprintable() else ascii(line) for line in details.strip().split("\n"))
    _log.error("a request failed:\n  %s", "\n  ".join(lines))
    return Failure(StatusCode.INTERNAL, summary)
