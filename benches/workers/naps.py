"""What the workers of `machines` run. It is apart, since functions of `__main__` stay local."""

import os
import time

import brokerd


@brokerd.remote
def nap() -> int:
    time.sleep(0.01)
    return os.getpid()
