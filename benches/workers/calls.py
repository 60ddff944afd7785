"""A handler or a caller, through brokerd or gRPC. Both carry plain bytes, with no serializer."""

import collections
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from . import timing

SIZE = 64


def numbered(sequence: int) -> bytes:
    return sequence.to_bytes(SIZE, "little")


def check(response: bytes, sequence: int) -> None:
    if response != numbered(sequence):
        raise ValueError(f"response {sequence} is {response!r}")


def count() -> Iterator[bytes]:
    for sequence in itertools.count():
        yield numbered(sequence)


class Brokerd:
    def __init__(self, directory: str) -> None:
        import brokerd

        self._brokerd = brokerd

    def serve(self) -> None:
        self._brokerd.serve("bench", lambda request: request or count())

    def caller(self) -> Callable[[bytes], bytes]:
        call = self._brokerd.call
        return lambda request: call("bench", request)

    def stream(self, request: bytes = b"") -> Iterator[bytes]:
        responses: Iterator[bytes] = self._brokerd.stream("bench", request)
        return responses

    def serve_batches(self, step: float) -> None:
        """An empty request streams for ever, and any other is echoed after one step."""
        brokerd = self._brokerd

        def model(requests: list[bytes]) -> Iterator[tuple[int, bytes]]:
            batch = dict(enumerate(requests))
            while batch:
                time.sleep(step)
                for index, request in list(batch.items()):
                    yield index, request
                    if request:
                        brokerd.current_calls()[index].end()
                        del batch[index]
                batch |= brokerd.admit()

        brokerd.serve("bench", model, batch_size=8)

    def fill_batch(self) -> None:
        """Keeps all but one of the batch's places taken."""
        for _ in range(7):
            next(responses := self.stream())
            threading.Thread(target=collections.deque, args=(responses, 0), daemon=True).start()


class Grpc:
    def __init__(self, directory: str) -> None:
        import grpc

        self._grpc, self._address = grpc, f"unix:{directory}/grpc.sock"

    def serve(self) -> None:
        grpc = self._grpc
        methods = {
            "Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request),
            "Count": grpc.unary_stream_rpc_method_handler(lambda request, _: count()),
        }
        handlers = [grpc.method_handlers_generic_handler("Bench", methods)]
        server = grpc.server(ThreadPoolExecutor(1), handlers)
        server.add_insecure_port(self._address)
        server.start()
        server.wait_for_termination()

    def _connect(self) -> None:
        self._channel = self._grpc.insecure_channel(self._address)
        self._grpc.channel_ready_future(self._channel).result()

    def caller(self) -> Callable[[bytes], bytes]:
        self._connect()
        call: Callable[[bytes], bytes] = self._channel.unary_unary("/Bench/Echo")
        return call

    def stream(self) -> Iterator[bytes]:
        self._connect()
        responses: Iterator[bytes] = self._channel.unary_stream("/Bench/Count")(b"")
        return responses


def main() -> None:
    job = timing.job()
    peer = Brokerd(job.directory) if job.peer == "brokerd" else Grpc(job.directory)
    if job.role == "serve":
        peer.serve()
    elif job.role == "batch":
        assert isinstance(peer, Brokerd)
        peer.serve_batches(job.step)
    elif job.role == "join":
        assert isinstance(peer, Brokerd)
        peer.fill_batch()
        timing.latency(lambda sequence: check(next(peer.stream(numbered(sequence))), sequence))
    elif job.role == "unary":
        call = peer.caller()
        timing.latency(lambda sequence: check(call(numbered(sequence)), sequence))
    else:
        responses = peer.stream()
        timing.rate(lambda sequence: check(next(responses), sequence), warm_up=1024, stride=256)


if __name__ == "__main__":
    main()
