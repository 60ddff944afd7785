"""`@remote`, and the choice of where a function's tasks go."""

import contextlib
import functools
import operator
import os
import time
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

from .. import _connection, _native, _objects
from .._by_value import include_main_script, is_importable
from .._errors import BrokerError
from .._native import Client, Function, Watch
from . import changes, imported, pool, surroundings
from .checks import Checks

P = ParamSpec("P")
T = TypeVar("T")

# For this many seconds it is believed that some worker has a function by name, or that none has.
_BELIEF = 1.0

_SCRIPTS = ("__main__.", "__mp_main__.")

_MAX_NAME_BYTES = 200
_MAX_RETURNS = 65_536

# A version of a function that arrives again, inside itself or another, is not copied again.
_by_identity: weakref.WeakValueDictionary[bytes, "RemoteFunction[..., Any]"] = (
    weakref.WeakValueDictionary()
)

# While a worker loads code: the functions that are new to it, with their identities.
_arrivals: ContextVar[list[tuple["RemoteFunction[..., Any]", bytes]]] = ContextVar("brokerd_new")

# The attributes that stay in this process. The last is Python's, and only repeats the function's.
_LOCAL = ("_route", "_code", "_version", "__annotate__")

# In a worker: the handle of the newest task with one result, and what checks that result.
newest: tuple[int, Checks] | None = None


class _Version(NamedTuple):
    """A function with one state of its globals, its closure and its helpers."""

    identity: bytes
    watch: Watch


class _Code(NamedTuple):
    """A version and its surroundings, stored for workers to load."""

    client: Client
    initial: surroundings.Environment
    ref: _native.Ref[Any]
    watch: Watch


@dataclass(slots=True)
class _Route:
    function: Function
    client: Client
    pools_version: int
    expiry: float | None
    watch: Watch | None


