"""The global random generators of Python, NumPy and torch, handled as one."""

import contextlib
import ctypes
import hashlib
import json
import random
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from ._torch import torch

State = tuple[Any, Any, bytes | None]
"""Those of Python, NumPy and torch, in types that can be compared."""

Key = tuple[int | str, ...]
"""A loader's seed, and what tells one of its iterations from the others."""

# NumPy's C struct of a Mersenne Twister has 624 words and a position.
_TWISTER_BYTES = 4 * 625
_HAS_GAUSS = 3

_deferred: State | None = None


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
    return random.getstate(), _of_numpy(), _of_torch()


def _of_numpy() -> tuple[Any, ...]:
    legacy: Any = np.random.get_state()
    name, key, *rest = legacy
    return (name, key.tobytes(), *rest)


def _of_torch() -> bytes | None:
    state: bytes | None = torch and torch.default_generator.get_state().numpy().tobytes()
    return state


class Tracker:
    """`capture` for after each batch. It skips NumPy's slow part if that has not been used."""

    def __init__(self) -> None:
        self._words = b""
        self._of_numpy: tuple[Any, ...] = ()

    def capture(self) -> State:
        twister: Any = vars(np.random)["get_bit_generator"]()
        words = b""
        if type(twister) is np.random.MT19937:
            words = ctypes.string_at(twister.ctypes.state_address, _TWISTER_BYTES)
        # A normal deviate that was kept from the last pair is drawn without a change of the words.
        if not words or words != self._words or self._of_numpy[_HAS_GAUSS]:
            self._words, self._of_numpy = words, _of_numpy()
        return random.getstate(), self._of_numpy, _of_torch()


def restore(state: State) -> None:
    for_python, (name, key, *rest), for_torch = state
    random.setstate(for_python)
    # NumPy reads a list several times as fast as an array.
    legacy: Any = (name, memoryview(key).cast("I").tolist(), *rest)
    np.random.set_state(legacy)
    if torch and for_torch is not None:
        torch.set_rng_state(_as_tensor(for_torch))


def defer_restoring(state: State) -> None:
    global _deferred
    _deferred = state


def restore_deferred() -> None:
    """Only once, or the second of two resumed loaders would draw what the first has drawn."""
    global _deferred
    state, _deferred = _deferred, None
    if state:
        restore(state)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    state = capture()
    try:
        yield
    finally:
        restore(state)


def to_plain(state: State) -> list[Any]:
    """The state in types that JSON and `torch.load` accept."""
    (version, words, gauss), (name, key, *rest), for_torch = state
    key = np.frombuffer(key, np.uint32).tolist()
    return [[version, list(words), gauss], [name, key, *rest], for_torch and for_torch.hex()]


def from_plain(plain: list[Any]) -> State:
    (version, words, gauss), (name, key, *rest), for_torch = plain
    for_numpy = (name, np.array(key, np.uint32).tobytes(), *rest)
    return (version, tuple(words), gauss), for_numpy, for_torch and bytes.fromhex(for_torch)


def is_generator(candidate: object) -> bool:
    kinds = (random.Random, np.random.Generator, np.random.RandomState)
    return type(candidate) in kinds or bool(torch and isinstance(candidate, torch.Generator))


def state_of(generator: Any) -> Any:
    """The plain state of a generator of Python's, NumPy's or torch's."""
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return [version, list(words), gauss]
    if isinstance(generator, np.random.RandomState):
        return json.loads(json.dumps(generator.get_state(legacy=False), default=np.ndarray.tolist))
    if isinstance(generator, np.random.Generator):
        # That of any but the default kind holds arrays.
        return json.loads(json.dumps(generator.bit_generator.state, default=np.ndarray.tolist))
    return generator.get_state().numpy().tobytes().hex()


def set_states(generators: list[Any], states: list[Any]) -> None:
    for generator, state in zip(generators, states, strict=False):
        if isinstance(generator, random.Random):
            generator.setstate((state[0], tuple(state[1]), state[2]))
        elif isinstance(generator, np.random.RandomState):
            generator.set_state(state)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            generator.set_state(_as_tensor(bytes.fromhex(state)))


def _as_tensor(data: bytes) -> Any:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
