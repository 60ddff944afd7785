"""Which modules a thread is in the middle of importing."""

import importlib._bootstrap


def modules_of(thread: int) -> set[str]:
    # Only the import system's own locks say this without a look at the thread's frames.
    locks = vars(importlib._bootstrap)["_module_locks"].copy()
    return {name for name, lock in locks.items() if getattr(lock(), "owner", None) == thread}