class RemoteFunction(changes.Carrier, Generic[P, T]):
    """A function that `.remote(...)` runs in a worker. Calling it runs it here."""

    _route: _Route | None = None
    _code: _Code | None = None
    _version: _Version | None = None

    def __init__(
        self,
        function: Callable[P, T] | None,
        name: str,
        num_returns: int = 1,
        max_attempts: int | None = None,
        types: tuple[Sequence[object] | None, Sequence[object] | None] = (None, None),
    ) -> None:
        if function is not None:
            functools.update_wrapper(self, function, updated=())
            imported.note_values(function)
        self._function, self.name, self._types = function, name, types
        self._num_returns, self._max_attempts = num_returns, max_attempts
        # The same in all of its copies and versions.
        self._lineage = os.urandom(16)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if self._function is None:
            raise TypeError(f"{self.name!r} is known only by its name; use .remote()")
        return self._function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and isinstance(self._function, FunctionType)
        return MethodType(self, instance) if is_method else self

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Submit a task, and return the `Ref` of its result at once, or a list of several.

        An argument that is a `Ref` is waited for, and arrives as its value.
        """
        return self._submit(args, kwargs, self._num_returns, None)

    def options(
        self, *, num_returns: int | None = None, max_attempts: int | None = None
    ) -> "Options":
        """Other settings for the tasks that the result's `.remote(...)` submits."""
        count = self._num_returns if num_returns is None else num_returns
        return Options(self, *_check_options(count, max_attempts))

    def _submit(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], count: int, attempts: int | None
    ) -> Any:
        global newest
        if self._function is not None:
            if kwargs or len(args) not in self._checks.unchecked_counts:
                self._checks.call(args, kwargs)
        elif kwargs:
            raise TypeError(f"{self.name!r} is known only by its name, so it takes no keywords")
        client, route = _connection.client(), self._route
        if (
            route is None
            or route.client is not client
            or route.pools_version != pool.version
            or (route.expiry is not None and route.expiry < time.monotonic())
            or (route.watch is not None and not route.watch.is_unchanged())
        ):
            del route
            route = self._route = self._find_route(client)
        to = route.function if attempts is None else route.function.with_attempts(attempts)
        if self._function is None:
            return to.submit_portable(args, count)
        try:
            result = to.submit(args, kwargs, count)
        except Exception:
            self._drop_unused_code()
            raise
        if _objects.while_waiting is not None and count == 1:
            newest = result.handle, self._checks
        return result

    @functools.cached_property
    def _checks(self) -> Checks:
        """Made on first use, when the names in annotations have been defined."""
        assert self._function is not None
        label = getattr(self._function, "__qualname__", self.name)
        return Checks(self._function, label, *self._types)

    def _find_route(self, client: Client) -> _Route:
        """To the open pool; else to the workers that have it by name; else to a pool of its own."""
        function, expiry, code = Function(client, self.name, None, None), None, None
        pools_version, address = pool.version, pool.chosen(client)
        if self._function is not None:
            include_main_script()
            # Anything else may be another function under the same name.
            if address is None and "<" not in self.name and not self.name.startswith(_SCRIPTS):
                expiry = time.monotonic() + _BELIEF
            if expiry is None or function.workers() == 0:
                address = address or pool.automatic(client)
                code = self._code_for(client, address.environment)
                function = Function(client, self.name, address.name, code.ref)
        if self._max_attempts is not None:
            function = function.with_attempts(self._max_attempts)
        return _Route(function, client, pools_version, expiry, code and code.watch)

    def _code_for(self, client: Client, initial: surroundings.Environment) -> _Code:
        """It is pickled again only when it or its surroundings have changed."""
        code = self._code
        if (
            code is None
            or (code.client, code.initial) != (client, initial)
            or not code.watch.is_unchanged()
        ):
            # The new copy may need the old one's memory.
            code = self._code = self._route = None
            rebound, watch = imported.rebound(self._function)
            watch = watch.joined(self._current_version().watch).joined(surroundings.watch())
            ref = _native.store(client, (surroundings.current(initial), self, rebound), True, None)
            code = self._code = _Code(client, initial, ref, watch)
        return code

    def _current_version(self) -> _Version:
        old = self._version
        if old is not None and old.watch.is_unchanged():
            return old
        new = self._version = _Version(os.urandom(16), changes.watch(self._carried()))
        _by_identity[new.identity] = self
        if old is not None:
            _by_identity.pop(old.identity, None)
        return new

    def _carried(self) -> object:
        return None if is_importable(self) else self._function

    def _drop_unused_code(self) -> None:
        """Until a task has named it, it would count as live bytes."""
        with contextlib.suppress(BrokerError):
            if (code := self._code) is not None and not code.ref.info()["is_code"]:
                self._code = self._route = None

    def __reduce__(self) -> str | tuple[Any, ...]:
        if is_importable(self):
            return self.__qualname__  # type: ignore[attr-defined, no-any-return]
        state = {key: value for key, value in vars(self).copy().items() if key not in _LOCAL}
        if self._function is not None:
            state["_checks"] = self._checks
        identity = self._current_version().identity
        # The state comes second, so that the function may refer to this very object.
        return _find_or_make, (identity,), (identity, state)

    def __setstate__(self, identified: tuple[bytes, dict[str, Any]]) -> None:
        if "_function" not in vars(self):
            identity, state = identified
            vars(self).update(state)
            if (arrivals := _arrivals.get(None)) is not None:
                arrivals.append((self, identity))

    def __repr__(self) -> str:
        return f"<remote function {self.name}>"


def _find_or_make(identity: bytes) -> RemoteFunction[..., Any]:
    return _by_identity.setdefault(identity, RemoteFunction.__new__(RemoteFunction))


def load(
    code: _native.Ref[Any],
) -> tuple[surroundings.Surroundings, RemoteFunction[..., Any], dict[imported.Variable, object]]:
    """In a worker: the function that came with a task, whose surroundings have been entered."""
    arrivals: list[tuple[RemoteFunction[..., Any], bytes]] = []
    token = _arrivals.set(arrivals)
    try:
        [(entered, function, rebound)] = _native.fetch([code], True, None)
    finally:
        _arrivals.reset(token)
    # Only now are their globals complete. Until a task changes those, they are the same version.
    for arrival, identity in arrivals:
        arrival._version = _Version(identity, changes.watch(arrival._function))
    return entered, function, rebound


