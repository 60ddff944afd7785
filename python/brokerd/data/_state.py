"""The format of `DataLoader.state_dict`. Every released version of it must go on loading."""

import pickle
import warnings
from dataclasses import dataclass, field
from typing import Any

from . import _plain, _random
from ._progress import Bookmark, Progress, SamplerMark

VERSION = 2

NO_RANK = -1
"""Marks a state that every rank is to take for another's."""

Plain = dict[str, Any]


@dataclass
class Checkpoint:
    """An epoch's progress, and what the epochs after it depend on."""

    identity: Plain
    """What must be the same in a loader that takes up the epoch."""
    progress: Progress
    seed: int | None
    rank: int | None = None
    workers: int | None = None
    # These are as they were when the state was saved, and not as the epoch began.
    randomness: _random.State | None = None
    generators: list[Any] = field(default_factory=list)
    samplers: list[Any] = field(default_factory=list)
    is_on_last_batch: bool = False


def to_plain(checkpoint: Checkpoint) -> Plain:
    progress, mark = checkpoint.progress, checkpoint.progress.sampler_mark
    plain = {
        "version": VERSION,
        "identity": checkpoint.identity,
        "seed": checkpoint.seed,
        "rank": checkpoint.rank,
        "workers": checkpoint.workers,
        "is_on_last_batch": checkpoint.is_on_last_batch,
        "now": {
            "randomness": checkpoint.randomness and _random.to_plain(checkpoint.randomness),
            "generators": checkpoint.generators,
            "samplers": _plain.encode(checkpoint.samplers),
        },
        "ahead": sorted(progress.ahead),
        "generators": list(progress.generators),
        "randomness": list(map(_random.to_plain, progress.randomness)),
        "samplers": _plain.encode(progress.samplers),
        "sampler_mark": mark and _plain.encode(list(mark)),
        "bookmarks": list(map(_bookmark_to_plain, progress.bookmarks)),
    }
    return plain | {name: getattr(progress, name) for name in _PLAIN_FIELDS}


_PLAIN_FIELDS = (
    *("epoch", "lap", "position", "finished", "early", "checksum"),
    *("base_seed", "pipe_seed", "sampler_epochs", "dataset_epochs"),
)


def from_plain(plain: Plain, is_persistent: bool) -> Checkpoint:
    version = plain.get("version")
    if version == 1:
        return _from_version_1(plain, is_persistent)
    if version != VERSION:
        raise ValueError(
            f"the state's version is {version!r} and this loader reads 1 to {VERSION}; give it "
            "what a brokerd DataLoader's state_dict returned, and upgrade brokerd if that was newer"
        )
    now, mark = plain["now"], plain["sampler_mark"]
    progress = Progress(
        **{name: plain[name] for name in _PLAIN_FIELDS},
        **_order_from_plain(plain),
        samplers=_plain.decode(plain["samplers"]),
        sampler_mark=mark and SamplerMark(*_plain.decode(mark)),
        bookmarks=tuple(map(_bookmark_from_plain, plain["bookmarks"])),
    )
    return Checkpoint(
        plain["identity"],
        progress,
        plain["seed"],
        plain["rank"],
        plain["workers"],
        now["randomness"] and _random.from_plain(now["randomness"]),
        now["generators"],
        _plain.decode(now["samplers"]),
        plain["is_on_last_batch"],
    )


def portable(plain: Plain) -> Plain:
    """Without the states that `torch.load` would refuse, and a whole checkpoint with them."""
    if (kind := _plain.foreign_type(plain)) is None:
        return plain
    warnings.warn(
        f"the state of the dataset or sampler holds a {kind.__name__}, which torch.load would "
        "refuse, so a resume will start this epoch again; use numbers, text, arrays and containers",
        stacklevel=2,
    )
    bookmarks = [each | {"saved": None} for each in plain["bookmarks"]]
    without = {"samplers": None, "sampler_mark": None, "bookmarks": bookmarks}
    return plain | without | {"now": plain["now"] | {"samplers": []}}


def _from_version_1(plain: Plain, is_persistent: bool) -> Checkpoint:
    """It gave the end of an epoch as the start of the next."""
    progress = Progress(plain["epoch"], position=plain["position"], **_order_from_plain(plain))
    progress.sampler_epochs = plain["samplers"]
    identity = {name: plain[name] for name in ("batch_size", "sampler", "dataset_size")}
    checkpoint = Checkpoint(identity, progress, plain["seed"])
    if len(progress.generators) == 1 and not is_persistent:
        # The epoch had drawn nothing yet, not even the seed of its new workers.
        checkpoint.generators = progress.generators.pop()
    return checkpoint


def _order_from_plain(plain: Plain) -> Plain:
    return {
        "ahead": set(plain["ahead"]),
        "generators": list(plain["generators"]),
        "randomness": list(map(_random.from_plain, plain["randomness"])),
    }


def _bookmark_to_plain(bookmark: Bookmark) -> Plain:
    # A pickle in the state would get past `torch.load(weights_only=True)`.
    saved = bookmark.saved and _plain.encode(list(pickle.loads(bookmark.saved)))
    return {
        "batches": bookmark.batches,
        "samples": bookmark.samples,
        "is_exhausted": bookmark.is_exhausted,
        "saved": saved,
        "opening": list(map(_random.to_plain, bookmark.opening)),
        "randomness": bookmark.randomness and _random.to_plain(bookmark.randomness),
    }


def _bookmark_from_plain(plain: Plain) -> Bookmark:
    saved = plain["saved"] and pickle.dumps(_plain.decode(plain["saved"]), 5)
    opening = tuple(map(_random.from_plain, plain["opening"]))
    bookmark = Bookmark(plain["batches"], plain["samples"], plain["is_exhausted"], saved, opening)
    return bookmark.with_randomness(plain["randomness"] and _random.from_plain(plain["randomness"]))
