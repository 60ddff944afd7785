"""Who may use the gateway."""

import asyncio
import hmac
import os
from typing import Any, Protocol
from urllib.parse import unquote

from grpc import StatusCode

from . import owners
from .daemon import Daemon
from .failures import Failure


class Admission(Protocol):
    async def check(self, context: Any) -> None:
        """Raise a `Failure` unless the client of this gRPC call may make a request now."""


class Anyone:
    """For a gateway that is open, or whose clients TLS has already checked."""

    async def check(self, context: Any) -> None:
        pass


class TokenHolders:
    def __init__(self, token: bytes) -> None:
        self._token = token

    async def check(self, context: Any) -> None:
        header = dict(context.invocation_metadata()).get("authorization", "")
        scheme, _, token = header.encode(errors="replace").partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(token, self._token):
            text = "this gateway needs its token, in the header `authorization: Bearer TOKEN`"
            raise Failure(StatusCode.UNAUTHENTICATED, text)


class Members:
    """The users of this machine who could call the services without the gateway."""

    def __init__(self, daemon: Daemon, address: owners.Address) -> None:
        self._daemon, self._address = daemon, address

    async def check(self, context: Any) -> None:
        uid = owners.owner_of(_address_of(context.peer()), self._address)
        if uid is None:
            text = "the gateway cannot tell which user has connected; start it with --token-file"
            raise Failure(StatusCode.UNAUTHENTICATED, text)
        # The daemon already holds the gateway's own user to its rules.
        if uid == os.geteuid():
            return
        if not await self._daemon.is_member(uid, await asyncio.to_thread(owners.groups_of, uid)):
            text = (
                f"user {uid} is no member of the gateway's namespace; have it listed under "
                "`users` in the daemon's config"
            )
            raise Failure(StatusCode.PERMISSION_DENIED, text)


def _address_of(peer: str) -> owners.Address:
    """gRPC names a peer as in `ipv4:127.0.0.1:5000` and `ipv6:%5B::1%5D:5000`."""
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    return host.strip("[]"), int(port)
