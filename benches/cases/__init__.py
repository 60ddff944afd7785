"""Every case, in the order of the report."""

from . import daemon, python, rust

CASES = [*rust.CASES, *daemon.CASES, *python.CASES]
