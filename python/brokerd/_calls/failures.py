"""How a call fails, and how a handler's exception reaches its caller."""

import contextlib
import pickle

from .._errors import BrokerError, Cancelled, NotFound, WorkerLost, from_code


class NoHandler(NotFound):
    """The service had no handler in the time allowed."""


class DeadlineExceeded(Cancelled, TimeoutError):
    """The call was cancelled, because its `timeout` had passed."""


class HandlerError(BrokerError):
    """A handler's traceback: the cause of its exception, or itself if that could not travel."""


_BY_CODE: dict[str, type[Exception]] = {
    "no_handler": NoHandler,
    "timed_out": DeadlineExceeded,
    "worker_lost": WorkerLost,
}


def pack(error: BaseException) -> tuple[str, bytes]:
    """The traceback of an exception, and its pickle if it has one."""
    import traceback

    text = "".join(traceback.format_exception(error)).encode(errors="backslashreplace").decode()
    try:
        return text, pickle.dumps(error)
    except Exception:
        return text, b""


def unpack(code: str, message: str, detail: bytes) -> BaseException:
    """The exception for the failure of a call. The extension calls this."""
    if code != "handler_failed":
        return _BY_CODE[code](message) if code in _BY_CODE else from_code(code, message)
    cause = HandlerError(message.rstrip("\n"))
    with contextlib.suppress(Exception):
        error = pickle.loads(detail)
        # These two would pass for the end of the stream.
        if isinstance(error, Exception) and not isinstance(
            error, StopIteration | StopAsyncIteration
        ):
            error.__cause__ = cause
            return error
    return cause
