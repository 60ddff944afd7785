"""Calls: one request to a service, any number of responses, and exactly one end."""

from .caller import Service, call, stream
from .channel import Channel, Response
from .failures import DeadlineExceeded, HandlerError, NoHandler
from .jobs import current_call, current_calls
from .places import admit
from .server import Server, loading, serve

__all__ = [
    "Channel",
    "DeadlineExceeded",
    "HandlerError",
    "NoHandler",
    "Response",
    "Server",
    "Service",
    "admit",
    "call",
    "current_call",
    "current_calls",
    "loading",
    "serve",
    "stream",
]
