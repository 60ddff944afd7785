"""Metadata and single requests, as Triton's own client sees them."""

import asyncio
import struct

import brokerd
import numpy as np
import pytest
import tritonclient.grpc as triton
from brokerd import aio
from gateway_support import COMMAND, fails, request
from support import DEADLINE, MIB

pytestmark = pytest.mark.usefixtures("daemon")

NUMBERS = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64".split()  # noqa: SIM905


def test_health_and_metadata(gateway, serve):
    tensors = {"text": ("BYTES", [1]), "speed": ("FP32", (), "optional")}
    serve("tts", print, about="speech", inputs=tensors, outputs={"audio": ("INT16", [1, -1])})
    client = gateway.client
    assert client.is_server_live() and client.is_server_ready()
    assert gateway.channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"
    server = client.get_server_metadata()
    assert (server.name, server.version) == ("brokerd", brokerd.__version__)
    assert client.is_model_ready("tts") and client.is_model_ready("tts", "1")
    assert not any(client.is_model_ready(*it) for it in [("tts", "2"), ("no",), ("",), ("\n",)])
    assert client.get_model_metadata("tts", as_json=True) == {
        "name": "tts",
        "versions": ["1"],
        "platform": "brokerd",
        "inputs": [
            {"name": "text", "datatype": "BYTES", "shape": ["1"]},
            {"name": "speed", "datatype": "FP32"},
        ],
        "outputs": [{"name": "audio", "datatype": "INT16", "shape": ["1", "-1"]}],
    }
    assert brokerd.Service("tts").info()["about"].splitlines()[0] == "speech"
    serve("prose", print, about="tensors: all sorts")
    assert not client.get_model_metadata("prose").inputs
    with fails("NOT_FOUND", "unknown model 'no'"):
        client.get_model_metadata("no")


def test_a_model_has_a_configuration_of_its_tensors(gateway, serve):
    types = [triton.np_to_triton_dtype(np.dtype(name)) for name in NUMBERS]
    inputs = {"text": ("BYTES", [1]), "speed": ("FP32", [-1, 2], "optional")}
    serve("tts", print, inputs=inputs, outputs={name: (name, [3]) for name in types})
    assert gateway.client.get_model_config("tts", "1", as_json=True)["config"] == {
        "name": "tts",
        "platform": "brokerd",
        "input": [
            {"name": "text", "data_type": "TYPE_STRING", "dims": ["1"]},
            {"name": "speed", "data_type": "TYPE_FP32", "dims": ["-1", "2"], "optional": True},
        ],
        "output": [{"name": name, "data_type": f"TYPE_{name}", "dims": ["3"]} for name in types],
    }
    assert gateway.client.get_model_config("echo").config.name == "echo"
    with fails("NOT_FOUND", "unknown model 'no'"):
        gateway.client.get_model_config("no")


def test_tensors_are_declared_with_asyncio_and_from_the_shell(gateway, programs):
    flags = ["--input", "in:0:FP32:-1,3", "--input", "k:INT8::optional", "--output", "y:BOOL:1"]
    assert "serving" in programs.start(COMMAND, "serve", "builtins:dict", *flags).stderr.readline()
    found = gateway.client.get_model_metadata("dict")
    tensors = [(it.name, it.datatype, it.shape) for it in (*found.inputs, *found.outputs)]
    assert tensors == [("in:0", "FP32", [-1, 3]), ("k", "INT8", []), ("y", "BOOL", [1])]
    assert gateway.infer("dict", {"in:0": np.ones((2, 3), "f4")}).as_numpy("in:0").sum() == 6

    async def main():
        server = asyncio.create_task(aio.serve("later", dict, outputs={"y": ("FP16", [2])}))
        await asyncio.sleep(0)
        assert gateway.client.get_model_metadata("later").outputs[0].datatype == "FP16"
        server.cancel()

    asyncio.run(main())


