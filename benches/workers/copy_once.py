"""Fills an array and copies it once, in one process: the least work that a `put` can do."""

import numpy as np

from . import payload, timing


def main() -> None:
    source, copy = np.empty((2, timing.job().size), np.uint8)
    timing.rate(lambda sequence: np.copyto(copy, payload.write(source, sequence)))


if __name__ == "__main__":
    main()
