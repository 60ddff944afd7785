"""Remote functions, and the choice of where a function's tasks go."""

import contextlib
import functools
import os
import pickle
import time
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, Unpack

from .. import _connection, _native, _objects
from .._by_value import include_main_script, is_importable
from .._errors import BrokerError, Invalid
from .._native import Client, Function, Watch
from . import changes, imported, pool, reloads, surroundings, terms
from .checks import Checks
from .options import Settings, TaskOptions

P = ParamSpec("P")
T = TypeVar("T")

# For this many seconds it is believed that some worker has a function by name, or that none has.
_BELIEF = 1.0

_SCRIPTS = ("__main__.", "__mp_main__.")

# A version of a function that arrives again, inside itself or another, is not copied again.
_by_identity: weakref.WeakValueDictionary[bytes, "Remote[..., Any]"] = weakref.WeakValueDictionary()

# While a worker loads code: the functions that are new to it, with their identities.
_arrivals: ContextVar[list[tuple["Remote[..., Any]", bytes]]] = ContextVar("brokerd_new")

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
    settings: Settings
    # The pool, if the task needs a process of its own.
    apart_in: str | None
    is_plain: bool
    pools_version: int
    expiry: float | None
    watch: Watch | None


class Remote(changes.Carrier, Generic[P, T]):
    """A function or a class, and the copy of its code that is stored for workers."""

    _route: _Route | None = None
    _code: _Code | None = None
    _version: _Version | None = None

    def __init__(
        self,
        function: Callable[P, T] | None,
        name: str,
        settings: Settings,
        types: tuple[Sequence[object] | None, Sequence[object] | None],
    ) -> None:
        if function is not None:
            functools.update_wrapper(self, function, updated=())
            imported.note_values(function)
        self._function, self.name, self._types = function, name, types
        self._settings = settings
        # The same in all of its copies and versions.
        self._lineage = os.urandom(16)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if self._function is None:
            raise TypeError(f"{self.name!r} is known only by its name; use .remote()")
        return self._function(*args, **kwargs)

    @functools.cached_property
    def _checks(self) -> Checks:
        """Made on first use, when the names in annotations have been defined."""
        assert self._function is not None
        label = getattr(self._function, "__qualname__", self.name)
        return Checks(self._function, label, *self._types)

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
            parts = surroundings.current(initial), reloads.SoFar(), self, rebound
            try:
                ref = _native.store(client, parts, True, None)
            except (TypeError, pickle.PicklingError) as error:
                changes.blame(self._function, error)
                raise
            code = self._code = _Code(client, initial, ref, watch)
        return code

    def _current_version(self) -> _Version:
        old = self._version
        if old is not None and old.watch.is_unchanged():
            return old
        watch = changes.watch(self._carried(), self.name).joined(reloads.watch())
        new = self._version = _Version(os.urandom(16), watch)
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
        return _find_or_make, (type(self), identity), (identity, state)

    def __setstate__(self, identified: tuple[bytes, dict[str, Any]]) -> None:
        if "_function" not in vars(self):
            identity, state = identified
            vars(self).update(state)
            if (arrivals := _arrivals.get(None)) is not None:
                arrivals.append((self, identity))