@pytest.mark.parametrize(
    ("tensors", "text"),
    [
        (["x"], "must be a dictionary"),
        ({"x": "FP32"}, "give a datatype and a shape"),
        ({"x": ("FP32", [1], "maybe")}, "give a datatype and a shape"),
        ({"x": (np.float32, [1])}, "use one of BOOL"),
        ({"x": ("FP32", [None])}, "-1 for any size"),
        ({"x": ("FP32", [-2])}, "-1 for any size"),
    ],
)
def test_a_wrong_declaration_is_explained(tensors, text):
    with pytest.raises((TypeError, ValueError), match=text):
        brokerd.Server("model", print, inputs=tensors)


def test_requests_are_held_to_the_declaration(gateway, serve):
    tensors = {"x": ("INT64", [-1, 2]), "y": ("INT64", [], "optional")}
    serve("strict", dict, inputs=tensors, outputs=tensors)
    assert gateway.infer("strict", {"x": [[1, 2]]}).as_numpy("x").tolist() == [[1, 2]]
    for arrays, text in [
        ({"y": 1}, "'x' is missing"),
        ({"x": [[1, 2]], "z": 1}, "no input 'z'"),
        ({"x": [[1.0, 2.0]]}, "must be INT64.*not 'FP64'"),
        ({"x": [[1, 2, 3]]}, r"shape \[-1, 2\], not .* \[1, 3\]"),
        ({"x": [1, 2]}, r"of shape \[2\]"),
    ]:
        with fails("INVALID_ARGUMENT", text):
            gateway.infer("strict", arrays)
    with fails("INVALID_ARGUMENT", "no output 'z'"):
        gateway.infer("strict", {"x": [[1, 2]]}, outputs=[triton.InferRequestedOutput("z")])


def test_every_type_and_shape_arrives_and_returns(gateway, serve):
    seen = {}
    serve("keep", lambda arrays: seen.update(arrays) or arrays)
    arrays = {name: np.arange(-3, 3).reshape(2, 3).astype(name) for name in NUMBERS}
    arrays["bytes"] = np.array([[b"", b"a\0\0"], ["žluťoučký 马".encode(), b"\xff"]], object)
    arrays |= {"scalar": np.array(7), "empty": np.zeros((0, 3)), "none": np.zeros(0, object)}
    arrays["large"] = np.random.default_rng(0).random(MIB)
    result = gateway.infer("keep", arrays, request_id="é\n" * 200)
    for name, array in arrays.items():
        np.testing.assert_array_equal(seen[name], array, strict=True)
        np.testing.assert_array_equal(result.as_numpy(name), array, strict=True)
        assert seen[name].flags.writeable
    assert {type(element) for element in seen["bytes"].flat} == {bytes}
    response = result.get_response()
    assert (response.id, response.model_name, response.model_version) == ("é\n" * 200, "keep", "1")
    assert gateway.infer("echo", {"x": 5}, compression_algorithm="gzip").as_numpy("x") == 5


def test_typed_contents(gateway):
    for datatype, field, values in [
        ("BOOL", "bool", [True, False]),
        *((f"INT{bits}", "int", [-(1 << bits - 1), 1]) for bits in (8, 16, 32)),
        *((f"UINT{bits}", "uint", [(1 << bits) - 1, 1]) for bits in (8, 16, 32)),
        ("INT64", "int64", [-(1 << 63), 1]),
        ("UINT64", "uint64", [(1 << 64) - 1, 1]),
        ("FP32", "fp32", [0.5, -np.inf]),
        ("FP64", "fp64", [0.1, 2]),
        ("BYTES", "bytes", [b"\0", "é".encode()]),
    ]:
        typed = request(datatype=datatype, contents={f"{field}_contents": values})
        response = gateway.stub.ModelInfer(typed)
        assert response.outputs[0].datatype == datatype
        assert triton.InferResult(response).as_numpy("x").tolist() == values


