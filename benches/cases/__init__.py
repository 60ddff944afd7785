"""Every case, in the order of the report."""

from . import calls, conditions, daemon, loader, polling, python, rust, soak, supervision, tasks

CASES = [
    *rust.CASES,
    *daemon.CASES,
    *polling.CASES,
    *supervision.CASES,
    *python.CASES,
    *conditions.CASES,
    *calls.CASES,
    *tasks.CASES,
    *loader.CASES,
    *soak.CASES,
]
