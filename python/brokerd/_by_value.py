"""A pickler that sends by value the functions and classes that a worker could not import."""

import marshal
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle

from ._packing import Packing


def _reduce_code(code: CodeType) -> Any:
    """cloudpickle may leave out the file's name, without which a traceback shows no source."""
    try:
        return marshal.loads, (marshal.dumps(code),)
    except ValueError:
        return cloudpickle.Pickler.dispatch_table[CodeType](code)


_REDUCERS = {**cloudpickle.Pickler.dispatch_table, CodeType: _reduce_code}


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, packing: Packing, reducers: dict[type, Callable[[Any], Any]]) -> None:
        # The base class reads this once, as it is set up.
        self.dispatch_table = _REDUCERS | reducers
        super().__init__(packing, 5, buffer_callback=packing.add_pickle_buffer)
