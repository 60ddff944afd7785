"""A blocked matrix product as a graph of tasks, checked against NumPy.

Run it with `python examples/matrix_product.py`. Each block is stored once, and every task that
needs it reads those same bytes.
"""

from typing import Any

import brokerd
import numpy as np

SIZE, BLOCK = 1000, 256

Blocks = list[list[brokerd.Ref[Any]]]


@brokerd.remote
def multiply(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left @ right


@brokerd.remote
def add(*terms: np.ndarray) -> np.ndarray:
    return np.sum(terms, axis=0)


def scatter(matrix: np.ndarray) -> Blocks:
    rows, columns = (range(0, length, BLOCK) for length in matrix.shape)
    return [[brokerd.put(matrix[i : i + BLOCK, j : j + BLOCK]) for j in columns] for i in rows]


def product(left: Blocks, right: Blocks) -> Blocks:
    """Returns at once: each sum runs when its products are ready, and they are freed after it."""
    columns = list(zip(*right, strict=True))
    return [[add.remote(*map(multiply.remote, row, column)) for column in columns] for row in left]


def main() -> None:
    a, b = np.random.default_rng(0).standard_normal((2, SIZE, SIZE))
    with brokerd.Workers(2):
        result = np.block([brokerd.get(row) for row in product(scatter(a), scatter(b))])
    np.testing.assert_allclose(result, a @ b, atol=1e-9)
    print(f"The {SIZE} x {SIZE} product agrees with NumPy.")


if __name__ == "__main__":
    main()
