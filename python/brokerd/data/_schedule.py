"""Hands an epoch's tasks to a pool, heals it, and gives the answers back in order."""

import warnings
from collections import Counter, deque
from collections.abc import Iterator
from time import monotonic
from typing import Any

from .._errors import WorkerLost
from .._supervisor import MAX_FAILED_STARTS
from ._board import Phase, Reading
from ._fetch import COLLATING, TOGETHER, Brief, Missing, Skips, Task
from ._pool import Pool, Worker
from ._progress import Bookmark, Progress
from ._worker import Answer

# A worker may be killed for reasons of its own, but hardly this often at the same place.
_MAX_CRASHES = 3

_CHECK_INTERVAL_SECONDS = 0.05


class WorkerCrashed(WorkerLost, RuntimeError):
    """Workers keep dying at the same place. torch's loader raises a `RuntimeError` too."""


class TimedOut(TimeoutError, RuntimeError):
    """A batch took longer than `timeout`. torch's loader raises a `RuntimeError` too."""


class Verdict:
    """An answer's value when the trainer has given up on its task."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Schedule:
    def __init__(
        self,
        pool: Pool,
        progress: Progress,
        brief: Brief,
        order: Iterator[tuple[int, Any]] | None,
        *,
        prefetch_factor: int,
        in_order: bool,
        timeout: float,
    ) -> None:
        self._pool, self._recipe, self._order = pool, pool.recipe, order
        self._progress, self._brief = progress, brief
        self._in_order, self._timeout = in_order, timeout
        self._window = prefetch_factor * pool.recipe.num_workers
        # By position: the tasks that have not been delivered, and the answers that wait to be.
        self._tasks: dict[int, Task] = {}
        self._answers: dict[int, Answer] = {}
        self._unsent: deque[Task] = deque()
        self._skips: dict[int, Skips] = {}
        self._crashes: Counter[tuple[int, int]] = Counter()
        self._lost: dict[int, Verdict | Missing] = {}
        """By lane, the answer to the next task of a stream that cannot go on."""
        self._has_warned = False
        self._waiting_since = self._next_check = monotonic()
        lanes = list(enumerate(progress.bookmarks))
        turns = [(lane, start.batches + n) for lane, start in lanes for n in range(prefetch_factor)]
        for position in sorted(lane + turn * len(lanes) for lane, turn in turns):
            self._add_task(position)
        self._send_tasks()

    def next(self) -> Answer | None:
        """The next answer, or `None` at the end of the epoch."""
        self._waiting_since = monotonic()
        while self._tasks:
            if monotonic() >= self._next_check:
                self._check_workers()
            position = next(iter(self._tasks if self._in_order else self._answers), None)
            if position in self._answers:
                return self._deliver(position)
            self._send_tasks()
            # Later batches are taken too, and copied if need be, so they leave room for this one.
            if not self._receive(_CHECK_INTERVAL_SECONDS):
                self._check_workers()
                self._check_timeout()
        return None

    def _add_task(self, position: int) -> None:
        """Add a stream's task for `position`, or the sampler's next."""
        drawn = (position, None) if self._order is None else next(self._order, None)
        if drawn is not None:
            task = self._tasks[drawn[0]] = Task(self._pool.run, self._brief, *drawn)
            self._enqueue(task)

    def _enqueue(self, task: Task) -> None:
        if self._lost and (lane := task.position % self._recipe.lanes) in self._lost:
            self._answers[task.position] = Answer(task.run, task.position, self._lost[lane], [], {})
            self._lost[lane] = Missing.EXHAUSTED
        else:
            self._unsent.append(task)

    def _send_tasks(self) -> None:
        while self._unsent and self._pool.offer(self._unsent[0]):
            self._unsent.popleft()

    def _receive(self, timeout: float) -> bool:
        answer = self._pool.receive(timeout)
        if answer is not None and answer.position in self._tasks:
            self._answers.setdefault(answer.position, answer)
        return answer is not None

    def _deliver(self, position: int) -> Answer:
        if self._answers[position].is_unsharded and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"the iterable dataset {type(self._recipe.dataset).__name__} is not sharded: it "
                f"has not looked at get_worker_info(), so each of the {self._recipe.lanes} workers "
                "may yield the same samples; split it by the worker's id, or use one worker",
                UserWarning,
                stacklevel=5,
            )
        answer = self._answers.pop(position)
        del self._tasks[position]
        answer.skips.extend(self._skips.pop(position, ()))
        if answer.value is not Missing.EXHAUSTED:
            self._add_task(position + self._window)
            self._send_tasks()
        return answer

    def _check_workers(self) -> None:
        for worker in self._pool.workers:
            reading = worker.board.read()
            if not worker.child.process.is_alive():
                self._heal(worker, worker.board.read(), hung=False)
            elif self._is_given_up(reading):
                worker.child.kill()
                self._heal(worker, reading, hung=True)
        self._next_check = monotonic() + _CHECK_INTERVAL_SECONDS

    def _is_given_up(self, reading: Reading) -> bool:
        is_stale = reading.phase == Phase.LOADING and reading.run != self._pool.run
        may_go_on = is_stale or self._recipe.skips_errors
        return may_go_on and self._timeout > 0 and reading.is_stuck(self._timeout)

    def _check_timeout(self) -> None:
        waited = monotonic() - self._waiting_since
        if self._recipe.skips_errors or not 0 < self._timeout < waited:
            return
        readings = [worker.board.read() for worker in self._pool.workers]
        steps = {reading.position_in(self._pool.run): reading.step for reading in readings}
        late = next((task for at, task in self._tasks.items() if at in steps), None)
        where = f"in {self._recipe.describe(late, steps[late.position])}" if late else None
        raise self._timed_out(where or "waiting for a worker to be ready")

    def _timed_out(self, where: str) -> TimedOut:
        return TimedOut(f"DataLoader timed out after {self._timeout} seconds {where}")

    def _heal(self, worker: Worker, last: Reading, hung: bool) -> None:
        """Replace a dead worker, and hand out again whatever it may have taken."""
        failed_starts = self._pool.supervisor.failed_starts(worker.number)
        if failed_starts and hung:
            raise self._timed_out(f"in worker_init_fn({worker.number})")
        if failed_starts >= MAX_FAILED_STARTS:
            raise WorkerCrashed(
                f"DataLoader worker {worker.number} {worker.child.fate()} while it was starting, "
                f"{failed_starts} times in a row; see what it printed, and check worker_init_fn"
            )

        # A task is queued, then on a board, then answered. Looking in that order misses none,
        # and one that is done twice is still delivered once.
        pool, lanes = self._pool, self._recipe.lanes
        lane = worker.number % lanes
        pool.withdraw(lane)
        others = [other.board.read() for other in pool.workers if other is not worker]
        in_hand = {reading.position_in(pool.run) for reading in others}
        while self._receive(0):
            pass
        position, start = last.position_in(pool.run), self._latest_bookmark(worker.number)
        fate = None if hung else worker.child.fate()
        task = None if position is None or position in self._answers else self._tasks.get(position)
        has_begun = last.run == pool.run and last.is_unsaved and not start.is_exhausted
        if (has_begun or start.is_unsaved) and not self._recipe.replays:
            self._lost.setdefault(lane, Verdict(self._stream_lost(worker, task, last.step, fate)))
        elif task:
            self._blame(task, last.step, fate)

        self._unsent = deque(task for task in self._unsent if task.position % lanes != lane)
        for at, task in self._tasks.items():
            if at % lanes == lane and at not in self._answers and at not in in_hand:
                self._enqueue(task)
        pool.replace(worker, start)
        self._send_tasks()
        self._waiting_since = monotonic()

    def _latest_bookmark(self, number: int) -> Bookmark:
        """Where a worker stood after the last of its batches that has arrived."""
        bookmarks = self._progress.bookmarks
        bookmark = bookmarks[number]
        for position in sorted(self._answers):
            if position % len(bookmarks) == number:
                bookmark = bookmark._replace(**self._answers[position].changes)
        return bookmark

    def _stream_lost(
        self, worker: Worker, task: Task | None, step: int, fate: str | None
    ) -> Exception:
        where = f"in {self._recipe.describe(task, step)}" if task else "between two batches"
        if fate is None:
            return self._timed_out(where)
        return WorkerCrashed(
            f"DataLoader worker {worker.number} {fate} {where}, and no other can take over, as "
            f"{type(self._recipe.dataset).__name__} has no state; give it state_dict and "
            "load_state_dict, or pass replay=True if it yields the same samples each time"
        )

    def _blame(self, task: Task, step: int, fate: str | None) -> None:
        """Decide what becomes of a task whose worker met this fate, or hung."""
        recipe, position = self._recipe, task.position
        self._crashes[position, step] += 1
        if step == TOGETHER and not task.probe:
            self._tasks[position] = task._replace(probe=True)
            return
        if fate and self._crashes[position, step] < _MAX_CRASHES:
            return

        where = f"in {'collating ' * (step == COLLATING)}{recipe.describe(task, step)}"
        error: Exception = self._timed_out(where)
        if fate:
            error = WorkerCrashed(f"a DataLoader worker {fate} {where}, {_MAX_CRASHES} times over")
        if recipe.is_iterable:
            # A stream has no way around a sample.
            self._lost[position % recipe.lanes] = Verdict(error)
        elif recipe.skips_errors and step >= 0:
            self._tasks[position] = task._replace(avoid=(*task.avoid, step))
            self._skips.setdefault(position, []).append((recipe.index_at(task, step), str(error)))
        else:
            self._answers[position] = Answer(task.run, position, Verdict(error), [], {})
