"""What a remote function accepts and returns."""

import contextlib
import functools
import inspect
import itertools
import sys
import typing
from collections import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import Parameter
from types import SimpleNamespace, UnionType
from typing import Any

from .._native import Ref
from . import changes, matching

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)

# Those whose one type argument is that of each item.
_ROWS = (list, Sequence, Iterable)

# Those whose first type argument is that of each value that a generator yields.
_STREAMS = (
    abc.Iterable,
    abc.Iterator,
    abc.Generator,
    abc.AsyncIterable,
    abc.AsyncIterator,
    abc.AsyncGenerator,
)

# What is made of a function whose signature cannot be read, as with many built-in ones.
_ANYTHING = inspect.signature(lambda *args, **kwargs: None)


class Types:
    """The types of a row of values: those of the first few, and one for the rest."""

    def __init__(self, types: Sequence[object] = (), rest: object = Any) -> None:
        self.first, self.rest = list(types), rest
        if len(self.first) > 1 and self.first[-1] is ...:
            self.first.pop()
            self.rest = self.first[-1]

    def at(self, position: int) -> object:
        return self.first[position] if position < len(self.first) else self.rest


class Checks:
    """It travels with the function, since a worker may lack the names that annotations use."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        arg_types: Sequence[object] | None,
        return_types: Sequence[object] | None,
    ) -> None:
        body = _body_of(function)
        is_async_generator = inspect.isasyncgenfunction(body)
        self.is_async = is_async_generator or inspect.iscoroutinefunction(body)
        self.is_generator = is_async_generator or inspect.isgeneratorfunction(body)
        try:
            signature = _signature_of(function)
        except ValueError:
            signature = _ANYTHING
        parameters = list(signature.parameters.values())
        positional = [it for it in parameters if it.kind in _POSITIONAL]
        hints = {it.name: _resolve(function, it.annotation) for it in parameters}
        variadic = {it.kind: it.name for it in parameters if it.kind not in _POSITIONAL}
        star, stars = variadic.get(Parameter.VAR_POSITIONAL), variadic.get(Parameter.VAR_KEYWORD)

        self._name = name
        self._names = [it.name for it in positional]
        if arg_types is None:
            self._positional = Types([hints[it] for it in self._names], hints.get(star or "", Any))
        else:
            self._positional = given = Types(arg_types)
            if star is None and len(given.first) > len(parameters):
                raise TypeError(
                    f"arg_types has {len(given.first)} types, but {name}() has only "
                    f"{len(parameters)} parameters"
                )
            if star is not None and len(given.first) == len(positional) + 1:
                given.rest = given.first[-1]
            typed = positional if star is not None else parameters
            hints |= {it.name: given.at(position) for position, it in enumerate(typed)}
        by_keyword = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        self._keywords = {it.name: hints[it.name] for it in parameters if it.kind in by_keyword}
        self._other_keywords = hints.get(stars or "", Any)
        every = [*self._positional.first, self._positional.rest, *hints.values()]
        by_default = {it.name for it in parameters if it.default is None}
        places = [position for position, it in enumerate(positional) if it.name in by_default]
        self._none_is_default = {*by_default, *places}
        self._is_typed = any(hint is not Any for hint in every)

        # A class has the signature of its `__init__`, which returns nothing.
        returned = Parameter.empty if inspect.isclass(function) else signature.return_annotation
        self._returned = _resolve(function, returned)
        self._each_returned = None if return_types is None else Types(return_types)

        # Only its shape is kept: defaults and annotations need not be picklable.
        self._signature = inspect.Signature(
            [Parameter(it.name, it.kind, default=_shape_of(it.default)) for it in parameters]
        )
        required = [
            it for it in parameters if it.default is it.empty and it.name not in (star, stars)
        ]
        most = len(positional) if star is None else 1 << 32
        needs_keywords = any(it.kind is Parameter.KEYWORD_ONLY for it in required)
        self._sure_counts = range(0) if needs_keywords else range(len(required), most + 1)
        # With so many positional arguments and no others, `call` has nothing to do.
        self.unchecked_counts = set(self._sure_counts[: 0 if self._is_typed else 16])

    def drop_types(self) -> None:
        self._positional, self._other_keywords, self._returned = Types(), Any, Any
        self._keywords, self._is_typed = {}, False

    def call(self, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        """Checks a call, but for the references among its arguments."""
        if kwargs or len(args) not in self._sure_counts:
            try:
                self._signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{self._name}(): {error}") from None
        if self._is_typed:
            placed: list[tuple[int | str, object]] = [*enumerate(args), *kwargs.items()]
            for place, value in placed:
                if type(value) is not Ref:
                    self.argument(place, value)

    def argument(self, place: int | str, value: object) -> None:
        if isinstance(place, str):
            hint = self._keywords.get(place, self._other_keywords)
        else:
            hint = self._positional.at(place)
        if hint is Any or type(value) is hint or (value is None and place in self._none_is_default):
            return
        if (flaw := matching.flaw(value, hint)) is None:
            return
        if Ref in (hint, typing.get_origin(hint)):
            flaw += "; a Ref arrives as its value, unless it is inside a list or another object"
        if isinstance(place, str):
            raise TypeError(f"{self._name}(): argument {place!r} {flaw}")
        label = f" ({self._names[place]!r})" if place < len(self._names) else ""
        raise TypeError(f"{self._name}(): argument {place + 1}{label} {flaw}")

    def results(self, returned: Any, count: int) -> tuple[object, ...]:
        """What the function has returned, as its `count` results. References are not checked."""
        if count == 1:
            results: tuple[object, ...] = (returned,)
            if self._each_returned is None and (
                self._returned is Any or type(returned) is self._returned
            ):
                return results
        else:
            results = self._split(returned, count)
        if (types := self._result_types(count)) is None:
            if Ref not in map(type, results) and (flaw := matching.flaw(returned, self._returned)):
                raise TypeError(f"{self._name}(): the return value {flaw}")
            return results
        for position, result in enumerate(results):
            if type(result) is not Ref:
                self.result(position, result, types.at(position))
        return results

    def result(self, position: int, value: object, hint: object) -> None:
        if flaw := matching.flaw(value, hint):
            raise TypeError(f"{self._name}(): return value {position + 1} {flaw}")

    def yielded(self, value: object) -> None:
        items = typing.get_args(self._returned)
        hint = items[0] if items and typing.get_origin(self._returned) in _STREAMS else Any
        if flaw := matching.flaw(value, hint):
            raise TypeError(f"{self._name}(): a yielded value {flaw}")

    def resolved_type(self, position: int, count: int) -> object:
        """What a reference must stand for, if it is returned as this one of `count` results."""
        if (types := self._result_types(count)) is not None:
            return _behind_ref(types.at(position))
        items = typing.get_args(self._returned)
        is_row = items and typing.get_origin(self._returned) in _ROWS
        return _behind_ref(items[0]) if is_row else Any

    def _result_types(self, count: int) -> Types | None:
        if self._each_returned is not None:
            return self._each_returned
        if count == 1:
            return Types([self._returned])
        is_tuple = typing.get_origin(self._returned) is tuple
        return Types(typing.get_args(self._returned)) if is_tuple else None

    def _split(self, returned: Any, count: int) -> tuple[object, ...]:
        try:
            iterator = iter(returned)
        except TypeError:
            kind = type(returned).__name__
            raise TypeError(f"{self._name}() must return {count} values, not {kind}") from None
        results = tuple(itertools.islice(iterator, count + 1))
        if len(results) != count:
            given = len(results) if len(results) < count else "more"
            raise ValueError(f"{self._name}() must return {count} values, but returned {given}")
        return results


def _body_of(function: Callable[..., Any]) -> object:
    """What runs when it is called."""
    is_plain = inspect.isroutine(function) or isinstance(function, type | functools.partial)
    return function if is_plain else type(function).__call__


def _behind_ref(hint: object) -> object:
    """`hint`, with each `Ref[T]` among its alternatives as `T`."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if hint is Ref or hint is object:
        return Any
    if origin is Ref:
        return _behind_ref(args[0])
    if origin is typing.Union or origin is UnionType:
        alternatives = tuple(map(_behind_ref, args))
        return Any if Any in alternatives else typing.Union[alternatives]  # noqa: UP007
    return hint


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # Or a name that exists only under `TYPE_CHECKING` would be an error.
        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def _shape_of(default: object) -> object:
    return default if default is Parameter.empty else None


def _resolve(function: Callable[..., Any], annotation: object) -> object:
    """An annotation that names something unknown, as under `TYPE_CHECKING`, is not checked."""
    if annotation is not Parameter.empty:
        inner = inspect.unwrap(function)
        while isinstance(inner, functools.partial):
            inner = inspect.unwrap(inner.func)
        module = sys.modules.get(getattr(inner, "__module__", ""))
        scope = getattr(inner, "__globals__", vars(module) if module else {})
        holder = SimpleNamespace(__annotations__={"it": annotation})
        with contextlib.suppress(Exception):
            hint = typing.get_type_hints(holder, scope)["it"]
            # The name of a remote class may stand for a handle on one of its actors.
            return Any if isinstance(hint, changes.Carrier) else hint
    return Any
