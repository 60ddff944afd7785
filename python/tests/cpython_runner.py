"""Runs tests from CPython's suite, in the programs that test our drop-ins with them."""

import unittest

# These need a sleep or a short timeout to outlast other work, which a busy machine does not grant.
TIMED = (
    "test_async_timeout",
    "test_cancel_futures",
    "test_dont_merge",
    "test_first_",
    "test_killed_child",
    "test_map_timeout",
    "test_release_task_refs",
    "test_ressources_gced",
    "test_terminate",
    "test_timeout",
)


def flatten(suite):
    if isinstance(suite, unittest.TestCase):
        return [suite]
    return [test for part in suite for test in flatten(part)]


def load(module):
    return flatten(unittest.defaultTestLoader.loadTestsFromModule(module))


def run(tests, may_skip=False):
    """Prints whether all have passed, and how many ran. The timed ones get a second try."""
    result = unittest.TextTestRunner().run(unittest.TestSuite(tests))
    count, is_complete = result.testsRun - len(result.skipped), may_skip or not result.skipped
    failed = [(type(it), it.id().rpartition(".")[2]) for it, _ in result.failures + result.errors]
    if failed and all(name.startswith(TIMED) for _, name in failed):
        again = unittest.TestSuite(kind(name) for kind, name in failed)
        result = unittest.TextTestRunner().run(again)
    print(result.wasSuccessful() and is_complete, count)
