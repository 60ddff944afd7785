"""What a task takes along beside its arguments, if it is not a plain one."""

from typing import Any, NamedTuple

from .._native import Function, Task
from . import streams
from .checks import Checks
from .options import Settings

# The keyword under which they travel.
_TERMS = "<terms>"

# The keyword of the one input of a task that checks a reference which another has returned.
RETURNED = "<returned>"


class Terms(NamedTuple):
    channel: streams.Channel | None = None
    drops_result: bool = False
    retried: tuple[type[BaseException], ...] = ()
    max_attempts: int = 1


PLAIN = Terms()


def is_plain(settings: Settings, checks: Checks) -> bool:
    return settings.num_returns > 0 and not settings.retry_exceptions and not checks.is_generator


def submit(
    to: Function, args: tuple[Any, ...], kwargs: dict[str, Any], settings: Settings, checks: Checks
) -> Any:
    """Returns a reference, a list of them, a stream or `None`."""
    count, channel = settings.num_returns, None
    if is_plain(settings, checks):
        return to.submit(args, kwargs, count)
    if checks.is_generator and count == 1:
        channel = streams.new_channel(to.client)
        to = to.with_stream(channel._handle())
    terms = Terms(channel, count == 0, settings.retry_exceptions, settings.max_attempts)
    result = to.submit(args, {**kwargs, _TERMS: terms}, max(count, 1))
    return streams.RefStream(channel, result) if channel is not None else result if count else None


def submit_portable(to: Function, args: tuple[Any, ...], kwargs: dict[str, Any], count: int) -> Any:
    if kwargs:
        raise TypeError("what is known only by its name takes no keywords")
    result = to.submit_portable(args, max(count, 1))
    return result if count else None


def unpack(task: Task, checks: Checks) -> tuple[Any, dict[str, Any], Terms]:
    """A task's arguments, with the values of its inputs in their places."""
    arguments = task.take_arguments(False)
    if task.is_portable:
        plain = arguments if isinstance(arguments, list) else [arguments]
        args = ([] if arguments == b"" else plain) + task.take_inputs()
        checks.call(args, {})
        return args, {}, PLAIN
    args, kwargs, places = arguments
    if places:
        for place, value in zip(places, task.take_inputs(), strict=True):
            if place != RETURNED:
                checks.argument(place, value)
            (kwargs if isinstance(place, str) else args)[place] = value
    return args, kwargs, kwargs.pop(_TERMS, PLAIN) if kwargs else PLAIN
