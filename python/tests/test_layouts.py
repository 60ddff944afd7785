"""Random views of one storage keep their bytes and their overlaps."""

import random

import numpy as np
from brokerd._layouts import View, arrange


def addresses(offset, shape, strides, itemsize):
    """Of each byte, in row-major order."""
    return offset + np.indices([*shape, itemsize]).reshape(len(shape) + 1, -1).T @ [*strides, 1]


def random_view(chance, storage):
    array = storage.view(f"u{chance.choice([4] * 8 + [1, 8])}")
    array = array[chance.choice([0, 0, 3]) :]
    width = chance.choice([20, 20, 20, 7])
    array = array[: len(array) // width * width].reshape(-1, width)

    def cut(length):
        start = chance.randrange(length)
        return slice(start, start + chance.choice([1, 3, length]), chance.choice([1, 1, 2, 3]))

    array = array[cut(len(array)), cut(width)]
    if chance.random() < 0.2:
        array = np.lib.stride_tricks.sliding_window_view(array, min(2, len(array)), 0)
    if chance.random() < 0.1:
        array = np.broadcast_to(array, (2, *array.shape))
    array = array.T if chance.random() < 0.3 else array
    return View(array.ctypes.data - storage.ctypes.data, array.shape, array.strides, array.itemsize)


def test_each_byte_arrives_once_and_aligned():
    chance, storage = random.Random(0), np.zeros(2000, np.uint8)
    for _ in range(2000):
        views = [random_view(chance, storage) for _ in range(chance.randint(1, 4))]
        pieces, layouts = arrange(views, len(storage))
        sent = np.concatenate([addresses(*piece) for piece in pieces])
        assert sent.max() < len(storage), views
        if len(views) > 1:
            assert len(np.unique(sent)) == len(sent), views
        for view, (offset, strides) in zip(views, layouts, strict=True):
            assert not any(number % view.itemsize for number in [offset, *strides]), views
            arrived = addresses(offset, view.shape, strides, view.itemsize)
            assert np.array_equal(sent[arrived], addresses(*view)), views
