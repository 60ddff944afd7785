"""Which of a handler's outputs a response has, and in what order. Clients may read by position."""

from collections import Counter
from collections.abc import Collection, Mapping

from grpc import StatusCode

from .failures import Failure, invalid, quoted


class Outputs:
    """The outputs of one request."""

    def __init__(self, requested: list[str], declared: Collection[str] | None) -> None:
        for name, times in Counter(requested).items():
            if times > 1:
                raise invalid(f"the output {quoted(name)} is asked for twice")
        self._requested, self._declared = requested, declared
        # The names in all that the handler has given so far.
        self._given: dict[str, None] = {}

    def only_requested(self, given: object) -> dict[str, object]:
        """Exactly what was asked for. To ask for nothing is to ask for everything."""
        outputs = self.requested_first(given, is_only_response=True)
        return {name: outputs[name] for name in self._requested or outputs}

    def requested_first(self, given: object, is_only_response: bool) -> dict[str, object]:
        """All outputs: the requested ones, then the declared ones, then the rest."""
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            kind = type(given).__name__
            text = f"the handler gave {kind}; it must give a dictionary of named arrays"
            raise Failure(StatusCode.INTERNAL, text)
        self._given |= dict.fromkeys(given)
        if is_only_response:
            self._check_given()
        order = (*self._requested, *(self._declared or ()), *given)
        return {name: given[name] for name in order if name in given}

    def check_all_given(self) -> None:
        """At the end of a handler that yields, each of whose responses may lack some outputs.

        Without a declaration, this is the first moment at which a misspelt name shows.
        """
        if self._declared is None and self._given:
            self._check_given()

    def _check_given(self) -> None:
        for name in self._requested:
            if name not in self._given:
                raise invalid(f"the model gave no output {quoted(name)}, only {list(self._given)}")
