"""Arrays that are filled in the arena, and sent without a copy."""

from __future__ import annotations

import operator
import sys
from typing import TYPE_CHECKING, Any, TypedDict

from . import _arrays, _native

if TYPE_CHECKING:
    from collections.abc import Mapping

    from numpy.typing import NDArray

# The modules whose frames lie between a `with` block and its loan.
_BETWEEN = ("brokerd.", "contextlib")
# `inspect.CO_OPTIMIZED`, without the slow import.
_FUNCTION = 1
# Below this size, sending a copy costs less than keeping the producer's array as it was sent.
_COPIED_BYTES = 32 << 10


class PutOptions(TypedDict, total=False):
    """The keyword arguments of `put`."""

    priority: int
    delay: float | None
    ttl: float | None
    headers: Mapping[str, str] | None


class LoanedArray:
    """The array over a loan's blank, and the means to tell whether views of it survive."""

    __slots__ = ("_memory", "_root", "array")

    def __init__(self, memory: _native.Memory, blank: _arrays.Blank) -> None:
        self._memory = memory
        self._root = blank.over(memory)
        # NumPy makes the root the base of every view, so views count there and names here.
        self.array = self._root.view()

    def freeze(self, loan: _native.Loan) -> bool:
        """Make the array read-only, and say whether a copy of it must be sent."""
        self._memory.freeze()
        self._root.setflags(write=False)
        self.array.setflags(write=False)
        names = _count_names(self.array)
        # Both are held by this object and by the call, and the root is also the array's base.
        # A memoryview or a tensor holds the array just as a name does.
        if sys.getrefcount(self._root) > 3 or sys.getrefcount(self.array) > 2 + names:
            return True
        if not names:
            return False
        if self.array.nbytes < _COPIED_BYTES:
            return True
        # `torch.from_numpy` and `ufunc.at` write even to a read-only array.
        return not loan.divert_writes([self._root, self.array])


def _count_names(value: object) -> int:
    """How many variables hold `value` in the code whose `with` block is ending."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_BETWEEN):
        frame = frame.f_back
    scope = frame.f_locals
    count = operator.countOf(map(id, scope.values()), id(value))
    # Before Python 3.13 a function's scope is a copy, which its frame keeps with all that is in it.
    # One that the function got from `locals()` is not ours to empty.
    if type(scope) is dict and frame.f_code.co_flags & _FUNCTION and sys.getrefcount(scope) <= 3:
        scope.clear()
    return count


class Loan:
    """A context manager that gives an array to fill, and sends it unless the block raises."""

    __slots__ = ("_blank", "_block", "_lent", "_options", "_queue", "_timeout")

    def __init__(
        self,
        queue: _native.Endpoint[Any],
        blank: _arrays.Blank,
        block: bool,
        timeout: float | None,
        options: PutOptions,
    ) -> None:
        self._queue = queue
        self._blank = blank
        self._block = block
        self._timeout = timeout
        self._options = options

    def __enter__(self) -> NDArray[Any]:
        return self._open(self._borrow())

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close(kind is None)

    def _borrow(self) -> _native.Loan:
        return self._queue._loan(self._blank, self._block, self._timeout, **self._options)

    def _open(self, loan: _native.Loan) -> NDArray[Any]:
        loaned = LoanedArray(loan.blanks()[0], self._blank)
        self._lent = loan, loaned
        return loaned.array

    def _close(self, send: bool) -> Any:
        loaned: LoanedArray | None
        loan, loaned = self._lent
        del self._lent
        try:
            copy = send and loaned.freeze(loan)
            # If the program has dropped the array too, the consumer gets the block to itself.
            loaned = None
            return loan.send(copy, self._block, self._timeout) if send else None
        finally:
            # A traceback keeps this frame, which must not keep the memory.
            del loan, loaned
