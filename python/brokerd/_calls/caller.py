"""Calling a service."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, TypedDict, Unpack

from .. import _connection, _native, _opening, _private
from .failures import DeadlineExceeded


class Service:
    """A service that can stand wherever its name can, and be sent to other processes.

    Without a name it is private: only those who are given this object find it.
    """

    def __init__(self, name: str | None = None) -> None:
        client = _connection.client()
        self.name = _native.Service.private_name(client) if name is None else name
        self._origin = client.origin
        if name is not None:
            _private.warn_of_name(client, "service", name)

    def __repr__(self) -> str:
        return f"<Service {self.name!r}>"

    def info(self) -> dict[str, Any]:
        """Its entry in `status()["services"]`, and `about`. `NotFound` without handler or call."""
        return {"about": "", **find(self).info()}


class CallOptions(TypedDict, total=False):
    """The keyword arguments of `call`, `stream` and `Channel.send`."""

    timeout: float | None
    handler_wait: float | None
    request_id: object
    headers: Mapping[str, str] | None
    max_items: int | None
    max_bytes: int | None
    sequence_id: str | int | None
    sequence_start: bool
    sequence_end: bool


def find(service: str | Service, **options: Unpack[CallOptions]) -> _native.Service:
    client, options["timeout"] = _connect(service, options.get("timeout"))
    if isinstance(service, Service):
        return _native.Service(client, service.name, **options)
    found = _native.Service(client, service, **options)
    _private.warn_of_name(client, "service", service)
    return found


def identity(service: str | Service) -> tuple[_connection.Origin, str]:
    """The same for a service, however it is given."""
    if isinstance(service, Service):
        return service._origin, service.name
    return _connection.client().origin, service


def _connect(service: str | Service, timeout: float | None) -> tuple[_native.Client, float | None]:
    connect = _connection.client
    if isinstance(service, Service):
        connect = functools.partial(_connection.client_at, service._origin)
    try:
        return _opening.within(timeout, "timed_out", connect)
    except TimeoutError as error:
        raise DeadlineExceeded(str(error)) from None


def call(name: str | Service, request: object, **options: Unpack[CallOptions]) -> Any:
    """Send a request and return its one response. None or several are an error.

    The call is cancelled after `timeout` seconds. While the service has no handler, the request
    waits for `handler_wait` seconds, five by default. A handler's exception is raised here.
    """
    return find(name, **options).call(request, True)


def stream(
    name: str | Service, request: object, **options: Unpack[CallOptions]
) -> _native.Stream[Any]:
    """Send a request at once, and return an iterator over its responses.

    It takes the options of `call`. The handler pauses while `max_items` responses or `max_bytes`
    are unread. `cancel()` stops it, and so does dropping the iterator.
    """
    return find(name, **options).stream(request, True)
