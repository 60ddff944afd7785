"""Exceptions that say which sample they came from."""

import traceback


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
