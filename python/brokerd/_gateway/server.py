"""The gRPC server and its methods. gRPC answers all others with UNIMPLEMENTED."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from .. import _native
from .._calls.models import DATATYPES
from .._errors import BrokerError
from . import messages
from .daemon import VERSION, Daemon
from .failures import Failure, failure_of
from .inference import Inference
from .screening import parse
from .streams import Stream

Method = Callable[[bytes, Any], Awaitable[Any]]

# In gRPC's own health protocol.
_SERVING, _NOT_SERVING = 1, 2

_TYPE_NUMBERS = {datatype: number for number, datatype in enumerate(DATATYPES, start=1)}


class Gateway:
    def __init__(self, daemon: Daemon, max_request_bytes: int) -> None:
        self._daemon = daemon
        self._stopping = asyncio.Event()
        inference = {
            "ServerLive": _unary(self._is_live),
            "ServerReady": _unary(self._is_ready),
            "ServerMetadata": _unary(self._metadata),
            "ModelReady": _unary(self._is_model_ready),
            "ModelMetadata": _unary(self._model_metadata),
            "ModelConfig": _unary(self._model_config),
            "ModelInfer": _unary(self._infer),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream),
        }
        health = {"Check": _unary(self._health)}
        self._server = grpc.aio.server(
            handlers=[
                grpc.method_handlers_generic_handler("inference.GRPCInferenceService", inference),
                grpc.method_handlers_generic_handler("grpc.health.v1.Health", health),
            ],
            options=[
                ("grpc.max_receive_message_length", max_request_bytes),
                # Or a second gateway would share the port without a word.
                ("grpc.so_reuseport", 0),
            ],
        )

    def listen(self, address: str) -> int:
        """The port, which the system chooses if the address has port 0."""
        return self._server.add_insecure_port(address)

    async def run(self, grace: float, started: Callable[[], None]) -> None:
        """Serve until a signal comes, and then for `grace` seconds at most, or until another."""
        signals: asyncio.Queue[None] = asyncio.Queue()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
        await self._server.start()
        started()
        await signals.get()
        self._stopping.set()
        stopped = asyncio.create_task(self._server.stop(grace))
        again = asyncio.create_task(signals.get())
        await asyncio.wait([stopped, again], return_when=asyncio.FIRST_COMPLETED)
        await self._server.stop(None)
        await stopped

    async def _is_live(self, _data: bytes, _context: Any) -> Any:
        return messages.Verdict(holds=True)

    async def _is_ready(self, _data: bytes, _context: Any) -> Any:
        return messages.Verdict(holds=self._daemon.is_ready())

    async def _health(self, _data: bytes, _context: Any) -> Any:
        return messages.Health(status=_SERVING if self._daemon.is_ready() else _NOT_SERVING)

    async def _metadata(self, _data: bytes, _context: Any) -> Any:
        extensions = ["sequence", "sequence(string_id)", "parameters"]
        return messages.ServerMetadata(
            name="brokerd", version=_native.VERSION, extensions=extensions
        )

    async def _is_model_ready(self, data: bytes, _context: Any) -> Any:
        model = parse(messages.Model, data)
        with contextlib.suppress(Failure, BrokerError):
            self._daemon.signature(model.name, model.version)
            return messages.Verdict(holds=True)
        return messages.Verdict(holds=False)

    async def _model_metadata(self, data: bytes, _context: Any) -> Any:
        model = parse(messages.Model, data)
        inputs, outputs = self._daemon.signature(model.name, model.version)
        metadata = messages.ModelMetadata(name=model.name, versions=[VERSION], platform="brokerd")
        for listed, tensors in ((metadata.inputs, inputs), (metadata.outputs, outputs)):
            for name, tensor in (tensors or {}).items():
                listed.add(name=name, datatype=tensor.datatype, shape=tensor.shape)
        return metadata

    async def _model_config(self, data: bytes, _context: Any) -> Any:
        """A `max_batch_size` of 0, the default, tells clients that `dims` are whole shapes."""
        model = parse(messages.Model, data)
        inputs, outputs = self._daemon.signature(model.name, model.version)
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

    async def _stream(self, _requests: object, context: Any) -> None:
        try:
            await Stream(self._daemon, context, self._stopping).run()
        except Failure as failure:
            _fail(context, failure)


def _unary(method: Method) -> Any:
    async def answer(data: bytes, context: Any) -> bytes:
        try:
            response: bytes = (await method(data, context)).SerializeToString()
        except Exception as error:
            _fail(context, failure_of(error))
            return b""
        return response

    return grpc.unary_unary_rpc_method_handler(answer)


def _fail(context: Any, failure: Failure) -> None:
    context.set_code(failure.code)
    context.set_details(str(failure))
