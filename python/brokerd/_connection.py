"""Which daemon this process uses, and its connections to that one and any other."""

import os
import stat
import sys
import threading
import warnings
from typing import Any

from . import _native, _opening, _private
from ._errors import Disconnected, NotFound
from ._native import Client

# The socket, the namespace and the daemon's identity.
Origin = tuple[str, str, int]

_lock = threading.RLock()
_chosen: Origin | None = None
# One for each namespace and identity, however the socket was spelled.
_clients: dict[tuple[str, int], Client] = {}


def connect(socket: str | os.PathLike[str] | None = None, namespace: str | None = None) -> None:
    """Choose the daemon for what this process and its workers open from now on.

    Without a `socket` that is `BROKERD_SOCKET`, else the user's or the machine's daemon, or a
    private one if neither has a socket. Calling this is needed only to name a socket, or after the
    daemon has died.
    """
    with _lock:
        _choose(_find(socket, namespace))
        if socket is not None or namespace is not None or "multiprocessing" in sys.modules:
            _worker_settings()["brokerd"] = _chosen


def disconnect() -> None:
    """Close this process's connections. Claims are retried, and arrays stay valid."""
    global _chosen
    with _lock:
        for connected in _clients.values():
            connected.close()
        _clients.clear()
        _chosen = None
        if "multiprocessing" in sys.modules:
            _worker_settings().pop("brokerd", None)


def status() -> dict[str, Any]:
    """The daemon at a glance, as `brokerctl status --json` prints it."""
    return client().status()


def client() -> Client:
    """The connection to this process's daemon, which is found or started on first use."""
    # Every task comes this way, so the usual case takes no lock.
    if (origin := _chosen) is not None and (known := _clients.get(origin[1:])) is not None:
        return known
    with _opening.holding(_lock):
        origin = chosen()
        return _choose(_find(None, None)) if origin is None else client_at(origin)


def chosen() -> Origin | None:
    """The daemon that this process has used, or that its parent named in `connect`."""
    if _chosen is None and "multiprocessing" in sys.modules:
        return _worker_settings().get("brokerd")
    return _chosen


def inherit(origin: Origin | None) -> None:
    """In a worker that multiprocessing has not started: use the daemon that its parent has."""
    _worker_settings()["brokerd"] = origin


def client_at(origin: Origin) -> Client:
    """The connection to the daemon that a handle came from."""
    socket, namespace, identity = origin
    if (known := _clients.get((namespace, identity))) is not None:
        return known
    with _opening.holding(_lock):
        if (known := _clients.get((namespace, identity))) is not None:
            return known
        new = Client(socket, namespace, _program_name())
        if new.origin != origin:
            raise Disconnected(
                f"the daemon at {socket!r} has been replaced; call brokerd.connect() to use "
                "the new one"
            )
        _clients[namespace, identity] = new
        return new


def _choose(new: Client) -> Client:
    global _chosen
    for key, known in list(_clients.items()):
        if not known.is_connected():
            del _clients[key]
    kept = _clients.setdefault(new.origin[1:], new)
    _chosen = kept.origin
    _native.unbind_all()
    return kept


def _find(socket: str | os.PathLike[str] | None, namespace: str | None) -> Client:
    name = _program_name()
    if socket is None:
        socket = os.environ.get("BROKERD_SOCKET") or None
    if socket is not None:
        path = os.fspath(socket)
        # Workers connect later, perhaps from another directory.
        is_file = path and not path.startswith("@")
        return Client(os.path.abspath(path) if is_file else path, namespace, name)
    if _has_default_socket():
        # A daemon that is down, paused or full is an error: others expect its queues there.
        try:
            return Client(None, namespace, name)
        except (PermissionError, NotFound) as refusal:
            message = f"using a private daemon, because the shared one refused: {refusal}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
    return _private.connect(name)


def _has_default_socket() -> bool:
    try:
        return stat.S_ISSOCK(os.stat(_native.default_socket()).st_mode)
    except OSError as error:
        return isinstance(error, PermissionError)


def _worker_settings() -> dict[str, Origin | None]:
    """What multiprocessing hands from a process to its workers, however it starts them."""
    from multiprocessing import current_process

    settings: dict[str, Origin | None] = vars(current_process())["_config"]
    return settings


def _program_name() -> str:
    name = os.path.basename(sys.argv[0]) if sys.argv else ""
    return name if name.isprintable() and name.strip("-cm") else "python"


def _forget_parents_connections() -> None:
    global _lock
    _lock = threading.RLock()
    _clients.clear()
    _native.unbind_all()


os.register_at_fork(after_in_child=_forget_parents_connections)
