"""The gRPC server and its methods. gRPC answers all others with UNIMPLEMENTED."""

import asyncio
import contextlib
import functools
import signal
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from .. import _native
from .._calls.models import DATATYPES
from .._errors import BrokerError
from . import messages
from .admission import Admission
from .daemon import VERSION, Daemon
from .failures import Failure, failure_of, invalid
from .inference import Inference
from .screening import parse
from .streams import Stream

Method = Callable[[bytes, Any], Awaitable[Any]]

# In gRPC's own health protocol.
_SERVING, _NOT_SERVING = 1, 2

# A daemon that has not answered after this many seconds is not ready.
_READY_SECONDS = 2

_TYPE_NUMBERS = {datatype: number for number, datatype in enumerate(DATATYPES, start=1)}


class Gateway:
    def __init__(self, daemon: Daemon, max_request_bytes: int) -> None:
        self._daemon = daemon
        self._stopping = asyncio.Event()
        self._server = grpc.aio.server(
            options=[
                ("grpc.max_receive_message_length", max_request_bytes),
                # Or a second gateway would share the port without a word.
                ("grpc.so_reuseport", 0),
            ],
        )

    def listen(self, address: str, tls: grpc.ServerCredentials | None) -> int:
        """The port, which the system chooses if the address has port 0."""
        if tls is None:
            return self._server.add_insecure_port(address)
        return self._server.add_secure_port(address, tls)

    async def run(self, admission: Admission, grace: float, started: Callable[[], None]) -> None:
        """Serve until a signal comes, and then for `grace` seconds at most, or until another."""
        signals: asyncio.Queue[None] = asyncio.Queue()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
        self._server.add_generic_rpc_handlers(self._handlers(admission))
        await self._server.start()
        started()
        await signals.get()
        self._stopping.set()
        stopped = asyncio.create_task(self._server.stop(grace))
        again = asyncio.create_task(signals.get())
        await asyncio.wait([stopped, again], return_when=asyncio.FIRST_COMPLETED)
        await self._server.stop(None)
        await stopped

    def _handlers(self, admission: Admission) -> list[Any]:
        not_ready = messages.Verdict(holds=False)
        inference = {
            # It tells no more than the open port does, and must not depend on the daemon.
            "ServerLive": grpc.stream_unary_rpc_method_handler(self._is_live),
            "ServerReady": _unary(self._is_ready, admission, not_ready),
            "ServerMetadata": _unary(self._metadata, admission),
            "ModelReady": _unary(self._is_model_ready, admission, not_ready),
            "ModelMetadata": _unary(self._model_metadata, admission),
            "ModelConfig": _unary(self._model_config, admission),
            "ModelInfer": _unary(self._infer, admission),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(
                functools.partial(self._stream, admission)
            ),
        }
        health = {"Check": _unary(self._health, admission, messages.Health(status=_NOT_SERVING))}
        return [
            grpc.method_handlers_generic_handler("inference.GRPCInferenceService", inference),
            grpc.method_handlers_generic_handler("grpc.health.v1.Health", health),
        ]

    async def _is_live(self, _requests: object, _context: Any) -> Any:
        # Anyone may ask, so the request is left unread, however large it is.
        return messages.Verdict(holds=True).SerializeToString()

    async def _is_ready(self, _data: bytes, _context: Any) -> Any:
        await self._daemon.ping()
        return messages.Verdict(holds=True)

    async def _health(self, _data: bytes, _context: Any) -> Any:
        await self._daemon.ping()
        return messages.Health(status=_SERVING)

    async def _metadata(self, _data: bytes, _context: Any) -> Any:
        extensions = ["sequence", "sequence(string_id)", "parameters"]
        return messages.ServerMetadata(
            name="brokerd", version=_native.VERSION, extensions=extensions
        )

    async def _is_model_ready(self, data: bytes, _context: Any) -> Any:
        model = parse(messages.Model, data)
        with contextlib.suppress(Failure):
            await self._daemon.signature(model.name, model.version)
            return messages.Verdict(holds=True)
        return messages.Verdict(holds=False)

    async def _model_metadata(self, data: bytes, _context: Any) -> Any:
        model = parse(messages.Model, data)
        inputs, outputs = await self._daemon.signature(model.name, model.version)
        metadata = messages.ModelMetadata(name=model.name, versions=[VERSION], platform="brokerd")
        for listed, tensors in ((metadata.inputs, inputs), (metadata.outputs, outputs)):
            for name, tensor in (tensors or {}).items():
                listed.add(name=name, datatype=tensor.datatype, shape=tensor.shape)
        return metadata

    async def _model_config(self, data: bytes, _context: Any) -> Any:
        """A `max_batch_size` of 0, the default, tells clients that `dims` are whole shapes."""
        model = parse(messages.Model, data)
        inputs, outputs = await self._daemon.signature(model.name, model.version)
        response = messages.ModelConfigResponse(config={"name": model.name, "platform": "brokerd"})
        for name, (datatype, shape, is_optional) in (inputs or {}).items():
            response.config.input.add(
                name=name, data_type=_TYPE_NUMBERS[datatype], dims=shape, optional=is_optional
            )
        for name, (datatype, shape, _) in (outputs or {}).items():
            response.config.output.add(name=name, data_type=_TYPE_NUMBERS[datatype], dims=shape)
        return response

    async def _infer(self, data: bytes, context: Any) -> Any:
        inference = Inference()
        try:
            await inference.start(self._daemon, data, context.time_remaining())
            return await inference.only_response()
        finally:
            inference.cancel()

    async def _stream(self, admission: Admission, _requests: object, context: Any) -> None:
        try:
            await admission.check(context)
            await Stream(self._daemon, admission, context, self._stopping).run()
        except (Failure, BrokerError, OSError) as error:
            _fail(context, failure_of(error))


def _unary(method: Method, admission: Admission, not_ready: Any = None) -> Any:
    """A method that has a `not_ready` answer gives it when the daemon is gone or silent."""

    async def respond(context: Any) -> Any:
        await admission.check(context)
        if (data := await context.read()) is grpc.aio.EOF:
            raise invalid("the call has no request")
        return await method(data, context)

    async def probe(context: Any) -> Any:
        with contextlib.suppress(BrokerError, TimeoutError):
            async with asyncio.timeout(_READY_SECONDS):
                return await respond(context)
        return not_ready

    async def answer(_requests: object, context: Any) -> bytes:
        try:
            response = await (respond(context) if not_ready is None else probe(context))
            data: bytes = response.SerializeToString()
        except Exception as error:
            _fail(context, failure_of(error))
            return b""
        return data

    # To clients this is a unary method. For one of those, gRPC would take in a stranger's whole
    # request before we could refuse it.
    return grpc.stream_unary_rpc_method_handler(answer)


def _fail(context: Any, failure: Failure) -> None:
    context.set_code(failure.code)
    context.set_details(str(failure))