def test_outputs_may_be_whatever_numpy_makes_a_tensor_of(gateway, serve):
    grid = np.arange(6).reshape(2, 3)
    cases = {
        "big-endian": (grid.astype(">i4"), grid.tolist()),
        "transposed": (grid.T, grid.T.tolist()),
        "number": (1.5, 1.5),
        "text": ("é", "é".encode()),
        "texts": (np.array(["a", "é"]), [b"a", "é".encode()]),
        "zeros": ([b"a\0", b""], [b"a\0", b""]),
    }
    serve("model", lambda _: {name: given for name, (given, _) in cases.items()})
    result = gateway.infer("model", {})
    for name, (_, expected) in cases.items():
        assert result.as_numpy(name).tolist() == expected
    wrong = [None, {1: 2}, {"x": 1j}, {"x": [None]}, {"x": [[1], [1, 2]]}]
    serve("wrong", lambda arrays: wrong[arrays["i"].item()])
    for i in range(len(wrong)):
        with fails("INTERNAL", "dictionary of named arrays|'x' is no tensor"):
            gateway.infer("wrong", {"i": i})


def test_bad_requests_get_their_status(gateway):
    twice = request(raw=[bytes(8)])
    twice.MergeFrom(request(raw=[bytes(8)]))
    for bad, text in [
        (request(raw=[bytes(7)]), r"'x' has 7 bytes, but INT32 of shape \[2\] needs 8"),
        (request(raw=[bytes(8)], shape=[1 << 40, 1 << 40]), "has 8 bytes"),
        (request(raw=[bytes(8)], shape=[-1, -2]), "negative"),
        (request(raw=[b""], shape=[0, 1 << 62, 1 << 62]), "too large"),
        (request(raw=[bytes(4)], shape=[1] * 33), "33 dimensions"),
        (request(raw=[bytes(8)], datatype="O"), "use one of"),
        (request(raw=[bytes(8)] * 2), "1 inputs, but 2 raw"),
        (request(raw=[bytes(8)], contents={"int_contents": [1, 2]}), "both"),
        (request(), "has 0 elements"),
        (request(contents={"fp32_contents": [1, 2]}), "belongs in int_contents"),
        (request(datatype="FP16", contents={"fp32_contents": [1, 2]}), "belongs in raw"),
        (request(datatype="INT8", contents={"int_contents": [1, 128]}), "128, which is no INT8"),
        (request(datatype="BYTES", raw=[bytes(4)], shape=[1 << 40]), "has 1 elements"),
        (request(datatype="BYTES", raw=[bytes(9)]), "ends within an element"),
        (request(datatype="BYTES", raw=[bytes(4) + struct.pack("<I", 1 << 31)]), "ends within"),
        (twice, "given twice"),
    ]:
        with fails("INVALID_ARGUMENT", text):
            gateway.stub.ModelInfer(bad)
    send = gateway.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    for garbage in [b"\xff", b"\x0a\x05a", b"\x0a\x01\xff", b"\x0b\x0c", b"\x80" * 20]:
        with fails("INVALID_ARGUMENT", "not a message"):
            send(garbage)
    for model, version in [("no", ""), ("", ""), ("马" * 100_000, ""), ("echo", "2")]:
        with fails("NOT_FOUND", "unknown model"):
            gateway.infer(model, {}, model_version=version)
    with fails("INVALID_ARGUMENT", "headers"):
        gateway.infer("echo", {}, parameters={"long": "x" * 5000})


def test_what_is_not_supported_says_so(gateway):
    client = gateway.client
    shared = triton.InferInput("x", [1], "FP32").set_shared_memory("region", 4)
    classes = triton.InferRequestedOutput("x", class_count=2)
    for unsupported in [
        client.get_inference_statistics,
        client.get_model_repository_index,
        lambda: client.load_model("echo"),
        lambda: client.register_system_shared_memory("region", "/key", 4),
        lambda: client.infer("echo", [shared]),
        lambda: gateway.infer("echo", {"x": 1}, outputs=[classes]),
        lambda: gateway.stub.ModelInfer(request(datatype="BF16", raw=[bytes(4)])),
        lambda: gateway.infer("count", {"n": 0}),
        lambda: gateway.infer("count", {"n": 2}),
    ]:
        with fails("UNIMPLEMENTED"):
            unsupported()
    assert gateway.infer("count", {"n": 1}).as_numpy("x") == 0


