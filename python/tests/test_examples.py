"""The programs in examples/."""

import re
import shutil
import subprocess
import wave

import pytest
from support import ROOT

pytestmark = pytest.mark.usefixtures("daemon")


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


def test_the_parameter_server_trains_through_a_kill(programs):
    output = programs.run((ROOT / "examples/parameter_server.py").read_text())
    assert float(re.search(r"Accuracy (\S+),", output)[1]) > 0.95


def test_digits_train_to_the_same_loss_as_with_torchs_loader(programs):
    pytest.importorskip("torch")
    source = (ROOT / "examples/train_digits.py").read_text()
    output = programs.run(source, PYTHONWARNINGS="ignore:This DataLoader will create")
    ours, theirs = re.findall(r"loss (\S+) accuracy (\S+)", output)
    assert ours == theirs and float(ours[1]) > 0.85
