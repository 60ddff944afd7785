"""A loader's worker process: takes tasks, and collates their batches into the arena."""

import contextlib
import ctypes
import pickle
import queue
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._errors import Disconnected, ShutDown, TooLarge
from .._failures import Failure
from .._queue import Queue
from .._supervisor import report_ready
from . import _collate, _datapipes, _datasets, _fetch, _info, _random
from ._blame import locate
from ._board import Abandoned, Board, Phase
from ._fetch import COLLATING, Brief, IndexedFetcher, Missing, Recipe, Skips, Task
from ._libraries import limit_torch_to_one_thread
from ._progress import Bookmark, Changes
from ._streams import StreamFetcher
from ._torch import torch

# How long a batch waits for memory before its worker asks whether waiting can help.
_PATIENCE_SECONDS = 0.25
_PIECE_BYTES = 1 << 20

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Answer(NamedTuple):
    run: int
    position: int
    value: Any
    """A batch, a `Missing` or a `Failure`."""
    skips: Skips
    changes: Changes
    is_unsharded: bool = False


class Piece(NamedTuple):
    """A part of the pickle of an answer for which the arena has no room."""

    worker: int
    start: int
    total: int
    data: bytes


def work(
    recipe: Recipe,
    number: int,
    base_seed: int,
    start: Bookmark,
    run: int,
    board: Board,
    tasks: Queue[Any],
    out: Queue[Any],
) -> None:
    """Take over where an earlier worker stood in `run`, and work until the tasks end."""
    fetcher = (
        StreamFetcher(recipe, board, start, run)
        if recipe.is_iterable
        else IndexedFetcher(recipe, board)
    )
    worker = _Worker(recipe, number, fetcher, board, out)
    worker.initialize(base_seed)
    if start.randomness:
        _random.restore(start.randomness)
    report_ready()
    with contextlib.suppress(ShutDown, Disconnected):
        while True:
            board.enter(Phase.IDLE)
            with contextlib.suppress(Abandoned):
                worker.answer(Task(*tasks.get()))