class Options:
    """A remote function with other settings."""

    def __init__(
        self, function: RemoteFunction[..., Any], count: int, attempts: int | None
    ) -> None:
        self._function, self._count, self._attempts = function, count, attempts

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Like the function's own `remote`."""
        return self._function._submit(args, kwargs, self._count, self._attempts)


def _check_options(num_returns: int, max_attempts: int | None) -> tuple[int, int | None]:
    if not 1 <= operator.index(num_returns) <= _MAX_RETURNS:
        raise ValueError(f"num_returns must be from 1 to {_MAX_RETURNS}, not {num_returns}")
    if max_attempts is not None and not 1 <= operator.index(max_attempts) < 1 << 32:
        raise ValueError(f"max_attempts must be from 1 to {(1 << 32) - 1}, not {max_attempts}")
    return num_returns, max_attempts


def _name_of(function: Callable[..., Any]) -> str:
    described = function if hasattr(function, "__qualname__") else type(function)
    name = f"{getattr(described, '__module__', None) or 'builtins'}.{described.__qualname__}"
    if len(name.encode()) > _MAX_NAME_BYTES:
        return "<...>" + name.encode()[5 - _MAX_NAME_BYTES :].decode(errors="ignore")
    # An object that is called has more to it than its class's name says.
    return name if described is function and not hasattr(function, "__self__") else f"<{name}>"


@overload
def remote(
    function: Callable[P, T],
    /,
    *,
    num_returns: int | None = None,
    max_attempts: int | None = None,
    arg_types: Sequence[object] | None = None,
    return_types: Sequence[object] | None = None,
    name: str | None = None,
) -> RemoteFunction[P, T]: ...
@overload
def remote(
    function: str, /, *, num_returns: int | None = None, max_attempts: int | None = None
) -> RemoteFunction[..., Any]: ...
@overload
def remote(
    *,
    num_returns: int | None = None,
    max_attempts: int | None = None,
    arg_types: Sequence[object] | None = None,
    return_types: Sequence[object] | None = None,
    name: str | None = None,
) -> Callable[[Callable[P, T]], RemoteFunction[P, T]]: ...
def remote(
    function: Callable[..., Any] | str | None = None,
    /,
    *,
    num_returns: int | None = None,
    max_attempts: int | None = None,
    arg_types: Sequence[object] | None = None,
    return_types: Sequence[object] | None = None,
    name: str | None = None,
) -> Any:
    """Let a function run as tasks: `f.remote(...)` submits one and returns a `Ref`.

    A task has `num_returns` results, and is started at most `max_attempts` times (3) if its workers
    die. Types are checked against the annotations, or against `arg_types` and `return_types`, in
    which a final `...` repeats the type before it. Workers know it by `name`: `module.function`.

    Given a name in place of a function, this stands for whichever worker has that, in any language.
    """
    for field, types in [("arg_types", arg_types), ("return_types", return_types)]:
        if types is not None and not isinstance(types, list | tuple):
            raise TypeError(f"{field} must be a list of types, not {types!r}")
    if return_types and return_types[-1] is not ...:
        if num_returns not in (None, len(return_types)):
            count = len(return_types)
            raise ValueError(f"num_returns is {num_returns}, but return_types has {count} types")
        num_returns = len(return_types)
    options = _check_options(1 if num_returns is None else num_returns, max_attempts)

    def decorate(function: Callable[..., Any] | str) -> RemoteFunction[..., Any]:
        if isinstance(function, str):
            return RemoteFunction(None, function, *options)
        if isinstance(function, RemoteFunction) and function._function is not None:
            function = function._function
        if not callable(function):
            raise TypeError(f"remote() takes a function or its name, not {function!r}")
        return RemoteFunction(
            function, name or _name_of(function), *options, (arg_types, return_types)
        )

    return decorate if function is None else decorate(function)


def scheduler_info() -> dict[str, Any]:
    """The functions, the workers, the tasks with what each waits for, and the objects."""
    info, tasks, objects = _native.describe_scheduler(_connection.client())
    return {**info, "tasks": tasks, "objects": objects}
