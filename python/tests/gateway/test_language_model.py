"""examples/language_model.py with its real model, behind FastAPI and behind the gateway."""

import importlib.util
import json
import re
import signal
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import brokerd
import numpy as np
import pytest
from gateway_support import Gateway
from support import DEADLINE, ROOT, wait_until

NEEDS = ["fastapi", "torch", "transformers", "uvicorn"]
pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, NEEDS)), reason=f"needs {', '.join(NEEDS)}"
)

LENGTHS = {
    "The first thing that a visitor to the old harbour sees is": 24,
    "Once upon": 6,
    "My favourite café, 日本": 8,
    "Hello": 1,
}

# The example, after transformers' own `generate` for each prompt alone. One process does both,
# since most of the test's time goes to importing.
HANDLER = """
    import json, sys
    sys.path.insert(0, sys.argv.pop())
    lengths = json.loads(sys.argv.pop(1))
    import language_model

    class Checked(language_model.Model):
        def __init__(self, name):
            super().__init__(name)
            texts = {}
            for prompt, length in lengths.items():
                given = self._tokenizer(prompt, return_tensors="pt")
                [tokens] = self._model.generate(**given, max_new_tokens=length, do_sample=False)
                new = tokens[given.input_ids.shape[1] :]
                texts[prompt] = self._tokenizer.decode(new, skip_special_tokens=True)
            print(json.dumps(texts))

        def _extend(self, texts):
            print(len({len(text) for text in texts}))
            super()._extend(texts)

    language_model.Model = Checked
    language_model.main()
"""


def arrays(prompt, length):
    return {"prompt": np.array([prompt.encode()], object), "max_tokens": np.array([length], "i4")}


@pytest.mark.timeout(600)
@pytest.mark.usefixtures("daemon")
def test_streamed_texts_are_those_of_the_unbatched_model(programs):
    examples = ROOT / "examples"
    quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "OMP_NUM_THREADS": "1"}
    handler = programs.start(HANDLER, json.dumps(LENGTHS), examples, **quiet)
    options = ["--app-dir", examples, "--port", 0, "--no-access-log", "language_model_web:app"]
    web = programs.start("import uvicorn; uvicorn.main()", *options)
    address = next(found[0] for line in web.stderr if (found := re.search(r"http://\S+", line)))

    def get(prompt, length):
        query = urlencode({"prompt": prompt, "max_tokens": length})
        return build_opener(ProxyHandler({})).open(f"{address}/generate?{query}", timeout=DEADLINE)

    gateway = Gateway(programs)
    expected = json.loads(handler.stdout.readline() or pytest.fail(handler.stderr.read()))
    assert len(set(expected.values())) == len(LENGTHS)

    # This keeps one batch running, which all the others join.
    endless = get("It was", 1000)
    responses = {prompt: get(prompt, length) for prompt, length in LENGTHS.items()}
    with pytest.raises(HTTPError, match="422") as refusal:
        get("", 5)
    assert b"the prompt has 0 tokens" in refusal.value.read()
    assert {prompt: it.read().decode() for prompt, it in responses.items()} == expected

    stream, texts = gateway.stream(), dict.fromkeys(LENGTHS, "")
    for prompt, length in LENGTHS.items():
        stream.send("generate", arrays(prompt, length), request_id=prompt)
    for result in stream.rest():
        texts[result.get_response().id] += result.as_numpy("text")[0].decode()
    assert texts == expected
    gateway.close()

    info = brokerd.Service("generate").info
    assert info()["running"] == 1
    endless.close()
    wait_until(lambda: (info()["running"], info()["cancelled"]) == (0, 1))
    handler.send_signal(signal.SIGTERM)
    assert handler.wait(DEADLINE) == 0
    # Texts of several lengths have shared a pass.
    assert max(map(int, handler.stdout)) > 2
