"""Which values an annotation admits."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

import brokerd
import numpy as np
import pytest
import typeguard
from brokerd import get, remote
from brokerd._tasks.matching import flaw


def define():
    class Cfg:
        pass

    return Cfg


Old, New = define(), define()


class Row(TypedDict):
    rate: float
    cfg: Old


class Pair(NamedTuple):
    count: int


GOOD = [
    (np.float32(1), float),
    (np.int64(1), int),
    (np.uint8(1), float),
    (np.float32(1), complex),
    (np.True_, bool),
    (np.int64(1), int | None),
    ([np.float32(1), 2, 3.0], list[float]),
    ({"a": (np.int32(1), [np.float16(1)])}, Mapping[str, tuple[int, Sequence[float]]]),
    ({"rate": np.float32(1), "cfg": New()}, Row),
    ([Pair(np.int64(1))], list[Pair]),
    (New(), Old),
    (type("Sub", (New,), {})(), Old),
    ([New(), None], list[Old | None]),
    (New, type[Old]),
    (["a", np.int8(1)], list[Literal["a"] | int]),
    ([[1], ["a"]], list[list[int] | list[str]]),
    ([1, "a"], list[Any]),
    ([Pair(1), "a"], list[Pair | Any]),
    ((), tuple[()]),
]

BAD = [
    (np.float32(1), int),
    (np.int64(1), bool),
    (np.complex64(1), float),
    (np.ones(1), float),
    (None, int),
    ([1, 2, np.float32(1)], list[int]),
    ((1, 2), list[int]),
    ([(1, "a"), (1,)], list[tuple[int, str]]),
    ([(1, "a"), ("a", 1)], list[tuple[int, str]]),
    ((1, "a"), tuple[int, ...]),
    ((1,), tuple[()]),
    ({1: 1}, dict[str, int]),
    ({"a": "a"}, dict[str, int]),
    ([[1, "a"]], list[list[int] | list[str]]),
    ({"rate": "fast", "cfg": New()}, Row),
    ([Pair("a")], list[Pair]),
    (object(), Old),
    (int, type[Old]),
]


@pytest.mark.parametrize(("value", "hint"), GOOD)
def test_a_correct_value_is_admitted(value, hint):
    assert flaw(value, hint) is None


@pytest.mark.parametrize(("value", "hint"), BAD)
def test_a_wrong_value_is_refused(value, hint):
    assert flaw(value, hint).startswith("must be")


def test_the_program_s_own_use_of_typeguard_is_as_strict_as_ever():
    assert flaw({"rate": np.float32(1), "cfg": Old()}, Row) is None
    with pytest.raises(typeguard.TypeCheckError):
        typeguard.check_type(np.float32(1), float)


@pytest.mark.parametrize(
    ("item", "hint"), [(1, int), (1, float | None), ((1, "a"), tuple[int, str]), ([1], list[int])]
)
def test_no_python_code_runs_for_each_item(item, hint):
    def calls(count):
        events = []
        sys.setprofile(lambda *_: events.append(1))
        try:
            assert flaw({"a": [item] * count}, dict[str, list[hint]]) is None
        finally:
            sys.setprofile(None)
        return len(events)

    calls(2)
    assert calls(10_000) == calls(2)


@pytest.mark.usefixtures("daemon")
def test_tasks_take_and_return_what_passes_for_their_types():
    @remote
    def scale(x: float, cfg: Old = None, *, times: int = None) -> float:  # noqa: RUF013
        return np.float32(x * (times or 1))

    with brokerd.Workers(1):
        assert get(scale.remote(np.float32(2), New(), times=np.int64(3))) == 6
        assert get(scale.remote(scale.remote(2), None, times=brokerd.put(None))) == 2
        assert get(scale.remote(2, cfg=None)) == 2
        with pytest.raises(TypeError, match="must be float, not None"):
            scale.remote(None)
