"""One inference request, from its bytes to those of its responses."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any, TypeVar

from .. import _native
from .._calls.models import StreamBegins
from .._driver import finish
from . import messages, requests, screening, tensors
from .daemon import VERSION, Daemon
from .failures import Failure, unsupported
from .outputs import Outputs

T = TypeVar("T")

# Reading more than this could hold up the other clients, so a thread does it.
_INLINE_BYTES = 64 << 10

# Below a call's default, because all clients share the limit of the gateway's one connection.
_UNREAD_BYTES = 1 << 20


class Inference:
    """An asynchronous iterator over what the handler gives, once it has been started."""

    def __init__(self) -> None:
        self.model = self.id = ""
        self.sequence: tuple[str, str] | None = None
        self.wants_empty_final = False
        self._outputs = Outputs([], None)
        self._responses: _native.Stream[object] | None = None

    async def start(self, daemon: Daemon, data: bytes, time_left: float | None) -> None:
        async def read(reader: Callable[..., T], *args: object) -> T:
            is_small = len(data) <= _INLINE_BYTES
            return reader(*args) if is_small else await asyncio.to_thread(reader, *args)

        request = await read(screening.parse, messages.Request, data)
        self.model, self.id = request.model_name, request.id
        began = time.monotonic()
        signature = await daemon.signature(self.model, request.model_version, waits=True)
        if time_left is not None:
            time_left -= time.monotonic() - began
        requests.check(request, signature)
        self._outputs = Outputs([output.name for output in request.outputs], signature.outputs)
        parameters = requests.parameters_of(request)
        self.wants_empty_final = requests.take_flag(
            parameters, "triton_enable_empty_final_response"
        )
        options = requests.call_options(self.id, parameters)
        options |= {"timeout": time_left, "max_bytes": _UNREAD_BYTES}
        if options["sequence_id"] is not None:
            self.sequence = self.model, str(options["sequence_id"])
        inputs = await read(tensors.read_inputs, request)
        del request
        self._responses = await daemon.send(self.model, inputs, **options)

    def cancel(self) -> None:
        if self._responses is not None:
            self._responses.cancel()

    def __aiter__(self) -> "Inference":
        return self

    async def __anext__(self) -> object:
        assert self._responses is not None
        return await finish(self._responses._next_later())

    async def only_response(self) -> Any:
        """The answer to a request that came alone."""
        given: list[object] = []
        with contextlib.suppress(StopAsyncIteration):
            while len(given) < 2:
                if (outputs := await anext(self)) is not StreamBegins:
                    given.append(outputs)
        if len(given) != 1:
            count = "several responses" if given else "no response"
            raise unsupported(f"the model {self.model!r} gave {count}; call it on a stream")
        response = messages.Response(model_name=self.model, model_version=VERSION, id=self.id)
        tensors.write_outputs(self._outputs.only_requested(given[0]), response)
        return response

    def stream_response(self, given: object, is_final: bool) -> bytes:
        """The response that `is_final` is what the handler has returned, and so its only one."""
        return self._stream_message(self._outputs.requested_first(given, is_final), is_final, "")

    def check_all_given(self) -> None:
        self._outputs.check_all_given()

    def stream_end(self, error: Failure | None = None) -> bytes:
        return self._stream_message({}, True, str(error or ""))

    def _stream_message(self, outputs: dict[str, object], is_final: bool, error: str) -> bytes:
        message = messages.StreamResponse(error_message=error)
        response = message.infer_response
        response.model_name, response.model_version, response.id = self.model, VERSION, self.id
        response.parameters.add(key="triton_final_response").value.bool_param = is_final
        tensors.write_outputs(outputs, response)
        data: bytes = message.SerializeToString()
        return data
