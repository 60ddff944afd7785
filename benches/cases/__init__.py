"""Every case, in the order of the report."""

from . import calls, daemon, loader, polling, python, rust, tasks

CASES = [
    *rust.CASES,
    *daemon.CASES,
    *polling.CASES,
    *python.CASES,
    *calls.CASES,
    *tasks.CASES,
    *loader.CASES,
]
