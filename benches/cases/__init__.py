"""Every case, in the order of the report."""

from . import (
    bridge,
    calls,
    conditions,
    daemon,
    durable,
    fast,
    loader,
    pipe,
    polling,
    pool,
    python,
    rust,
    soak,
    spill,
    supervision,
    tasks,
)

CASES = [
    *fast.CASES,
    *rust.CASES,
    *daemon.CASES,
    *polling.CASES,
    *supervision.CASES,
    *spill.CASES,
    *bridge.CASES,
    *durable.CASES,
    *python.CASES,
    *conditions.CASES,
    *calls.CASES,
    *tasks.CASES,
    *pool.CASES,
    *pipe.CASES,
    *loader.CASES,
    *soak.CASES,
]