@pytest.mark.arena("16MiB")
@pytest.mark.parametrize("gateway", [["--max-request-size", "20MiB"]], indirect=True)
def test_oversized_requests(gateway):
    for size in (17 * MIB, 21 * MIB):
        with fails("RESOURCE_EXHAUSTED"):
            gateway.infer("echo", {"x": np.zeros(size, np.uint8)})
    stream = gateway.stream()
    stream.send("echo", {"x": np.zeros(21 * MIB, np.uint8)})
    assert stream.get().status() == "StatusCode.RESOURCE_EXHAUSTED"
    assert gateway.infer("echo", {"x": 1}).as_numpy("x") == 1


@pytest.mark.parametrize("gateway", [["--max-request-size", "10MiB"]], indirect=True)
def test_a_small_request_cannot_take_much_memory(gateway):
    send = gateway.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    before = gateway.peak_bytes()
    for bloated, text in [
        (b"\x2a\x00" * 4 * MIB, "fields"),
        (request(shape=np.zeros(9 * MIB, np.int8).tobytes()).SerializeToString(), "integers"),
        (request(datatype="BYTES", raw=[bytes(8 * MIB)]).SerializeToString(), "strings"),
    ]:
        with fails("RESOURCE_EXHAUSTED", text):
            send(bloated)
    with fails("RESOURCE_EXHAUSTED"):
        send(bytes(200 * MIB), compression=triton.grpc.Compression.Gzip)
    assert gateway.peak_bytes() - before < 100 * MIB


def test_a_pickle_from_the_network_stays_bytes(gateway, tmp_path):
    trap = f"cos\nmkdir\n(V{tmp_path / 'unpickled'}\ntR.".encode()
    assert gateway.infer("echo", {"x": np.array([trap], object)}).as_numpy("x")[0] == trap
    with fails("INVALID_ARGUMENT"):
        gateway.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(trap)
    assert not (tmp_path / "unpickled").exists()


def test_a_handlers_traceback_goes_to_the_log_and_not_to_the_client(gateway, serve):
    def fail(arrays):
        raise brokerd.NotFound("no \x1b[31m\udc80" + "马" * 5000)

    serve("fail", fail)
    with fails("INTERNAL", r"^NotFound: no .*马\.\.\.$"):
        gateway.infer("fail", {})
    gateway.process.terminate()
    log = gateway.log()
    assert "in fail" in log and "\x1b" not in log


def test_a_handler_that_dies(gateway, programs):
    program = "import brokerd, os; s = brokerd.Server('m', lambda _: os._exit(1)); print(); s.run()"
    programs.start(program).stdout.readline()
    with fails("UNAVAILABLE"):
        gateway.infer("m", {})


def test_a_handler_sees_the_id_the_parameters_and_the_deadline(gateway, serve):
    seen = []

    def look(arrays):
        call = brokerd.current_call()
        seen.extend([call.request_id, call.headers, call.time_left])
        return {}

    serve("look", look)
    parameters = {"voice": "Zoë", "top_k": 5, "speed": 0.5, "loud": True}
    gateway.infer("look", {}, request_id="r", parameters=parameters, priority=2, timeout=1)
    expected = {"voice": "Zoë", "top_k": "5", "speed": "0.5", "loud": "true"}
    assert seen[0] == "r" and DEADLINE / 2 < seen[2] < DEADLINE * 2
    assert seen[1].items() >= (expected | {"priority": "2", "timeout": "1"}).items()


def test_the_messages_share_a_process_with_tritons():
    from brokerd._gateway import messages

    theirs = request(raw=[bytes(8)]).SerializeToString()
    assert messages.Request.FromString(theirs).inputs[0].shape == [2]
