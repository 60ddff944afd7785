"""How a call fails, and how a handler's exception reaches its caller."""

from .._errors import BrokerError, Cancelled, NotFound, from_code
from .._failures import describe, rebuild
from .._native import Call


class NoHandler(NotFound):
    """The service had no handler in the time allowed."""


class DeadlineExceeded(Cancelled, TimeoutError):
    """The call was cancelled, because its `timeout` had passed."""


class HandlerError(BrokerError):
    """A handler failed in another language, or with an exception that cannot be rebuilt here."""


_BY_CODE: dict[str, type[Exception]] = {
    "no_handler": NoHandler,
    "timed_out": DeadlineExceeded,
}


def fail(call: Call, error: Exception) -> None:
    """Make `error` the end of a call: its traceback, and its pickle if it has one."""
    if isinstance(error, Cancelled) and call.cancelled:
        # Nobody would read it.
        return call.end()
    _, (pickled, text) = describe(error)
    call._fail(text.encode(errors="backslashreplace").decode(), pickled or b"")


def unpack(code: str, message: str, detail: bytes) -> BaseException:
    """The exception for the failure of a call. The extension calls this."""
    if code != "handler_failed":
        return _BY_CODE[code](message) if code in _BY_CODE else from_code(code, message)
    error = rebuild(detail, message)
    # These two would pass for the end of the stream.
    if isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    return HandlerError(message)
