"""CPython's own tests of multiprocessing.Queue, run on ours."""

from pathlib import Path

import brokerd
import pytest
from support import DEADLINE

SUITE = """
    import multiprocessing, sys, unittest
    from test import _test_multiprocessing as cpython
    import brokerd

    multiprocessing.Queue, multiprocessing.JoinableQueue = brokerd.Queue, brokerd.JoinableQueue

    class Ours(cpython._TestQueue, cpython.ProcessesMixin, unittest.TestCase):
        Queue, JoinableQueue = brokerd.Queue, brokerd.JoinableQueue

        # These are about the feeder thread, which swallows the errors that our `put` raises.
        test_queue_feeder_donot_stop_onexc = test_queue_feeder_on_queue_feeder_error = None

    if __name__ == "__main__":
        multiprocessing.set_start_method(sys.argv.pop(), force=True)
        result = unittest.main(exit=False).result
        print(result.wasSuccessful() and not result.skipped, result.testsRun)
"""


@pytest.mark.usefixtures("daemon")
def test_cpythons_queue_tests_pass(python_with_tests, context, programs, tmp_path):
    (tmp_path / "brokerd").symlink_to(Path(brokerd.__file__).parent)
    suite = programs.start(SUITE, context.get_start_method(), python=python_with_tests)
    output, report = suite.communicate(timeout=DEADLINE)
    passed, count = output.split() or (None, 0)
    assert passed == "True" and int(count) >= 8, report
