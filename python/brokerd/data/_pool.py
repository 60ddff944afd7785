"""A loader's workers, and the queues between them and the trainer."""

import contextlib
import os
import pickle
import queue
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any

from .._children import GRACE_SECONDS, Child
from .._errors import BrokerError
from .._queue import Queue
from .._supervisor import Supervisor
from ._board import NO_RUN, Board, Phase
from ._fetch import Recipe, Task
from ._progress import Bookmark
from ._worker import Answer, Piece, work


@dataclass
class Worker:
    number: int
    child: Child
    board: Board


class Pool:
    """Tasks wait on a queue for each worker, or on one for whichever worker is free."""

    def __init__(
        self, recipe: Recipe, context: BaseContext, base_seed: int, starts: Sequence[Bookmark]
    ) -> None:
        self.recipe, self.supervisor, self.base_seed = recipe, Supervisor(context), base_seed
        # torch's workers finish what they were given, which moves their random generators on.
        self._finishes_tasks = recipe.is_persistent and recipe.keeps_randomness and recipe.in_order
        self.run = 0
        self.workers: list[Worker] = []
        self._lanes: list[Queue[Any]] = [Queue() for _ in range(recipe.lanes)]
        self._answers: Queue[Answer | Piece] = Queue()
        self._pieces: dict[int, bytearray] = {}
        queues = [*self._lanes, self._answers]
        self.close = weakref.finalize(
            self, _stop, os.getpid(), self.supervisor, self.workers, queues
        )
        try:
            for number, start in enumerate(starts):
                self.workers.append(self._start(number, start))
        except BaseException:
            self.close()
            raise

    def _start(self, number: int, start: Bookmark) -> Worker:
        board, tasks = Board(self._finishes_tasks), self._lanes[number % len(self._lanes)]
        board.want(self.run)
        arguments = (
            self.recipe,
            number,
            self.base_seed,
            start,
            self.run,
            board,
            tasks,
            self._answers,
        )
        self.supervisor.start(number, f"DataLoader-{number}", work, *arguments)
        return Worker(number, self.supervisor.children[number], board)

    def replace(self, worker: Worker, start: Bookmark) -> None:
        if not (self.recipe.is_seeded or self.recipe.keeps_randomness):
            # The same seed would repeat the draws that the dead worker has made.
            self.base_seed = (self.base_seed + len(self.workers)) % (1 << 63)
        self.workers[worker.number] = self._start(worker.number, start)

    def offer(self, task: Task) -> bool:
        """Never waits, because room in the arena may depend on the trainer's taking answers."""
        try:
            self._lanes[task.position % len(self._lanes)].put(tuple(task), False)
        except queue.Full:
            return False
        return True

    def withdraw(self, lane: int) -> None:
        """Drop the tasks of a lane that no worker has taken."""
        self._lanes[lane].purge()

    def receive(self, timeout: float) -> Answer | None:
        """The next answer of this run, unless nothing comes for `timeout` seconds."""
        while True:
            try:
                message = self._answers.get(True, timeout)
            except queue.Empty:
                return None
            answer = self._assemble(message) if isinstance(message, Piece) else message
            if answer is not None and answer.run == self.run:
                return answer

    def _assemble(self, piece: Piece) -> Answer | None:
        if piece.start == 0:
            self._pieces[piece.worker] = bytearray()
        data = self._pieces.get(piece.worker)
        if data is None or len(data) != piece.start:
            return None
        data += piece.data
        return pickle.loads(self._pieces.pop(piece.worker)) if len(data) == piece.total else None

    def abandon_run(self) -> None:
        """Call off this run's tasks, and free what has been made for it."""
        self.run += 1
        self._pieces.clear()
        for worker in self.workers:
            worker.board.want(self.run)
        for lane in () if self._finishes_tasks else self._lanes:
            lane.purge()
        deadline = time.monotonic() + GRACE_SECONDS
        while any(map(_is_sending, self.workers)) and time.monotonic() < deadline:
            self._answers.purge()
            time.sleep(0.001)
        self._answers.purge()


def _is_sending(worker: Worker) -> bool:
    return worker.board.read().phase == Phase.SENDING and worker.child.process.is_alive()


def _stop(
    owner: int, supervisor: Supervisor, workers: list[Worker], queues: list[Queue[Any]]
) -> None:
    if os.getpid() != owner:
        return
    for worker in workers:
        worker.board.want(NO_RUN)
        if worker.board.read().phase == Phase.STARTING:
            worker.child.kill()
    for each in queues:
        with contextlib.suppress(BrokerError):
            each.shutdown(immediate=True)
        each.close()
    supervisor.stop()
    workers.clear()
