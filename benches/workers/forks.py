"""Runs functions that never return, each in a process of its own."""

import multiprocessing
import os
from collections.abc import Callable, Iterable
from multiprocessing.connection import wait
from typing import NoReturn

# On import, because queues that are made before `run` depend on it.
multiprocessing.set_start_method("fork")


def run(roles: Iterable[Callable[[], object]]) -> NoReturn:
    children = [multiprocessing.Process(target=role) for role in roles]
    for child in children:
        child.start()
    wait([child.sentinel for child in children])
    # A child stops only by failing, and a normal exit would wait for the others.
    os._exit(1)
