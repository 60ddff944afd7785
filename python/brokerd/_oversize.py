"""Items that are larger than the arena. They travel as stored pieces, which spill."""

from __future__ import annotations

from typing import Any

from . import _native

# A piece takes this share of the budget, so that several fit beside whatever else goes on.
_PIECES_PER_BUDGET = 16


class Pieces:
    """Stands in for an item, and becomes that again when it is unpickled."""

    def __init__(
        self, client: _native.Client, payload: bytes, encoding: int, timeout: float | None
    ) -> None:
        step = client.status()["arena"]["budget_bytes"] // _PIECES_PER_BUDGET
        pieces = (payload[start : start + step] for start in range(0, len(payload), step))
        self._refs = [_native.store(client, piece, True, timeout) for piece in pieces]
        self._encoding = encoding

    def __reduce__(self) -> tuple[Any, ...]:
        return _join, (self._refs, self._encoding)


def _join(refs: list[_native.Ref[bytes]], encoding: int) -> Any:
    payload = b"".join(_native.fetch([ref], True, None)[0] for ref in refs)
    return _native.decode_copy(payload, encoding)
