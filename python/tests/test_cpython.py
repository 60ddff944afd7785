"""CPython's own tests of multiprocessing's queues and connections, run on ours."""

import pytest
from support import DEADLINE

SUITE = """
    import multiprocessing, sys, unittest, cpython_runner
    from test import _test_multiprocessing as cpython
    import brokerd

    multiprocessing.Queue, multiprocessing.JoinableQueue = brokerd.Queue, brokerd.JoinableQueue

    class Ours(cpython._TestQueue, cpython.ProcessesMixin, unittest.TestCase):
        Queue, JoinableQueue = brokerd.Queue, brokerd.JoinableQueue

        # These are about the feeder thread, which swallows the errors that our `put` raises.
        test_queue_feeder_donot_stop_onexc = test_queue_feeder_on_queue_feeder_error = None

    if __name__ == "__main__":
        multiprocessing.set_start_method(sys.argv.pop(), force=True)
        cpython_runner.run(cpython_runner.load(sys.modules[__name__]))
"""


@pytest.mark.usefixtures("daemon")
def test_cpythons_queue_tests_pass(python_with_tests, context, programs):
    suite = programs.start(SUITE, context.get_start_method(), python=python_with_tests)
    output, report = suite.communicate(timeout=DEADLINE)
    passed, count = output.split() or (None, 0)
    assert passed == "True" and int(count) >= 8, report


CONNECTIONS = """
    import multiprocessing, sys, unittest, cpython_runner
    from test import _test_multiprocessing as cpython
    import brokerd.multiprocessing as ours

    multiprocessing.Pipe, multiprocessing.SimpleQueue = ours.Pipe, ours.SimpleQueue
    multiprocessing.Manager = ours.Manager

    class Pipes(cpython.ProcessesMixin, unittest.TestCase):
        Pipe, connection = staticmethod(ours.Pipe), ours.connection

    class Connection(cpython._TestConnection, Pipes): ...
    class Poll(cpython._TestPoll, Pipes): ...
    class Pickling(cpython._TestPicklingConnections, Pipes): ...
    class Signals(cpython.TestIgnoreEINTR):
        # This signals a child that it expects to be stuck in one large send. Ours does not wait
        # for the reader, and only a fork server reaps the child before the signal comes.
        if sys.argv[-1] == "forkserver":
            test_ignore = None

    class SimpleQueue(cpython.TestSimpleQueue): ...
    class ManagerQueue(cpython._TestQueue, cpython.ManagerMixin, unittest.TestCase):
        # These skip themselves, or make no use of the manager.
        test_queue_feeder_donot_stop_onexc = test_queue_feeder_on_queue_feeder_error = None
        test_no_import_lock_contention = test_closed_queue_put_get_exceptions = None

    class Wait(cpython.TestWait):
        # These sleep for seconds and check how long that took, or use no pipe.
        test_wait_timeout = test_wait_integer = test_wait_socket = test_wait_socket_slow = None

    if __name__ == "__main__":
        multiprocessing.set_start_method(sys.argv.pop(), force=True)
        cpython_runner.run(cpython_runner.load(sys.modules[__name__]))
"""


@pytest.mark.usefixtures("daemon")
def test_cpythons_connection_tests_pass(python_with_tests, programs):
    # They mostly sleep, so the three run side by side.
    methods = ["fork", "spawn", "forkserver"]
    for suite in [programs.start(CONNECTIONS, it, python=python_with_tests) for it in methods]:
        output, report = suite.communicate(timeout=DEADLINE)
        passed, count = output.split() or (None, 0)
        assert passed == "True" and int(count) >= 25, report
