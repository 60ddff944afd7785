"""The process of an actor: makes the instance, and runs its calls."""

import contextlib
import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from .. import _connection, _native, _objects
from .._errors import ActorDied, Disconnected, NotFound, ShutDown, TaskError
from .._native import Ref, Task
from .._supervisor import report_ready
from . import actors, hardware, initializer, keeper, pool, streams, surroundings, terms, worker
from .checks import Checks

# How many calls an actor with async methods runs at once, unless it is told otherwise.
_ASYNC_CONCURRENCY = 1000


class _Actor(worker.Worker):
    """Runs calls in the main thread, and in as many more as it has further slots."""

    def __init__(self, handle: int, slots: int) -> None:
        super().__init__({}, None, actor=handle, slots=slots)
        self._slots = slots
        self._instance: object = None
        self._methods: dict[str, Checks] = {}

    def run(self) -> None:
        self._begin()
        try:
            self._construct(self._inner.next_task(None))
            for _ in range(1, self._slots):
                threading.Thread(target=self._help, name="brokerd-actor", daemon=True).start()
            while True:
                self._run(self._inner.next_task(None), is_main=True)
        finally:
            self._instance = None

    def _help(self) -> None:
        with contextlib.suppress(Disconnected, ShutDown):
            while True:
                self._run(self._inner.next_task(None), is_main=False)

    def _construct(self, task: Task) -> None:
        label = "actor"
        self._thread.task = task
        try:
            assert task.code is not None
            remote_class: Any = self._prepare(task.code)
            label, self._methods = remote_class.__qualname__, remote_class._methods
            [(args, kwargs)] = task.take_inputs()
            args = [_value_of(remote_class._checks, *it) for it in enumerate(args)]
            kwargs = {key: _value_of(remote_class._checks, key, it) for key, it in kwargs.items()}
            self._instance = remote_class._function(*args, **kwargs)
        except BaseException as error:
            error = error.with_traceback(worker.without_our_frames(error))
            text = "".join(traceback.format_exception(error)).rstrip()
            summary = traceback.format_exception_only(error)[0].strip()
            worker.fail(task, ActorDied(f"the constructor of {label} raised {summary}\n{text}"))
        else:
            task.finish((b"",))

    def _find(self, task: Task) -> tuple[Callable[..., Any], Checks]:
        if (checks := self._methods.get(task.function)) is None:
            kind = type(self._instance).__qualname__
            raise NotFound(f"the {kind} actor has no method {task.function!r}")
        return getattr(self._instance, task.function), checks

    def _fail(self, task: Task, error: BaseException) -> None:
        if isinstance(error, SystemExit) and self._actor is not None:
            _native.kill_actor(self._client, self._actor, False)
        super()._fail(task, error)

    def _again(self, task: Task) -> _native.Function:
        assert self._actor is not None
        own = _native.ref_by_handle(self._client, self._actor)
        return _native.Function(self._client, task.function, None, None).of_actor(own)

    def _adjust_slots(self) -> None:
        """A call that waits keeps its turn."""

    def _is_in_the_way(self) -> bool:
        rows = _native.summarize_scheduler(self._client)["actors"]
        return any(it["handle"] == self._actor and it["mailbox"] for it in rows)


def _value_of(checks: Checks, place: int | str, argument: object) -> object:
    if isinstance(argument, Ref):
        checks.argument(place, argument := _objects.get(argument))
    return argument


class _AsyncActor(_Actor):
    """Runs each call as a task of one event loop."""

    def run(self) -> None:
        import asyncio

        self._running: dict[int, asyncio.Task[None]] = {}
        try:
            asyncio.run(self._serve())
        finally:
            self._instance = None

    async def _serve(self) -> None:
        import asyncio

        from .._driver import LATER, finish

        self._loop = asyncio.get_running_loop()
        self._begin()
        self._construct(self._inner.next_task(None))
        while True:
            task = await finish(self._inner.next_task(None, LATER))
            self._running[task.handle] = self._loop.create_task(self._run_async(task))

    async def _run_async(self, task: Task) -> None:
        import asyncio

        self._thread.task = task
        try:
            if task.handle in self._cancelled:
                raise worker.Interrupted
            task.finish(await self._call_async(task))
        except asyncio.CancelledError as error:
            # As it is, it would look to the caller like its own cancellation.
            failure = TaskError(f"{task.function} raised CancelledError")
            self._fail(task, failure.with_traceback(error.__traceback__))
        except BaseException as error:
            self._fail(task, error)
        finally:
            del self._running[task.handle]

    async def _call_async(self, task: Task) -> tuple[object, ...]:
        method, checks = self._find(task)
        args, kwargs, given = terms.unpack(task, checks)
        if terms.RETURNED in kwargs:
            return worker.check_returned(checks, args, kwargs)
        with worker.retrying(task, given):
            returned = method(*args, **kwargs)
            if inspect.iscoroutine(returned):
                returned = await returned
            elif given.channel is not None:
                values = returned if checks.is_async else streams.as_async(returned)
                await self._outlet(given.channel, checks).pour_async(values)
            elif given.drops_result and inspect.isasyncgen(returned):
                await worker.exhaust(returned)
            elif given.drops_result and inspect.isgenerator(returned):
                await worker.exhaust(streams.as_async(returned))
        return self._results(task, checks, given, returned)

    @contextlib.contextmanager
    def _while_waiting(self) -> Iterator[Task | None]:
        """With more slots, another call may always run."""
        yield getattr(self._thread, "task", None) if self._slots == 1 else None

    def _cancel(self, handle: int) -> None:
        self._note_cancelled(handle)
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(functools.partial(self._cancel_in_loop, handle))

    def _cancel_in_loop(self, handle: int) -> None:
        # One that has not begun must still run, to give its slot back.
        running = self._running.get(handle)
        if running and inspect.getcoroutinestate(running.get_coro()) != inspect.CORO_CREATED:  # type: ignore[arg-type]
            running.cancel()


def serve(origin: _connection.Origin, handle: int, plan: keeper.Plan) -> None:
    """The whole life of an actor's process. The actor may have been ended already."""
    sys.argv[:] = ["worker" if plan.is_async is None else "actor"]
    server: worker.Worker
    try:
        _connection.connect(*origin[:2])
        environment = surroundings.begin([hardware.GPU_VARIABLE] if plan.settings.num_gpus else [])
        # A detached actor outlives its creator's pool.
        if plan.pool is not None and plan.settings.lifetime != "detached":
            pool.membership = (
                plan.pool._replace(environment=environment),
                _connection.client().origin,
            )
        slots = plan.settings.max_concurrency
        if plan.is_async is None and plan.pool is not None:
            if plan.pool.initializer is not None:
                initializer.run(plan.pool.initializer)
            server = worker.Worker({}, plan.pool.name, actor=handle)
        elif plan.is_async:
            server = _AsyncActor(handle, slots or _ASYNC_CONCURRENCY)
        else:
            server = _Actor(handle, slots or 1)
    except (Disconnected, NotFound):
        return
    actors.own_handle = None if plan.is_async is None else handle
    report_ready()
    with contextlib.suppress(Disconnected, ShutDown):
        server.run()
