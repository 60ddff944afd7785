"""Every case, in the order of the report."""

from . import daemon, loader, python, rust

CASES = [*rust.CASES, *daemon.CASES, *python.CASES, *loader.CASES]
