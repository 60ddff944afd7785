"""The options of tasks, actors and calls."""

import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

_MAX_RETURNS = 65_536
_MAX_COUNT = (1 << 32) - 1

# The daemon's limit on the tasks that a worker runs at once.
MAX_SLOTS = 1024

Exceptions = bool | Sequence[type[BaseException]]


class _ResourceOptions(TypedDict, total=False):
    num_cpus: float | None
    num_gpus: float | None
    resources: Mapping[str, float] | None
    retry_exceptions: Exceptions | None


class TaskOptions(_ResourceOptions, total=False):
    num_returns: int | None
    max_attempts: int | None


class ActorOptions(_ResourceOptions, total=False):
    name: str | None
    get_if_exists: bool | None
    lifetime: Literal["detached", "non_detached"] | None
    max_restarts: int | None
    max_task_retries: int | None
    max_concurrency: int | None


class CallOptions(TypedDict, total=False):
    num_returns: int | None
    max_task_retries: int | None
    retry_exceptions: Exceptions | None


_OWNERS = {TaskOptions: "a task", ActorOptions: "an actor", CallOptions: "a call"}


class Settings(NamedTuple):
    """Options that have been checked."""

    num_returns: int = 1
    max_attempts: int = 3
    retry_exceptions: tuple[type[BaseException], ...] = ()
    num_cpus: float | None = None
    num_gpus: float = 0
    resources: tuple[tuple[str, float], ...] = ()
    name: str | None = None
    get_if_exists: bool = False
    lifetime: str = "non_detached"
    max_restarts: int = 0
    max_task_retries: int = 0
    max_concurrency: int | None = None

    def changed(self, kind: type, options: Mapping[str, Any]) -> "Settings":
        """With those `options` that are not `None`, which must be of this `kind`."""
        known = kind.__optional_keys__  # type: ignore[attr-defined]
        if unknown := options.keys() - known:
            raise TypeError(
                f"{min(unknown)!r} is no option of {_OWNERS[kind]}; "
                f"there are {', '.join(sorted(known))}"
            )
        given = {key: _checked(key, it) for key, it in options.items() if it is not None}
        return self._replace(**given)

    def needs(self, default_cpus: float) -> list[tuple[str, float]]:
        """What to ask of a pool. Nothing stands for the `default_cpus` alone."""
        cpus = default_cpus if self.num_cpus is None else self.num_cpus
        others = [it for it in [("GPU", self.num_gpus), *self.resources] if it[1]]
        return [("CPU", cpus), *others] if others or cpus != default_cpus else []

    def needs_own_process(self) -> bool:
        """Libraries read their GPUs and their number of threads only once."""
        return self.num_gpus > 0 or (self.num_cpus or 0) > 1


def _checked(option: str, value: Any) -> Any:
    match option:
        case "num_returns":
            return _count(option, value, 0, _MAX_RETURNS)
        case "max_attempts":
            return _count(option, value, 1, _MAX_COUNT)
        case "max_restarts" | "max_task_retries":
            # -1 is without limit.
            return _count(option, value, -1, _MAX_COUNT - 1) % _MAX_COUNT
        case "max_concurrency":
            return _count(option, value, 1, MAX_SLOTS)
        case "num_cpus" | "num_gpus":
            return amount(option, value)
        case "resources":
            return named_amounts(value)
        case "retry_exceptions":
            return _exceptions(value)
        case "lifetime" if value not in ("detached", "non_detached"):
            raise ValueError(f'lifetime must be "detached" or "non_detached", not {value!r}')
        case "name" if not isinstance(value, str):
            raise TypeError(f"name must be a string, not {value!r}")
    return value


def _count(option: str, value: int, least: int, most: int) -> int:
    if not least <= (count := operator.index(value)) <= most:
        raise ValueError(f"{option} must be from {least} to {most}, not {value}")
    return count


def amount(option: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{option} must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{option} must be 0 or more, and finite, not {value}")
    return float(value)


def named_amounts(resources: object) -> tuple[tuple[str, float], ...]:
    if not isinstance(resources, Mapping) or not all(isinstance(it, str) for it in resources):
        raise TypeError(f'resources must be amounts by name, as in {{"db": 1}}, not {resources!r}')
    if special := resources.keys() & {"CPU", "GPU"}:
        raise ValueError(f"{min(special)} is not named in resources; use num_cpus or num_gpus")
    return tuple((name, amount(f"resource {name!r}", it)) for name, it in resources.items())


def _exceptions(value: object) -> tuple[type[BaseException], ...]:
    if isinstance(value, bool):
        return (Exception,) if value else ()
    if isinstance(value, list | tuple) and all(
        isinstance(it, type) and issubclass(it, BaseException) for it in value
    ):
        return tuple(value)
    raise TypeError(f"retry_exceptions must be a bool or a list of exception types, not {value!r}")
