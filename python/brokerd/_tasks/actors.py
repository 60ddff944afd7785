"""Remote classes, and handles on their instances."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, ParamSpec, TypeVar, Unpack

from .. import _by_value, _connection, _native, _private
from .._errors import NotFound
from .._native import Function, Ref
from . import keeper, pool, surroundings, terms
from .checks import Checks
from .options import ActorOptions, CallOptions, Settings
from .remote import Remote

P = ParamSpec("P")
T = TypeVar("T")


class _About(NamedTuple):
    """The value of an actor's reference, which tells every handle of its methods."""

    label: str
    methods: dict[str, Checks]
    settings: Settings


class RemoteClass(Remote[P, T]):
    """A class whose instances `.remote(...)` makes in processes of their own: actors.

    Calling it makes an ordinary instance here.
    """

    __qualname__: str

    def remote(self, /, *args: Any, **kwargs: Any) -> "ActorHandle":
        """Start an actor, and return its handle at once. A `Ref` arrives as its value."""
        return self._create(args, kwargs, self._settings)

    def options(self, **options: Unpack[ActorOptions]) -> "_ClassWithOptions":
        """Other settings for the actors that the result's `.remote(...)` starts."""
        return _ClassWithOptions(self, self._settings.changed(ActorOptions, options))

    def _create(self, args: Any, kwargs: dict[str, Any], settings: Settings) -> "ActorHandle":
        if settings.get_if_exists and settings.name is None:
            raise ValueError("get_if_exists needs a name; give one in the options")
        _by_value.include_main_script()
        self._checks.call(args, kwargs)
        client, methods = _connection.client(), self._methods
        if settings.name is not None and settings.get_if_exists:
            with contextlib.suppress(NotFound):
                return get_actor(settings.name)
        if settings.lifetime == "detached":
            _private.warn_of_name(client, "actor", settings.name or self.__qualname__)
        address = pool.chosen(client)
        if settings.lifetime != "detached" or settings.needs(default_cpus=0):
            address = address or pool.automatic(client)
        environment = address.environment if address else surroundings.environment()
        code = self._code_for(client, environment).ref
        about = _About(self.__qualname__, methods, settings)
        stored = [_native.store(client, it, True, None) for it in [about, (args, kwargs)]]
        is_async = any(it.is_async for it in methods.values())
        plan = keeper.Plan(environment, address, settings, is_async)
        inputs = [it.handle for it in [*args, *kwargs.values()] if isinstance(it, Ref)]
        label = self.name.rpartition(".")[2]
        ref = keeper.create(
            client, keeper.Design(label, stored[0], (code, stored[1]), inputs, plan)
        )
        return ActorHandle(ref, about if ref == stored[0] else None)

    @functools.cached_property
    def _methods(self) -> dict[str, Checks]:
        kind, found = self._function, {}
        for name, member in inspect.getmembers_static(kind):
            is_special = name.startswith("__") and name.endswith("__") and name != "__call__"
            is_method = isinstance(member, classmethod) or (
                callable(member) and hasattr(member, "__get__") and not isinstance(member, type)
            )
            if is_method and not is_special:
                method = getattr(kind, name)
                if not isinstance(member, staticmethod | classmethod):
                    method = MethodType(method, kind)
                found[name] = Checks(method, f"{self.__qualname__}.{name}", None, None)
        # A method's annotations may lead back here.
        vars(self)["_methods"] = found
        for checks in found.values():
            _drop_types_that_cannot_travel(checks)
        return found

    # Its name in a module now stands for this object, so that goes on working as the class did.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_function" not in vars(self):
            raise AttributeError(name)
        return getattr(self._function, name)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(self._function, type) and isinstance(instance, self._function)

    def __mro_entries__(self, _bases: object) -> tuple[Any, ...]:
        return (self._function,)

    def __or__(self, _other: object) -> Any:
        """In an annotation it may mean a handle, so that is not checked."""
        return Any

    __ror__ = __or__

    def __repr__(self) -> str:
        return f"<remote class {self.name}>"


def _drop_types_that_cannot_travel(checks: Checks) -> None:
    """A base class from a library may have methods that no actor is ever asked to run."""
    try:
        _by_value.dumps(checks)
    except Exception:
        checks.drop_types()


class _ClassWithOptions(NamedTuple):
    remote_class: RemoteClass[..., Any]
    settings: Settings

    def remote(self, /, *args: Any, **kwargs: Any) -> "ActorHandle":
        """Like the class's own `remote`."""
        return self.remote_class._create(args, kwargs, self.settings)


