"""Starts an epoch of a loader: draws its order and its seeds, and finds or starts its workers."""

import contextlib
from typing import Any

from .. import _children
from . import _datapipes, _datasets, _distributed, _random
from ._epochs import LocalSource, PooledSource, Source
from ._fetch import Brief, Recipe
from ._order import Order
from ._pool import Pool
from ._progress import Bookmark, Progress
from ._samplers import Sampling


def start_epoch(loader: Any, is_rollover: bool) -> Source:
    """Start the next epoch, or take up the one that was loaded.

    A rollover follows a loaded epoch that turned out to have no batch left.
    """
    last = loader._history.progress
    progress, is_restored, is_resumed = loader._history.begin(loader)
    pool = loader._iterator if loader._iterator and loader._iterator.close.alive else None
    if progress is not last:
        # Workers live on if they are there, or were when the state was saved.
        lives_on = pool is not None or (loader.persistent_workers and is_restored)
        if (lives_on or not loader.num_workers) and len(last.bookmarks) == len(progress.bookmarks):
            progress.bookmarks = tuple(each.for_next_epoch() for each in last.bookmarks)
        if lives_on:
            progress.base_seed = last.base_seed
        is_stale = _datasets.copies_are_stale(
            loader.dataset, last.dataset_epochs, progress.dataset_epochs
        )
        if is_stale and progress.base_seed is not None:
            # What this dataset's `set_epoch` has done reaches workers only in a new copy of it.
            # They get a new seed, or generators that are seeded from it would repeat themselves.
            pool = loader._iterator = None
            progress.base_seed = _random.derive(progress.base_seed)[0]

    order, brief = _Draws(loader, progress, is_restored, is_loaded=progress is last).make()
    source: Source
    if loader.num_workers:
        if pool is None:
            context = _children.resolve(loader.multiprocessing_context)
            pool = Pool(_recipe(loader), context, progress.base_seed, progress.bookmarks)
        loader._iterator = pool if loader.persistent_workers else None
        source = PooledSource(pool, progress, brief, order, loader)
    else:
        if _datapipes.is_pipe(loader.dataset):
            _datapipes.shard(loader.dataset, _distributed.place())
        if brief.pipe_seed is not None:
            _datapipes.seed(loader.dataset, brief.pipe_seed)
        start = progress.bookmarks[0] if is_restored or is_rollover else Bookmark()
        source = LocalSource(_recipe(loader), progress, brief, order, start)
    source.rolls_over = is_resumed
    return source


class _Draws:
    """An epoch's order and seeds. Without a `seed`, it makes the very calls that torch makes."""

    def __init__(self, loader: Any, progress: Progress, is_restored: bool, is_loaded: bool) -> None:
        self._loader, self._progress, self._sampling = loader, progress, Sampling(loader)
        self._is_restored = is_restored
        self._were_made = is_loaded and progress.base_seed is not None
        """Whether the epoch had made its draws before its state was saved."""
        self._key: _random.Key | None = None
        if loader.seed is not None:
            lap = ("lap", progress.lap) if progress.lap else ()
            self._key = (loader.seed, progress.epoch, *lap)

    def make(self) -> tuple[Order | None, Brief]:
        progress, key = self._progress, self._key
        # Ranks share the order, which their samplers split, but not the dataset's draws.
        own_key = (*key, "rank", rank) if key and (rank := self._sampling.rank()) else key
        with _random.preserved() if self._were_made else contextlib.nullcontext():
            pipe_seed, base_seed = self._pipe_seed(), progress.base_seed
            if not self._loader.num_workers:
                order, base_seed = self._order(), self._seed(own_key, "workers")
            elif base_seed is None:
                # As it starts workers, torch begins the epoch twice.
                if key is None:
                    iter(self._sampling.batch_indices)
                base_seed = self._seed(own_key, "workers")
                order, _ = self._order(), self._pipe_seed()
            else:
                order = self._order()
            if order:
                order.catch_up()
        if not self._were_made:
            progress.base_seed = base_seed
        if progress.pipe_seed is None:
            progress.pipe_seed = pipe_seed
        return order, Brief(own_key, progress.dataset_epochs, progress.pipe_seed)

    def _seed(self, key: _random.Key | None, purpose: str) -> int:
        if key is not None:
            return _random.derive(*key, purpose)[0]
        if self._were_made and not self._loader._is_indexed:
            # No order is run again that would set the loader's generator right afterwards.
            return 0
        return _random.draw_base_seed(self._loader.generator)

    def _pipe_seed(self) -> int | None:
        if not _datapipes.is_iterable_pipe(self._loader.dataset):
            return None
        return _distributed.from_first_rank(self._seed(self._key, "pipes"))

    def _order(self) -> Order | None:
        if not self._loader._is_indexed:
            return None
        has_states = self._is_restored and bool(self._sampling.states())
        return Order(self._sampling, self._key, self._progress, has_states)


def _recipe(loader: Any) -> Recipe:
    return Recipe(
        dataset=loader.dataset,
        is_iterable=not loader._is_indexed,
        is_batched=loader.batch_sampler is not None,
        batch_size=loader.batch_size or 1,
        drop_last=loader.drop_last,
        collate_fn=loader.collate_fn,
        is_seeded=loader.seed is not None,
        replays=_datasets.is_replayed(loader.dataset, loader.replay),
        skips_errors=loader.on_error == "skip",
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        in_order=loader.in_order,
        is_persistent=loader.persistent_workers,
        place=_distributed.place(),
    )
