"""Streams, sequences, cancellation and slow clients."""

import contextlib
import threading

import brokerd
import numpy as np
import pytest
import tritonclient.grpc as triton
from gateway_support import Endless, brief, count, fails, inputs, request
from support import DEADLINE, MIB, assert_drains, wait_until
from tritonclient.grpc import service_pb2 as pb


def test_speech_streams_in_chunks_with_a_status_that_was_not_asked_for(gateway, serve):
    heard = threading.Semaphore(0)

    def speak(arrays):
        for word in arrays["text"][0].decode().split():
            yield {"audio": np.array([*map(ord, word)], np.float32), "status": np.array([0])}
            assert heard.acquire(timeout=DEADLINE)

    serve("tts", speak)
    stream, text = gateway.stream(), "Grüße 世界 🙂"
    options = {"outputs": [triton.InferRequestedOutput("audio")], "request_id": "a"}
    arrays = {"text": np.array([text.encode()], object)}
    stream.send("tts", arrays, enable_empty_final_response=True, **options)
    for word in text.split():
        result = stream.get()
        assert result.as_numpy("audio").tolist() == [*map(ord, word)]
        assert result.as_numpy("status") == [0] and brief(result) == ("a", None, False)
        heard.release()
    (final,) = stream.rest()
    assert brief(final) == ("a", None, True) and not final.get_response().outputs


def test_final_responses_are_as_tritons(gateway, serve):
    async def later(arrays):
        yield {"x": 0}

    def pairs(batch):
        yield 0, {"x": 0}

    serve("async", later)
    serve("iterator", lambda arrays: count(arrays))
    serve("pairs", pairs, batch_size=2)
    serve("iterators", lambda batch: [count(it) for it in batch], batch_size=2)
    serve("batch", lambda batch: [{"x": 0} for _ in batch], batch_size=2)
    serve("plain", lambda arrays: {"x": 0})
    chunk, empty_final = ("", 0, False), ("", None, True)
    for model, n, responses, ending in [
        ("count", 0, [], [empty_final]),
        ("count", 2, [chunk, ("", 1, False)], [empty_final]),
        *((it, 1, [chunk], [empty_final]) for it in ("async", "iterator", "pairs", "iterators")),
        *((it, 1, [("", 0, True)], []) for it in ("plain", "batch")),
    ]:
        for wanted in (False, True):
            stream = gateway.stream()
            stream.send(model, {"n": n}, enable_empty_final_response=wanted)
            assert [*map(brief, stream.rest())] == responses + ending * wanted, model


def test_what_is_returned_keeps_its_order_and_streams_pass_it(gateway, serve):
    gate = threading.Event()
    serve("slow", lambda arrays: gate.wait(DEADLINE) and arrays)
    stream = gateway.stream()
    for model, x in [("slow", 1), ("echo", 2), ("no", 3), ("echo", 4)]:
        stream.send(model, {"x": x})
    wait_until(lambda: brokerd.Service("echo").info()["done"] == 2)
    stream.send("count", {"n": 1}, request_id="passes")
    assert brief(stream.get()) == ("passes", 0, False)
    gate.set()
    first, second, error, last = stream.rest()
    assert [brief(it)[1] for it in (first, second, last)] == [1, 2, 4]
    assert "unknown model" in error.message()


def test_more_requests_than_a_stream_has_in_flight(gateway, serve):
    serve("many", dict, concurrency=4)
    stream = gateway.stream()
    for x in range(600):
        stream.send("many", {"x": x})
    assert [brief(result)[1] for result in stream.rest()] == list(range(600))


def test_a_failed_request_leaves_the_stream_usable(gateway, serve):
    def breaks(arrays):
        yield {"x": 1}
        raise ValueError("out of tune")

    serve("breaks", breaks)
    requests = [request("breaks", [bytes(8)]), request(raw=[b"?"]), request(raw=[bytes(8)])]
    for number, it in enumerate(requests):
        it.id = str(number)
    answers = [
        (it.error_message[:18], *brief(triton.InferResult(it.infer_response)))
        for it in gateway.stub.ModelStreamInfer(iter(requests), timeout=DEADLINE)
    ]
    assert sorted(answers, key=lambda answer: answer[1]) == [
        ("", "0", 1, False),
        ("ValueError: out of", "0", None, True),
        ("the input 'x' has ", "1", None, True),
        ("", "2", [0, 0], True),
    ]
    gateway.process.terminate()
    assert "in breaks" in gateway.log()


def test_a_client_may_ask_that_an_error_ends_its_stream(gateway):
    stream = gateway.stream(headers={"triton_grpc_error": "true"})
    stream.send("echo", {"x": 1})
    stream.send("no", {})
    assert brief(stream.get()) == ("", 1, True)
    assert stream.get().status() == "StatusCode.NOT_FOUND"


