"""A real gateway, and Triton's own client for it."""

import contextlib
import queue
import re
import threading
from pathlib import Path

import brokerd
import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from support import DEADLINE
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

COMMAND = "from brokerd.__main__ import main; main()"
# The gateway has to do without it.
WITHOUT_TRITON = "import sys; sys.modules['tritonclient'] = None\n"


class Gateway:
    def __init__(self, programs, *args, host="127.0.0.1"):
        self.process = programs.start(
            WITHOUT_TRITON + COMMAND, "gateway", "--listen", f"{host}:0", *args
        )
        line = self.process.stderr.readline()
        assert re.fullmatch(rf"listening on {re.escape(host)}:[1-9]\d*\n", line), line
        self.address = line.split()[-1]
        self.client = triton.InferenceServerClient(self.address)
        # Without probing, gRPC's window stays small, so a client that stops reading is soon felt.
        self.channel = grpc.insecure_channel(self.address, [("grpc.http2.bdp_probe", 0)])
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)

    def infer(self, model, arrays, **options):
        return self.client.infer(model, inputs(arrays), **{"client_timeout": DEADLINE} | options)

    def stream(self, **options):
        return Stream(self.client, options)

    def peak_bytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10

    def log(self):
        """All that it wrote after its first line, once it has ended well."""
        output, errors = self.process.communicate(timeout=DEADLINE)
        assert (self.process.returncode, output) == (0, ""), errors
        return errors

    def close(self):
        self.client.stop_stream(cancel_requests=True)
        self.client.close()
        self.channel.close()


class Stream:
    def __init__(self, client, options):
        self._client, self._answers = client, queue.Queue()
        client.start_stream(lambda result, error: self._answers.put(error or result), **options)

    def send(self, model, arrays, **options):
        self._client.async_stream_infer(model, inputs(arrays), **options)

    def get(self):
        return self._answers.get(timeout=DEADLINE)

    def rest(self):
        """What comes until the gateway ends the stream."""
        self._client.stop_stream()
        return list(self._answers.queue)


@contextlib.contextmanager
def serving():
    """Gives a function that serves a handler from a thread."""
    servers = []

    def serve(name, handler, **options):
        servers.append(server := brokerd.Server(name, handler, **options))
        threading.Thread(target=run, args=[server], daemon=True).start()

    def run(server):
        with contextlib.suppress(brokerd.Disconnected):
            server.run()

    yield serve
    for server in servers:
        server.stop()


def count(arrays):
    for i in range(arrays["n"].item()):
        yield {"x": np.array(i)}


class Endless:
    """A handler that says when it has begun, and when it was closed."""

    def __init__(self, size=1):
        self.begun, self.closed, self.made = threading.Event(), threading.Event(), 0
        self._chunk = np.zeros(size, np.uint8)

    def __call__(self, arrays):
        self.begun.set()
        try:
            while True:
                self.made += 1
                yield {"x": np.array(self.made), "chunk": self._chunk}
        finally:
            self.closed.set()


def request(model="echo", raw=(), **tensor):
    tensor = {"name": "x", "datatype": "INT32", "shape": [2]} | tensor
    return service_pb2.ModelInferRequest(model_name=model, inputs=[tensor], raw_input_contents=raw)


def inputs(arrays):
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    return [
        triton.InferInput(name, it.shape, np_to_triton_dtype(it.dtype)).set_data_from_numpy(it)
        for name, it in arrays.items()
    ]


def brief(result):
    """A streamed result's id, its output `x` if it has one, and whether it is final."""
    response, x = result.get_response(), result.as_numpy("x")
    assert "triton_final_response" in response.parameters
    is_final = response.parameters["triton_final_response"].bool_param
    return response.id, None if x is None else x.tolist(), is_final


@contextlib.contextmanager
def fails(code, text=""):
    with pytest.raises((InferenceServerException, grpc.RpcError)) as caught:
        yield
    error = caught.value
    is_raw = isinstance(error, grpc.RpcError)
    status, message = (
        (error.code(), error.details()) if is_raw else (error.status(), error.message())
    )
    assert str(status) == f"StatusCode.{code}", message
    assert re.search(text, message), message
