"""Serving with coroutines and asynchronous generators, as the tasks of an event loop."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from .._driver import LATER, finish
from .._errors import Disconnected
from .._native import Call, Handler
from .jobs import Job, Jobs

T = TypeVar("T")


class Coroutines(Jobs):
    """A task has one of the handler's slots while it runs, and none while it is paused."""

    block = LATER
    is_async = True

    def __init__(self, handler: Callable[[Any], object], batch_size: int | None, native: Handler):
        super().__init__(handler, batch_size, native)
        self._slots = asyncio.Semaphore(0)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._with_slots: set[asyncio.Task[Any]] = set()
        # By the numbers of their calls.
        self._tasks: dict[int, tuple[asyncio.Task[None], list[Call]]] = {}
        self._paused: dict[int, tuple[asyncio.Task[Any], asyncio.Future[None]]] = {}

    def wait(self, operation: T) -> Awaitable[T]:
        return finish(operation)

    async def pause(self, calls: list[Call]) -> None:
        task, resumed = asyncio.current_task(), asyncio.get_running_loop().create_future()
        assert task is not None
        for call in calls:
            self._paused[call._number] = task, resumed
            call._pause()
        self._free_slot(task)
        try:
            await resumed
        finally:
            for call in calls:
                del self._paused[call._number]

    def fork(self, call: Call, job: Job) -> None:
        async def after_a_pause() -> None:
            await self.pause([call])
            await job

        self._start(after_a_pause(), [call]).add_done_callback(lambda _: job.close())

    def runner(self) -> object:
        loop = asyncio._get_running_loop()
        return loop and asyncio.current_task(loop)

    def join(self, calls: list[Call], call: Call) -> None:
        super().join(calls, call)
        task = asyncio.current_task()
        assert task is not None
        self._tasks[call._number] = task, calls

    def leave(self, calls: list[Call], call: Call) -> None:
        super().leave(calls, call)
        del self._tasks[call._number]

    async def run(self, concurrency: int) -> None:
        self._slots, self._loop = asyncio.Semaphore(concurrency), asyncio.get_running_loop()
        watcher = asyncio.create_task(self._watch_cancellations())
        try:
            while await self._dispatch():
                pass
        finally:
            self.stop()
            tasks = {watcher, *self._with_slots, *(task for task, _ in self._tasks.values())}
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def stop(self) -> None:
        super().stop()
        if self._loop is not None:
            # `_dispatch` needs a free slot to find out. The loop may have been closed.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._slots.release)

    async def _dispatch(self) -> bool:
        """Give a free slot to the next job. False once the handler has been retired."""
        await self._slots.acquire()
        work = await finish(self.native.work(LATER))
        task: asyncio.Task[Any] | None = None
        if isinstance(work, int):
            if work in self._paused and not self._paused[work][1].done():
                task, resumed = self._paused[work]
                resumed.set_result(None)
        elif work:
            task = self._start(self.serve(work), work)
        if task is None:
            self._slots.release()
        else:
            self._with_slots.add(task)
        return work is not None and not self.is_stopping

    def _start(self, job: Job, calls: list[Call]) -> asyncio.Task[None]:
        def clear_up(task: asyncio.Task[None]) -> None:
            self._free_slot(task)
            for call in calls:
                del self._tasks[call._number]
                # A task that is cancelled before its first step has not done this.
                call._close()

        task = asyncio.create_task(job)
        task.add_done_callback(clear_up)
        for call in calls:
            self._tasks[call._number] = task, calls
        return task

    def _free_slot(self, task: asyncio.Task[Any]) -> None:
        if task in self._with_slots:
            self._with_slots.remove(task)
            self._slots.release()

    async def _watch_cancellations(self) -> None:
        with contextlib.suppress(Disconnected):
            while True:
                self._cancel(await finish(self.native.cancelled(LATER)))
        # Nobody reads any response now, and a free slot lets `_dispatch` find that out.
        for number in list(self._tasks):
            self._cancel(number)

    def _cancel(self, number: int) -> None:
        task, calls = self._tasks.get(number, (None, []))
        if task and not task.cancelling() and all(call.cancelled for call in calls):
            task.cancel()
