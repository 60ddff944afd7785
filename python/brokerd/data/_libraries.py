"""What a process does to its libraries before it loads data."""

import os
import sys


def limit_torch_to_one_thread() -> None:
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    else:
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"


def reseed() -> None:
    """Forks would all draw the same numbers. Python's own generator is reseeded already."""
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
