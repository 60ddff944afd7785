"""Streams synthesized speech into a WAV file, chunk by chunk. Needs `espeak-ng` and NumPy.

    python examples/speech.py "Good morning. How are you?" morning.wav

That starts a handler of its own. To share handlers between programs, start `brokerd`, and then:

    cd examples && python -m brokerd serve speech:speak
    python examples/speech.py --service speak "Good morning." morning.wav
"""

import argparse
import itertools
import multiprocessing
import shutil
import subprocess
import time
import wave
from collections.abc import Iterator
from typing import Any

import brokerd
import numpy as np

CHUNK_SECONDS = 0.2


def speak(text: str) -> Iterator[dict[str, Any]]:
    """The handler. If its caller cancels, the generator is closed, which ends the synthesizer."""
    if shutil.which("espeak-ng") is None:
        raise FileNotFoundError("the synthesizer espeak-ng is missing; install its package")
    command = ["espeak-ng", "--stdout", "--", text]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as synthesizer:
        assert synthesizer.stdout
        with wave.open(synthesizer.stdout) as audio:
            rate = audio.getframerate()
            while frames := audio.readframes(int(rate * CHUNK_SECONDS)):
                yield {"samples": np.frombuffer(frames, "<i2"), "rate": rate}
    if synthesizer.returncode:
        raise subprocess.CalledProcessError(synthesizer.returncode, command)


def record(service: str | brokerd.Service, text: str, path: str) -> None:
    started, seconds = time.monotonic(), 0.0
    with brokerd.stream(service, text) as chunks:
        first = next(chunks)
        print(f"first chunk after {time.monotonic() - started:.3f} s")
        with wave.open(path, "wb") as output:
            output.setparams((1, 2, first["rate"], 0, "NONE", ""))
            for count, chunk in enumerate(itertools.chain([first], chunks), 1):
                output.writeframes(chunk["samples"])
                seconds += len(chunk["samples"]) / chunk["rate"]
                print(f"chunk {count}: {seconds:.1f} s of speech in {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Speak a text into a WAV file.")
    parser.add_argument("text")
    parser.add_argument("output", help="the WAV file to write")
    parser.add_argument("--service", help="call this service instead of starting a handler")
    args = parser.parse_args()
    if not args.text.strip():
        parser.error("the text is empty; give something to say")
    service = args.service
    if service is None:
        service = brokerd.Service()
        multiprocessing.Process(target=brokerd.serve, args=(service, speak), daemon=True).start()
    record(service, args.text, args.output)


if __name__ == "__main__":
    main()
