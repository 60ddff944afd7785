"""A pickler that sends by value the functions and classes that a worker could not import."""

from collections.abc import Callable
from typing import Any

import cloudpickle

from ._packing import Packing

_REDUCERS = dict(cloudpickle.Pickler.dispatch_table)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, packing: Packing, reducers: dict[type, Callable[[Any], Any]]) -> None:
        # The base class reads this once, as it is set up.
        self.dispatch_table = _REDUCERS | reducers
        super().__init__(packing, 5, buffer_callback=packing.add_pickle_buffer)
