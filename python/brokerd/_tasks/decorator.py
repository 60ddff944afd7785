"""`@remote`."""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, Unpack, overload

from .. import _connection, _native
from .actors import RemoteClass
from .options import ActorOptions, Settings, TaskOptions
from .remote import Remote, RemoteFunction

P = ParamSpec("P")
T = TypeVar("T")

_MAX_NAME_BYTES = 200


class _Options(TaskOptions, ActorOptions, total=False):
    arg_types: Sequence[object] | None
    return_types: Sequence[object] | None


class _Decorator(Protocol):
    @overload
    def __call__(self, target: type[T], /) -> RemoteClass[..., T]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, target: Callable[P, T], /) -> RemoteFunction[P, T]: ...


@overload
def remote(target: type[T], /, **options: Unpack[_Options]) -> RemoteClass[..., T]: ...  # type: ignore[overload-overlap]
@overload
def remote(target: Callable[P, T], /, **options: Unpack[_Options]) -> RemoteFunction[P, T]: ...
@overload
def remote(target: str, /, **options: Unpack[_Options]) -> RemoteFunction[..., Any]: ...
@overload
def remote(**options: Unpack[_Options]) -> _Decorator: ...
def remote(target: Callable[..., Any] | str | None = None, /, **options: Unpack[_Options]) -> Any:
    """Let a function run as tasks, or a class as actors: `.remote(...)` submits or starts one.

    A task has `num_returns` results, and is started at most `max_attempts` times (3) if its workers
    die. Types are checked against the annotations, or against `arg_types` and `return_types`, in
    which a final `...` repeats the type before it. Workers know it by `name`: `module.function`.
    The other options are those of `.options(...)`.

    Given a name in place of a function, this stands for whichever worker has that, in any language.
    """
    arg_types, return_types = options.pop("arg_types", None), options.pop("return_types", None)
    for field, types in [("arg_types", arg_types), ("return_types", return_types)]:
        if types is not None and not isinstance(types, list | tuple):
            raise TypeError(f"{field} must be a list of types, not {types!r}")
    if return_types and return_types[-1] is not ...:
        if (count := options.get("num_returns")) not in (None, len(return_types)):
            raise ValueError(
                f"num_returns is {count}, but return_types has {len(return_types)} types"
            )
        options["num_returns"] = len(return_types)
    # Wrong values show here, and options of the wrong kind once the target is known.
    for kind in (TaskOptions, ActorOptions):
        Settings().changed(kind, {k: v for k, v in options.items() if k in kind.__optional_keys__})

    def decorate(target: Callable[..., Any] | str) -> Remote[..., Any]:
        if isinstance(target, Remote) and target._function is not None:
            target = target._function
        if isinstance(target, type):
            settings = Settings().changed(ActorOptions, options)
            return RemoteClass(target, _name_of(target), settings, (arg_types, None))
        settings = Settings().changed(
            TaskOptions, {k: v for k, v in options.items() if k != "name"}
        )
        if isinstance(target, str):
            return RemoteFunction(None, target, settings, (None, None))
        if not callable(target):
            raise TypeError(f"remote() takes a function, its name or a class, not {target!r}")
        name = options.get("name") or _name_of(target)
        return RemoteFunction(target, name, settings, (arg_types, return_types))

    return decorate if target is None else decorate(target)


def _name_of(function: Callable[..., Any]) -> str:
    described = function if hasattr(function, "__qualname__") else type(function)
    name = f"{getattr(described, '__module__', None) or 'builtins'}.{described.__qualname__}"
    if len(name.encode()) > _MAX_NAME_BYTES:
        return "<...>" + name.encode()[5 - _MAX_NAME_BYTES :].decode(errors="ignore")
    # An object that is called has more to it than its class's name says.
    return name if described is function and not hasattr(function, "__self__") else f"<{name}>"


def scheduler_info() -> dict[str, Any]:
    """The functions, workers, actors, resources and objects, and what each task waits for."""
    client = _connection.client()
    info, (tasks, objects) = _native.summarize_scheduler(client), _native.list_scheduled(client)
    return {**info, "tasks": tasks, "objects": objects}
