"""The functions that a pool's worker keeps loaded."""

import gc
import threading
from dataclasses import dataclass
from typing import Any

from .. import _by_value, _native
from . import imported, initializer, remote, surroundings
from .remote import Remote
from .surroundings import Surroundings

_MAX_FUNCTIONS = 256

# Functions that call each other are freed only by a collection, which is worth this much garbage.
_GARBAGE_BYTES = 1 << 20


@dataclass(slots=True)
class _Loaded:
    function: Remote[..., Any]
    surroundings: Surroundings
    rebound: dict[imported.Variable, object]
    weight: int


class Functions:
    """Only one version of each is kept, since the arrays among its globals stay in the arena."""

    def __init__(self, client: _native.Client) -> None:
        self._client = client
        self._by_code: dict[int, _Loaded] = {}
        self._garbage = 0
        self._lock = threading.Lock()

    def prepare(self, code: int) -> Remote[..., Any]:
        """Enter the surroundings of the code with this handle, and return its function."""
        loaded = self._by_code.get(code) or self._load(code)
        if loaded.surroundings is not surroundings.entered:
            # If they are equal, that is seen at a glance the next time.
            loaded.surroundings = surroundings.enter(loaded.surroundings)
        if loaded.rebound:
            imported.assign(loaded.rebound)
        return loaded.function

    def _load(self, code: int) -> _Loaded:
        ref = _native.ref_by_handle(self._client, code)
        rewound: list[type] = []
        token = _by_value.rewound.set(rewound)
        try:
            (entered, function, rebound), info = remote.load(ref), ref.info()
        finally:
            _by_value.rewound.reset(token)
        initializer.share_globals_with(function._function)
        # The references among its globals may stand for values of any size.
        loaded = _Loaded(
            function, entered, rebound, info["bytes"] + info["contains"] * _GARBAGE_BYTES
        )
        with self._lock:
            # Any other function may need the newer state of those classes, so it is loaded anew.
            for old in list(self._by_code) if rewound else self._displaced_by(function):
                self._garbage += self._by_code.pop(old).weight
            self._by_code[code] = loaded
            if is_due := self._garbage >= _GARBAGE_BYTES:
                self._garbage = 0
        if is_due:
            gc.collect()
        return loaded

    def _displaced_by(self, new: Remote[..., Any]) -> list[int]:
        versions = [
            code
            for code, it in self._by_code.items()
            if it.function._lineage == new._lineage and (it.function is not new or it.rebound)
        ]
        return versions or list(self._by_code)[: 1 - _MAX_FUNCTIONS]
