"""Decides which bytes of a storage travel, so that its views stay small and still overlap.

Everything here is counted in bytes, and no stride is negative.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# A broadcast up to this size is written out: that costs little, and each element can be written.
_SMALL_BROADCAST = 64 << 10

# Views with more distinct strides than this are not worth the search for a grid.
_MAX_GRID = 8


class View(NamedTuple):
    offset: int
    shape: Sequence[int]
    strides: Sequence[int]
    itemsize: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def steps(self) -> list[tuple[int, int]]:
        """The stride and length of each dimension that has several elements, innermost first."""
        return sorted(step for step in zip(self.strides, self.shape, strict=True) if step[1] > 1)

    @property
    def end(self) -> int:
        reach = sum(stride * (length - 1) for stride, length in self.steps)
        return self.offset + reach + self.itemsize

    def may_overlap_itself(self) -> bool:
        reach = self.itemsize
        for stride, length in self.steps:
            if stride < reach:
                return True
            reach += stride * (length - 1)
        return False


# A view's offset and strides on arrival.
Layout = tuple[int, Sequence[int]]

# Descending strides that end in 1. They give each byte coordinates, as rows and columns do.
Grid = list[int]

# For each stride of a grid, the coordinates that something covers.
Box = list[range]


def arrange(views: list[View], limit: int) -> tuple[list[View], list[Layout]]:
    """The pieces to send, one after another, and where each of `views` then lies in them.

    No view is empty, and no piece reaches past `limit`, which is the size of the storage.
    """
    if len(views) == 1 and _can_gather(views[0]):
        piece, strides = _gather(views[0])
        return [piece], [(0, strides)]

    pieces: list[View] = []
    layouts: dict[int, Layout] = {}
    sent = 0
    for grid, boxes in _groups(views, limit):
        if len(boxes) == 1 and grid is None:
            [index] = boxes
            piece, strides = _gather(views[index])
            layouts[index] = sent, strides
        else:
            grid = grid or [1]
            corner = [min(box[axis].start for box in boxes.values()) for axis in range(len(grid))]
            ends = [max(box[axis].stop for box in boxes.values()) for axis in range(len(grid))]
            shape = [end - start for start, end in zip(corner, ends, strict=True)]
            piece, packed = View(_dot(corner, grid), shape, grid, 1), _row_major(shape, 1)
            for index in boxes:
                view = views[index]
                offset = _dot(_coordinates(view.offset, grid), packed) - _dot(corner, packed)
                strides = [_dot(_coordinates(stride, grid), packed) for stride in view.strides]
                layouts[index] = sent + offset, strides
        pieces.append(piece)
        sent += piece.nbytes
    return pieces, [layouts[index] for index in range(len(views))]


def _can_gather(view: View) -> bool:
    return not view.may_overlap_itself() or (0 in view.strides and view.nbytes <= _SMALL_BROADCAST)


def _gather(view: View) -> tuple[View, list[int]]:
    """The view as a piece of its own, and its strides there."""
    # Going in the order of the strides keeps a layout such as channels-last, and is quickest.
    axes = list(range(len(view.shape)))
    if all(view.strides):
        axes.sort(key=lambda axis: -view.strides[axis])
    shape, strides = [view.shape[axis] for axis in axes], [view.strides[axis] for axis in axes]
    packed = dict(zip(axes, _row_major(shape, view.itemsize), strict=True))
    return View(view.offset, shape, strides, view.itemsize), [packed[axis] for axis in sorted(axes)]


def _groups(views: list[View], limit: int) -> Iterator[tuple[Grid | None, dict[int, Box]]]:
    """Sets of views that have no byte in common with another set. A grid of `None` means gather."""
    unit = max(view.itemsize for view in views)
    # Whole units keep the elements of every type aligned. Only the last span can be cut short.
    spans = {
        index: [range(view.offset // unit * unit, min(-(-view.end // unit) * unit, limit))]
        for index, view in enumerate(views)
    }
    whole = max(span.stop for [span] in spans.values()) - min(view.offset for view in views)
    if whole <= 2 * sum(view.nbytes for view in views if not view.may_overlap_itself()):
        # They cover most of it, as flattened parameters do, so every distance is kept.
        yield [1], spans
        return

    is_mixed = any(view.itemsize != unit for view in views)
    for cluster in _separate(spans, 0):
        members = {index: views[index] for index in cluster}
        if is_mixed:
            yield [1], cluster
        elif len(cluster) == 1 and not any(map(View.may_overlap_itself, members.values())):
            yield None, cluster
        else:
            # The columns of a matrix have overlapping spans, and yet are small and apart.
            grid, boxes = _find_grid(members, limit)
            groups = [boxes]
            for axis in range(len(grid)):
                groups = [part for group in groups for part in _separate(group, axis)]
            yield from ((grid, group) for group in groups)


def _separate(boxes: dict[int, Box], axis: int) -> list[dict[int, Box]]:
    """Split wherever no box crosses along `axis`."""
    groups: list[dict[int, Box]] = []
    stop = 0
    for index, box in sorted(boxes.items(), key=lambda entry: entry[1][axis].start):
        if box[axis].start >= stop:
            groups.append({})
        groups[-1][index] = box
        stop = max(stop, box[axis].stop)
    return groups


def _find_grid(views: dict[int, View], limit: int) -> tuple[Grid, dict[int, Box]]:
    """A grid of the views' strides in which no byte has two places, and their boxes in it."""
    strides = {stride for view in views.values() for stride, _ in view.steps if stride > 1}
    grid = [*sorted(strides, reverse=True), 1] if len(strides) <= _MAX_GRID else [1]
    while True:
        boxes = {index: _box(view, grid) for index, view in views.items()}
        reach = 0
        for axis in reversed(range(len(grid))):
            # Past this, the end of one row would be the start of the next.
            if reach >= grid[axis]:
                break
            reach += grid[axis] * (max(box[axis].stop for box in boxes.values()) - 1)
        else:
            if reach < limit:
                return grid, boxes
        del grid[axis]


def _box(view: View, grid: Grid) -> Box:
    first = _coordinates(view.offset, grid)
    last = [*first[:-1], first[-1] + view.itemsize - 1]
    for stride, length in view.steps:
        for axis, step in enumerate(_coordinates(stride, grid)):
            last[axis] += step * (length - 1)
    return [range(start, end + 1) for start, end in zip(first, last, strict=True)]


def _coordinates(distance: int, grid: Grid) -> list[int]:
    coordinates = []
    for stride in grid:
        count, distance = divmod(distance, stride)
        coordinates.append(count)
    return coordinates


def _row_major(shape: Sequence[int], itemsize: int) -> list[int]:
    return [math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))]


def _dot(coordinates: Sequence[int], strides: Sequence[int]) -> int:
    return sum(count * stride for count, stride in zip(coordinates, strides, strict=True))
