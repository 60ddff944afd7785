"""Which outputs a response has, and in what order."""

import tritonclient.grpc as triton
from gateway_support import brief, fails


def classify(arrays):
    return {"logits": [0.1, 0.9], "label": 1, "status": 0}


def asking(*names):
    return {"outputs": [triton.InferRequestedOutput(name) for name in names]}


def names(result):
    return [output.name for output in result.get_response().outputs]


def test_infer_returns_what_was_asked_for_in_that_order(gateway, serve):
    serve("classify", lambda arrays: classify(arrays) | {"no tensor": None})
    for asked in (["label"], ["label", "logits"], ["status", "logits", "label"]):
        result = gateway.infer("classify", {}, **asking(*asked))
        assert names(result) == asked
        assert len(result.get_response().raw_output_contents) == len(asked)
        assert result.as_numpy("label") == 1
    with fails("INVALID_ARGUMENT", "no output 'lable', only .*'label'"):
        gateway.infer("classify", {}, **asking("logits", "lable"))
    with fails("INVALID_ARGUMENT", "'label' is asked for twice"):
        gateway.infer("classify", {}, **asking("label", "label"))
    with fails("INVALID_ARGUMENT", "no output 'y'"):
        gateway.infer("count", {"n": 1}, **asking("y"))


def test_without_a_choice_the_order_is_that_of_the_metadata(gateway, serve):
    serve("plain", classify)
    serve("declared", classify, outputs={"label": ("INT64", []), "logits": ("FP64", [2])})
    assert names(gateway.infer("plain", {})) == ["logits", "label", "status"]
    assert names(gateway.infer("declared", {})) == ["label", "logits", "status"]


def test_a_stream_gives_what_was_asked_for_and_then_the_rest(gateway, serve):
    def twice(arrays):
        yield from [classify(arrays)] * 2

    serve("returns", classify)
    serve("yields", twice)
    stream = gateway.stream()
    for model in ("returns", "yields"):
        stream.send(model, {}, **asking("status", "label"))
    assert [*map(names, stream.rest())] == [["status", "label", "logits"]] * 3


def test_a_misspelt_name_fails_on_a_stream(gateway, serve):
    def speak(arrays):
        yield {"x": 1}
        yield {"status": 0}

    def answers(model, *asked):
        stream = gateway.stream()
        stream.send(model, {}, enable_empty_final_response=True, **asking(*asked))
        return stream.rest()

    serve("returns", classify)
    serve("speak", speak)
    serve("declared", speak, outputs={"x": ("INT64", []), "rare": ("INT64", [])})
    (error,) = answers("returns", "lable")
    assert "no output 'lable'" in error.message()
    *_, error = answers("speak", "y")
    assert "no output 'y'" in error.message()
    # One response of many may lack an output, and all may lack one that is declared.
    for model, asked in [("speak", "x"), ("declared", "rare")]:
        assert [brief(it)[1:] for it in answers(model, asked)] == [
            (1, False),
            (None, False),
            (None, True),
        ]
