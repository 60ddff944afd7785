"""The global random generators of Python, NumPy and torch, handled as one."""

import contextlib
import hashlib
import json
import random
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from ._torch import torch

State = list[Any]


def derive(*key: int | str) -> tuple[int, ...]:
    """Four unrelated 63-bit numbers that depend on `key` alone."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=32).digest()
    return tuple(number >> 1 for number in struct.unpack("<4Q", digest))


def seed_all(*key: int | str) -> None:
    # All three are Mersenne Twisters, which one seed could give the same stream.
    for_python, for_torch, *for_numpy = derive(*key)
    random.seed(for_python)
    np.random.seed([number >> 31 for number in for_numpy])
    if torch:
        torch.default_generator.manual_seed(for_torch)


def seed_worker(base: int, worker: int) -> None:
    """Give a worker the streams that torch's loader would."""
    random.seed(base + worker)
    entropy = [worker, base & 0xFFFFFFFF, base >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
    if torch:
        torch.manual_seed(base + worker)


def draw_base_seed(generator: Any) -> int:
    """Take from the caller's stream exactly what torch's loader takes."""
    if torch:
        return int(torch.empty((), dtype=torch.int64).random_(generator=generator))
    return int(generator.integers(1 << 63) if generator else np.random.randint(1 << 63))


def capture() -> State:
    return [random.getstate(), np.random.get_state(), torch and torch.get_rng_state()]


def restore(state: State) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    if torch and state[2] is not None:
        torch.set_rng_state(state[2])


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    state = capture()
    try:
        yield
    finally:
        restore(state)


def to_plain(state: State) -> State:
    """The state in types that JSON and `torch.load` accept."""
    (version, words, gauss), (name, key, *rest), tensor = state
    hexadecimal = None if tensor is None else tensor.numpy().tobytes().hex()
    return [[version, list(words), gauss], [name, key.tolist(), *rest], hexadecimal]


def from_plain(plain: State) -> State:
    (version, words, gauss), (name, key, *rest), hexadecimal = plain
    tensor = _from_hex(hexadecimal) if torch and hexadecimal else None
    return [(version, tuple(words), gauss), (name, np.array(key, np.uint32), *rest), tensor]


def is_generator(candidate: object) -> bool:
    return isinstance(candidate, np.random.Generator) or bool(
        torch and isinstance(candidate, torch.Generator)
    )


def state_of(generator: Any) -> Any:
    """The plain state of a generator of NumPy's or torch's."""
    if isinstance(generator, np.random.Generator):
        # That of any but the default kind holds arrays.
        return json.loads(json.dumps(generator.bit_generator.state, default=np.ndarray.tolist))
    return generator.get_state().numpy().tobytes().hex()


def set_state_of(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(_from_hex(state))


def _from_hex(text: str) -> Any:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)