def test_sequences(gateway, serve):
    def total(arrays):
        call = brokerd.current_call()
        for x in arrays["x"]:
            call.state["sum"] = call.state.get("sum", 0) + x
            yield {"x": call.state["sum"], "id": call.sequence_id}

    serve("total", total, concurrency=2)
    stream = gateway.stream()
    for step in range(4):
        for sequence, x in [(7, 1), ("é", 2)]:
            flags = {"sequence_start": step == 0, "sequence_end": step == 3}
            stream.send("total", {"x": [x] * 20}, sequence_id=sequence, **flags)
    results = stream.rest()
    for sequence, x in [("7", 1), ("é", 2)]:
        sums = [brief(it)[1] for it in results if it.as_numpy("id") == sequence.encode()]
        assert sums == [x * n for n in range(1, 81)]
    with fails("INVALID_ARGUMENT", "sequence"):
        gateway.infer("total", {"x": [1]}, sequence_id=7)
    for parameters in [
        {"sequence_start": {"bool_param": True}},
        {"sequence_id": {"double_param": 1}},
        {"sequence_id": {"int64_param": 1}, "sequence_start": {"int64_param": 1}},
    ]:
        with fails("INVALID_ARGUMENT", "sequence"):
            gateway.stub.ModelInfer(pb.ModelInferRequest(model_name="echo", parameters=parameters))


@pytest.mark.parametrize("how", ["cancel", "timeout"])
def test_the_end_of_a_stream_cancels_its_requests(gateway, serve, how):
    serve("endless", endless := Endless())
    gateway.infer("echo", {})
    # The timeout must come after the handler has begun.
    for seconds in (2, 8, 32):
        stream = gateway.stream(stream_timeout=seconds if how == "timeout" else None)
        with contextlib.suppress(triton.InferenceServerException):
            stream.send("endless", {})
        stream.get()
        if endless.begun.is_set():
            break
        gateway.client.stop_stream()
    if how == "cancel":
        gateway.client.stop_stream(cancel_requests=True)
    assert endless.closed.wait(DEADLINE)
    assert_drains()


def test_a_single_request_is_cancelled_too(gateway, serve):
    begun, cancelled = threading.Event(), threading.Event()

    def hang(arrays):
        begun.set()
        wait_until(lambda: brokerd.current_call().cancelled)
        cancelled.set()

    serve("hang", hang)
    call = gateway.client.async_infer("hang", inputs({"x": 1}), lambda result, error: None)
    assert begun.wait(DEADLINE)
    call.cancel()
    assert cancelled.wait(DEADLINE)
    with fails("DEADLINE_EXCEEDED"):
        gateway.infer("hang", {}, client_timeout=0.05)
    wait_until(lambda: brokerd.Service("hang").info()["running"] == 0)


def test_a_client_that_does_not_read_pauses_only_its_own_requests(gateway, serve):
    serve("endless", endless := Endless(MIB // 4))
    requests = [pb.ModelInferRequest(model_name="endless", id=str(i)) for i in range(40)]
    stalled = gateway.stub.ModelStreamInfer(iter(requests), timeout=DEADLINE)
    wait_until(lambda: brokerd.Service("endless").info()["paused"] >= 25)
    stream = gateway.stream()
    stream.send("count", {"n": 300})
    assert [brief(result)[1] for result in stream.rest()] == list(range(300))
    made = endless.made
    assert made < 400
    while triton.InferResult(next(stalled).infer_response).as_numpy("x") <= made:
        pass
    stalled.cancel()
    assert_drains()


def test_a_request_that_joins_a_running_batch_is_a_stream_too(gateway, serve):
    def handler(_):
        yield 0, {"x": np.array(1)}
        wait_until(brokerd.admit)
        yield from [(1, {"x": np.array(2)}), (1, {"x": np.array(3)})]

    serve("batch", handler, batch_size=2)
    stream = gateway.stream()
    stream.send("batch", {"n": 0}, request_id="first")
    assert brief(stream.get()) == ("first", 1, False)
    stream.send("batch", {"n": 0}, request_id="second")
    assert list(map(brief, stream.rest())) == [("second", 2, False), ("second", 3, False)]


def test_a_model_that_is_loading_is_not_ready_and_its_requests_wait(gateway, serve):
    with brokerd.loading("late"):
        stream = gateway.stream()
        stream.send("late", {"x": 7}, request_id="waits")
        assert not gateway.client.is_model_ready("late")
        with fails("UNAVAILABLE", "still loading"):
            gateway.client.get_model_metadata("late")
        with fails("DEADLINE_EXCEEDED"):
            gateway.infer("late", {"x": 1}, client_timeout=0.1)
        serve("late", lambda arrays: arrays)
    assert brief(stream.get()) == ("waits", 7, True) and gateway.client.is_model_ready("late")
