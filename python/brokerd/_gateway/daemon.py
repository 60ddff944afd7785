"""The gateway's connection to the daemon, which is made anew after the daemon has been replaced."""

from typing import Any, Unpack

from grpc import StatusCode

from .. import _native
from .._calls.caller import CallOptions
from .._calls.models import Signature, declared
from .._driver import LATER, finish
from .._errors import BrokerError, Disconnected, Invalid, NotFound
from .failures import Failure, quoted

# Services have no versions, and Triton's clients expect a model to have one.
VERSION = "1"


class Daemon:
    def __init__(self, socket: str | None, namespace: str | None) -> None:
        self._address = socket, namespace
        self._client = self._connect()

    def is_ready(self) -> bool:
        try:
            # Any answer will do.
            self._find("gateway")
        except BrokerError:
            return False
        return True

    def signature(self, name: str, version: str) -> Signature:
        """The tensors of a model that is ready. Any other is a failure."""
        info = self._find(name)
        if info is None:
            text = f"unknown model {quoted(name)}: no service has that name"
            raise Failure(StatusCode.NOT_FOUND, text)
        if version not in ("", VERSION):
            text = f"unknown model version {quoted(version)}: {name!r} has only version {VERSION}"
            raise Failure(StatusCode.NOT_FOUND, text)
        if not info["handlers"]:
            raise Failure(StatusCode.UNAVAILABLE, f"the model {name!r} has no handler at present")
        return declared(info.get("about", ""))

    async def send(
        self, name: str, request: object, **options: Unpack[CallOptions]
    ) -> _native.Stream[object]:
        """Unlike `aio.stream`, this returns only once the request has its place in the backlog."""
        return await finish(_native.Service(self._client, name, **options).stream(request, LATER))

    def _connect(self) -> _native.Client:
        # This never starts a private daemon, where no handler would be found.
        return _native.Client(*self._address, "gateway")

    def _find(self, name: str) -> dict[str, Any] | None:
        try:
            try:
                return _native.Service(self._client, name).info()
            except Disconnected:
                self._client = self._connect()
                return _native.Service(self._client, name).info()
        except (NotFound, Invalid):
            return None
