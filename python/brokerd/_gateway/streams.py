"""A client's stream, which carries many requests at once."""

from __future__ import annotations

import asyncio
from typing import Any

import grpc

from .._calls.models import StreamBegins
from .admission import Admission
from .daemon import Daemon
from .failures import Failure, failure_of
from .inference import Inference

# A stream is not read while this many of its requests are unfinished.
MAX_IN_FLIGHT = 256


class Stream:
    """One task reads, one relays each request's responses, and `run` alone writes."""

    def __init__(
        self, daemon: Daemon, admission: Admission, context: Any, stopping: asyncio.Event
    ) -> None:
        self._daemon, self._admission = daemon, admission
        self._context, self._stopping = context, stopping
        self._ends_on_error = ("triton_grpc_error", "true") in context.invocation_metadata()
        self._room = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._relays: set[asyncio.Task[None]] = set()
        # Responses, and then what ends the stream.
        self._outbox: asyncio.Queue[bytes | Failure | None] = asyncio.Queue(1)
        # Clients match what handlers return to their requests by order alone.
        self._returns = _Line()
        # The relay of the newest unfinished request of each model's sequence.
        self._sequences: dict[tuple[str, str], asyncio.Task[None]] = {}

    async def run(self) -> None:
        reader = asyncio.create_task(self._read_to_the_end())
        try:
            while isinstance(message := await self._outbox.get(), bytes):
                await self._context.write(message)
                del message
            if message is not None:
                raise message
        finally:
            for task in (reader, *self._relays):
                task.cancel()

    async def _read_to_the_end(self) -> None:
        reading = asyncio.create_task(self._read())
        stopping = asyncio.create_task(self._stopping.wait())
        try:
            await asyncio.wait([reading, stopping], return_when=asyncio.FIRST_COMPLETED)
            end: Failure | None = Failure(grpc.StatusCode.UNAVAILABLE, "the gateway is stopping")
            if reading.done():
                end = await reading
        finally:
            reading.cancel()
            stopping.cancel()
        while self._relays:
            await asyncio.wait(self._relays)
        await self._outbox.put(end)

    async def _read(self) -> Failure | None:
        """Requests are sent one after the other, which keeps a sequence in order."""
        try:
            while await self._room.acquire():
                if (data := await self._context.read()) is grpc.aio.EOF:
                    break
                await self._start(data)
                del data
        except Exception as error:
            return failure_of(error)
        return None

    async def _start(self, data: bytes) -> None:
        inference, refusal = Inference(), None
        try:
            # A stream can outlast its user's membership.
            await self._admission.check(self._context)
            await inference.start(self._daemon, data, self._context.time_remaining())
        except Exception as error:
            refusal = failure_of(error)
        sequence, turn = inference.sequence, self._returns.join()
        previous = self._sequences.get(sequence) if sequence else None
        relay = asyncio.create_task(self._relay(inference, refusal, turn, previous))
        self._relays.add(relay)
        if sequence:
            self._sequences[sequence] = relay

        def finish(_: object) -> None:
            inference.cancel()
            if sequence and self._sequences.get(sequence) is relay:
                del self._sequences[sequence]
            self._relays.remove(relay)
            self._returns.leave(turn)
            self._room.release()

        relay.add_done_callback(finish)

    async def _relay(
        self,
        inference: Inference,
        refusal: Failure | None,
        turn: asyncio.Future[None],
        previous: asyncio.Task[None] | None,
    ) -> None:
        try:
            if previous is not None:
                await asyncio.wait([previous])
            if refusal is not None:
                raise refusal
            await self._relay_responses(inference, turn)
        except Exception as error:
            inference.cancel()
            failure = failure_of(error)
            await turn
            message = inference.stream_end(failure)
            await self._outbox.put(failure if self._ends_on_error else message)

    async def _relay_responses(self, inference: Inference, turn: asyncio.Future[None]) -> None:
        yields = False
        async for outputs in inference:
            if outputs is StreamBegins:
                yields = True
                self._returns.leave(turn)
                continue
            message = inference.stream_response(outputs, is_final=not yields)
            # A slow client must not keep arrays in the arena.
            del outputs
            await turn
            await self._outbox.put(message)
            if not yields:
                return
            del message
        inference.check_all_given()
        if inference.wants_empty_final:
            await self._outbox.put(inference.stream_end())


class _Line:
    """Gives turns in the order of joining."""

    def __init__(self) -> None:
        self._turns: dict[asyncio.Future[None], None] = {}

    def join(self) -> asyncio.Future[None]:
        """A future that is done once all before it have left, or it has left itself."""
        turn = asyncio.get_running_loop().create_future()
        if not self._turns:
            turn.set_result(None)
        self._turns[turn] = None
        return turn

    def leave(self, turn: asyncio.Future[None]) -> None:
        self._turns.pop(turn, None)
        for released in (turn, next(iter(self._turns), turn)):
            if not released.done():
                released.set_result(None)