def _keep_freed_memory() -> None:
    """By default glibc returns each batch's samples to the kernel, and faults in the next's."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _fill(stacks: Sequence[_collate.Stack], loan: Any) -> None:
    """No view of the loan outlasts this call, so the trainer gets the block without a copy."""
    for stack, memory in zip(stacks, loan.blanks(), strict=True):
        stack.fill(memory)


class _Worker:
    def __init__(
        self,
        recipe: Recipe,
        number: int,
        fetcher: IndexedFetcher | StreamFetcher,
        board: Board,
        out: Queue[Any],
    ) -> None:
        self._recipe, self._number, self._board, self._out = recipe, number, board, out
        self._fetcher = fetcher
        self._tracker = _random.Tracker() if recipe.keeps_randomness else None
        self._init_failure: Failure | None = None
        self._is_sharded = not recipe.is_iterable or recipe.lanes == 1
        self._run: int | None = None
        self._epochs: list[int | None] | None = None
        self._bookmark: Bookmark | None = None
        """The one that the trainer has been told of in this run."""

    def initialize(self, base_seed: int) -> None:
        recipe, number = self._recipe, self._number
        _keep_freed_memory()
        limit_torch_to_one_thread()
        if torch:
            _collate.keep_torch_out_of_dev_shm()
        _random.seed_worker(base_seed, number)
        self._info = _info.announce(
            id=number,
            num_workers=recipe.num_workers,
            seed=base_seed + number,
            dataset=recipe.dataset,
        )
        self._board.enter(Phase.INITIALIZING)
        try:
            if _datapipes.is_pipe(recipe.dataset):
                share = (recipe.place, number, recipe.num_workers)
                self._is_sharded |= _datapipes.shard(recipe.dataset, *share)
            if recipe.worker_init_fn is not None:
                recipe.worker_init_fn(number)
        except Exception as error:
            self._init_failure = Failure(locate(error, f"in worker_init_fn({number})"))

    def answer(self, task: Task) -> None:
        self._board.begin_task(task.run, task.position, COLLATING)
        answer = Answer(task.run, task.position, self._init_failure, [], {})
        if self._init_failure is None:
            try:
                return self._make_batch(task, answer)
            except Exception as error:
                answer = answer._replace(value=Failure(error))
                self._note_changes(answer)
        self._begin_sending()
        self._out.put(answer)

    def _begin_run(self, run: int, brief: Brief) -> None:
        """Bring a persistent worker's copy of the dataset up to date."""
        self._run, self._bookmark, dataset = run, None, self._recipe.dataset
        # A stream may count its own epochs, if the program names none.
        if brief.dataset_epochs != self._epochs:
            self._epochs = brief.dataset_epochs
            _datasets.set_epochs(_datasets.parts(dataset), self._epochs)
        if brief.pipe_seed is not None:
            _datapipes.seed(dataset, brief.pipe_seed)

    def _note_changes(self, answer: Answer) -> None:
        randomness = self._tracker.capture() if self._tracker else None
        if isinstance(self._fetcher, StreamFetcher):
            bookmark = self._fetcher.bookmark().with_randomness(randomness)
        elif randomness != (self._bookmark and self._bookmark.randomness):
            bookmark = Bookmark().with_randomness(randomness)
        else:
            return
        answer.changes.update(bookmark.changes_since(self._bookmark))
        self._bookmark = bookmark

    def _make_batch(self, task: Task, answer: Answer) -> None:
        recipe = self._recipe
        if task.run != self._run:
            self._begin_run(task.run, task.brief)
        samples = self._fetcher.load(task, answer.skips)
        self._board.begin_step(COLLATING)
        stacks: list[_collate.Stack] = []
        if isinstance(samples, Missing):
            batch = samples
        elif recipe.collate_fn is _collate.default_collate and isinstance(samples, list):
            batch, stacks = _fetch.collate(recipe, task, _collate.plan, samples)
        else:
            batch = _fetch.collate(recipe, task, recipe.collate_fn, samples)

        self._note_changes(answer)
        is_unsharded = not (self._is_sharded or self._info._consulted or batch is Missing.EXHAUSTED)
        answer = answer._replace(value=batch, is_unsharded=is_unsharded)
        try:
            if not self._send(answer, stacks):
                whole = recipe.collate_fn(samples) if stacks else batch
                self._send_in_pieces(answer._replace(value=whole))
        except Exception as error:
            raise locate(error, f"in sending {recipe.describe(task, COLLATING)}")  # noqa: B904

    def _begin_sending(self) -> None:
        # In this order, a trainer that leaves the epoch is either seen here or sees the phase.
        self._board.enter(Phase.SENDING)
        self._board.begin_step(COLLATING)

    def _send(self, answer: Answer, stacks: Sequence[_collate.Stack]) -> bool:
        """False if it is too large, or finds no room once the trainer has taken all it can."""
        while True:
            self._begin_sending()
            try:
                if not stacks:
                    self._out.put(answer, True, _PATIENCE_SECONDS)
                    return True
                loan = self._out._loan(answer, True, _PATIENCE_SECONDS)
            except TooLarge:
                return False
            except queue.Full:
                if self._out.empty():
                    return False
            else:
                _fill(stacks, loan)
                loan.send(False, True, None)
                return True

    def _send_in_pieces(self, answer: Answer) -> None:
        """Slow, but it carries any size, and gets past the batches that hold the memory."""
        data = pickle.dumps(answer, 5)
        budget = self._out._handle().client.status()["arena"]["budget_bytes"]
        size = min(_PIECE_BYTES, budget // 32)
        for start in range(0, len(data), size):
            self._begin_sending()
            self._out.put(Piece(self._number, start, len(data), data[start : start + size]))