class RemoteFunction(Remote[P, T]):
    """A function that `.remote(...)` runs in a worker. Calling it runs it here."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and isinstance(self._function, FunctionType)
        return MethodType(self, instance) if is_method else self

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Submit a task, and return the `Ref` of its result at once, or a list of several.

        An argument that is a `Ref` is waited for, and arrives as its value. A generator gives an
        iterator of references.
        """
        return self._submit(args, kwargs, self._settings)

    def options(self, **options: Unpack[TaskOptions]) -> "_FunctionWithOptions":
        """Other settings for the tasks that the result's `.remote(...)` submits."""
        return _FunctionWithOptions(self, self._settings.changed(TaskOptions, options))

    def _submit(self, args: tuple[Any, ...], kwargs: dict[str, Any], settings: Settings) -> Any:
        global newest
        if self._function is not None and (
            kwargs or len(args) not in self._checks.unchecked_counts
        ):
            self._checks.call(args, kwargs)
        client, route = _connection.client(), self._route
        if (
            route is None
            or route.client is not client
            or route.pools_version != pool.version
            or (route.settings is not settings and route.settings != settings)
            or (route.expiry is not None and route.expiry < time.monotonic())
            or (route.watch is not None and not route.watch.is_unchanged())
        ):
            del route
            route = self._route = self._find_route(client, settings)
        if self._function is None:
            return terms.submit_portable(route.function, args, kwargs, settings.num_returns)
        try:
            if route.is_plain:
                result = route.function.submit(args, kwargs, settings.num_returns)
            else:
                result = terms.submit(self._place(route), args, kwargs, settings, self._checks)
        except Exception:
            self._drop_unused_code()
            raise
        if _objects.while_waiting is not None and isinstance(result, _native.Ref):
            newest = result.handle, self._checks
        return result

    def _find_route(self, client: Client, settings: Settings) -> _Route:
        """To the open pool; else to the workers that have it by name; else to a pool of its own."""
        function, expiry, code, apart_in = Function(client, self.name, None, None), None, None, None
        pools_version, address, needs = pool.version, pool.chosen(client), settings.needs(1)
        if self._function is None:
            if needs or settings.retry_exceptions:
                raise TypeError(
                    f"{self.name!r} is known only by its name, "
                    "so it takes no resources or retry_exceptions"
                )
            is_plain = True
        else:
            include_main_script()
            # Anything else may be another function under the same name.
            if not (address or needs or "<" in self.name or self.name.startswith(_SCRIPTS)):
                expiry = time.monotonic() + _BELIEF
            if expiry is None or function.workers() == 0:
                address = address or pool.automatic(client)
                code = self._code_for(client, address.environment)
                function = Function(client, self.name, address.name, code.ref)
                if settings.needs_own_process():
                    apart_in = address.name
                else:
                    pool.staff(client, address)
                    function = function.with_needs(needs)
            is_plain = apart_in is None and terms.is_plain(settings, self._checks)
        function = function.with_attempts(settings.max_attempts)
        watch = code and code.watch
        return _Route(function, client, settings, apart_in, is_plain, pools_version, expiry, watch)

    def _place(self, route: _Route) -> Function:
        """A task that needs a process of its own is the one call of an actor."""
        if route.apart_in is None:
            return route.function
        about, needs = (
            _native.store(route.client, route.settings, True, None),
            route.settings.needs(1),
        )
        try:
            actor = _native.create_task_process(
                about, self.name, (route.apart_in, needs), route.settings.max_attempts - 1
            )
        except Invalid:
            # The daemon refuses the task too, so that its result has the error.
            return route.function.with_needs(needs)
        return route.function.of_actor(actor)

    def __repr__(self) -> str:
        return f"<remote function {self.name}>"


def _find_or_make(kind: type[Remote[..., Any]], identity: bytes) -> Remote[..., Any]:
    return _by_identity.setdefault(identity, kind.__new__(kind))


def load(
    code: _native.Ref[Any],
) -> tuple[surroundings.Surroundings, Remote[..., Any], dict[imported.Variable, object]]:
    """In a worker: the function that came with a task, whose surroundings have been entered."""
    arrivals: list[tuple[Remote[..., Any], bytes]] = []
    token = _arrivals.set(arrivals)
    try:
        [(entered, _, function, rebound)] = _native.fetch([code], True, None)
    finally:
        _arrivals.reset(token)
    # Only now are their globals complete. Until a task changes those, they are the same version.
    for arrival, identity in arrivals:
        watch = changes.watch(arrival._function).joined(reloads.watch())
        arrival._version = _Version(identity, watch)
    return entered, function, rebound


class _FunctionWithOptions(NamedTuple):
    function: RemoteFunction[..., Any]
    settings: Settings

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Like the function's own `remote`."""
        return self.function._submit(args, kwargs, self.settings)