class ActorHandle:
    """`handle.method.remote(...)` calls a method of an actor, which lives while a handle does.

    It can travel in arguments, messages and stored values.
    """

    def __init__(self, ref: Ref[Any], about: _About | None = None) -> None:
        self.__ref, self.__about = ref, about

    def __getattr__(self, name: str) -> "ActorMethod":
        if name.startswith(("__", "_ActorHandle__")):
            raise AttributeError(name)
        return self.__method(name)

    @property
    def __call__(self) -> "ActorMethod":
        return self.__method("__call__")

    def __method(self, name: str) -> "ActorMethod":
        about = self.__about = self.__about or _about(self.__ref)
        if about is not None and name not in about.methods:
            raise AttributeError(f"the {about.label} actor has no method {name!r}")
        checks, settings = (about.methods[name], about.settings) if about else (None, Settings())
        method = vars(self)[name] = ActorMethod(self.__ref, name, checks, settings)
        return method

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorHandle, (self.__ref,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and self.__ref == other.__ref

    def __hash__(self) -> int:
        return hash(self.__ref)

    def __repr__(self) -> str:
        return f"<actor {self.__ref.handle}>"


# By the daemon's address and the actor's handle, since a task is often given the same one.
_abouts: dict[tuple[_connection.Origin, int], _About | None] = {}
_MAX_ABOUTS = 256


def _about(ref: Ref[Any]) -> _About | None:
    """`None` for an actor in another language."""
    key = _native.client_of(ref).origin, ref.handle
    try:
        return _abouts[key]
    except KeyError:
        [value] = _native.fetch([ref], True, None)
    if len(_abouts) >= _MAX_ABOUTS:
        _abouts.clear()
    about = _abouts[key] = value if isinstance(value, _About) else None
    return about


class ActorMethod:
    """A method of one actor."""

    def __init__(self, ref: Ref[Any], name: str, checks: Checks | None, settings: Settings) -> None:
        self._ref, self._name, self._checks = ref, name, checks
        self._settings = settings._replace(max_attempts=settings.max_task_retries + 1)
        self._is_plain = checks is not None and terms.is_plain(settings, checks)
        self._to = self._connect()

    def _connect(self) -> Function:
        function = Function(_native.client_of(self._ref), self._name, None, None)
        return function.of_actor(self._ref).with_attempts(self._settings.max_attempts)

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call it, and return the `Ref` of its result at once. Your calls run in your order."""
        checks, to = self._checks, self._to
        if not to.is_connected():
            to = self._to = self._connect()
        if checks is None:
            return terms.submit_portable(to, args, kwargs, self._settings.num_returns)
        if kwargs or len(args) not in checks.unchecked_counts:
            checks.call(args, kwargs)
        if self._is_plain:
            return to.submit(args, kwargs, self._settings.num_returns)
        return terms.submit(to, args, kwargs, self._settings, checks)

    def options(self, **options: Unpack[CallOptions]) -> "ActorMethod":
        """Other settings for the calls that the result's `.remote(...)` makes."""
        settings = self._settings.changed(CallOptions, options)
        return ActorMethod(self._ref, self._name, self._checks, settings)

    def __call__(self, *_args: object, **_kwargs: object) -> None:
        raise TypeError(f"an actor's method cannot be called here; use {self._name}.remote(...)")

    def __reduce__(self) -> tuple[Callable[..., object], tuple[Any, ...]]:
        return ActorMethod, (self._ref, self._name, self._checks, self._settings)


def get_actor(name: str) -> ActorHandle:
    """A handle on the living actor with this name. Raises `NotFound` if there is none."""
    return ActorHandle(_native.actor_by_name(_connection.client(), name))


def kill(actor: ActorHandle, *, no_restart: bool = True) -> None:
    """End an actor at once. Without `no_restart`, this counts as a crash of its process."""
    if not isinstance(actor, ActorHandle):
        raise TypeError(f"kill() takes an actor's handle, not {type(actor).__name__}")
    ref = vars(actor)["_ActorHandle__ref"]
    _native.kill_actor(_native.client_of(ref), ref.handle, not no_restart)


# In an actor's process: the handle of that.
own_handle: int | None = None


def current_actor() -> ActorHandle:
    """Inside an actor: a handle on it. One that the actor keeps lets it live until it is killed."""
    return ActorHandle(_native.ref_by_handle(_connection.client(), _own_handle("current_actor")))


def exit_actor() -> None:
    """Inside an actor: end it, without a restart. Its unfinished calls raise `ActorDied`."""
    _native.kill_actor(_connection.client(), _own_handle("exit_actor"), False)
    raise SystemExit


def _own_handle(caller: str) -> int:
    if own_handle is None:
        raise RuntimeError(f"{caller}() works only inside an actor")
    return own_handle
