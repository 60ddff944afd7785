import re
import shutil
import subprocess
import wave

import pytest
from support import ROOT

PAGE = (ROOT / "docs/calls.md").read_text()
EXAMPLES = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)

pytestmark = pytest.mark.usefixtures("daemon")


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_example_prints_what_its_comments_say(example, programs):
    assert programs.run(example).splitlines() == re.findall(r"print\(.*\)  # (.*)", example)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_streamed_speech_is_what_the_synthesizer_makes_in_one_piece(programs, tmp_path):
    text = "-Good morning; $(hello) café."
    output = programs.run((ROOT / "examples/speech.py").read_text(), "--", text, "streamed.wav")
    assert "chunk 5:" in output
    subprocess.run(["espeak-ng", "-w", tmp_path / "whole.wav", "--", text], check=True)
    with (
        wave.open(str(tmp_path / "streamed.wav")) as streamed,
        wave.open(str(tmp_path / "whole.wav")) as whole,
    ):
        assert streamed.getparams() == whole.getparams()
        assert streamed.readframes(10**7) == whole.readframes(10**7)
