"""Every case, in the order of the report."""

from . import calls, daemon, loader, python, rust, tasks

CASES = [*rust.CASES, *daemon.CASES, *python.CASES, *calls.CASES, *tasks.CASES, *loader.CASES]
