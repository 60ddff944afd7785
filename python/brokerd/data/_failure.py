"""Exceptions that say where they came from, and that survive the way to another process."""

import contextlib
import pickle
import traceback


class WorkerTraceback(Exception):
    """Stands as the cause of an exception from a worker, and prints as its traceback there."""


def summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def locate(error: Exception, where: str) -> Exception:
    """Add `where` to the message of `error`, which keeps its type and its attributes."""
    if isinstance(error, StopIteration):
        # It would pass for the end of the data.
        cause, error = error, RuntimeError("the dataset raised StopIteration")
        error.__cause__ = cause
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror} ({where})"
        error.args = (error.errno, error.strerror, *error.args[2:])
    elif len(error.args) <= 1 and type(error).__str__ in (Exception.__str__, KeyError.__str__):
        error.args = (f"{error.args[0]} ({where})" if error.args else where,)
    else:
        error.add_note(where)
    return error


class Failure:
    """An exception in a form that can always be pickled."""

    def __init__(self, error: BaseException) -> None:
        self._summary = summary(error)
        self._traceback = "".join(traceback.format_exception(error)).rstrip()
        self._pickle = b""
        with contextlib.suppress(Exception):
            self._pickle = pickle.dumps((type(error), error.args, vars(error), pickle.dumps(error)))

    def exception(self) -> BaseException:
        """The same exception, or a `RuntimeError` with its text if it could not travel."""
        error: BaseException = RuntimeError(self._summary)
        with contextlib.suppress(Exception):
            kind, args, attributes, whole = pickle.loads(self._pickle)
            try:
                error = pickle.loads(whole)
            except TypeError:
                # Its constructor takes something other than its `args`.
                error = kind.__new__(kind)
                vars(error).update(attributes)
            error.args = args
        error.__cause__ = WorkerTraceback(f"\n{self._traceback}")
        return error
