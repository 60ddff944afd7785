"""A generator of batches keeps only so much for a caller that does not read."""

import brokerd
import pytest
from support import MIB

pytestmark = [pytest.mark.usefixtures("daemon"), pytest.mark.arena("16MiB")]

SERVER = """
    import resource, sys, brokerd, numpy as np

    def rounds(counts):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for number in range(counts[0]):
            for index in range(len(counts)):
                yield index, np.full(int(sys.argv[2]), number, np.int32)
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024)

    async def later(counts):
        for pair in rounds(counts):
            yield pair

    brokerd.serve("rounds", globals()[sys.argv[1]], batch_size=int(sys.argv[3]), batch_delay=60)
"""


@pytest.mark.parametrize(("handler", "idle"), [("rounds", 1), ("later", 1), ("rounds", 8)])
def test_only_the_idle_callers_fail(programs, handler, idle):
    server = programs.start(SERVER, handler, 1 << 16, idle + 1)
    *behind, reader = [brokerd.stream("rounds", 600, handler_wait=60) for _ in range(idle + 1)]
    assert [response[-1] for response in reader] == list(range(600))
    # It yields 150 MiB for each call, and the arena's pages count as its own too.
    assert int(server.stdout.readline()) < 48 * MIB
    for stream in behind:
        got = []
        with pytest.raises(brokerd.BrokerError, match="behind the rest of its batch"):
            for response in stream:
                got.append(response[-1])
        assert got == list(range(len(got)))


@pytest.mark.arena("1MiB")
def test_tiny_responses_are_bounded_too(programs):
    programs.start(SERVER, "rounds", 0, 2)
    idle, reader = [brokerd.stream("rounds", 5000, handler_wait=60) for _ in range(2)]
    assert len(list(reader)) == 5000
    with pytest.raises(brokerd.BrokerError, match="behind the rest of its batch"):
        list(idle)


def test_callers_within_the_bound_lose_nothing_however_often_they_fall_behind(programs):
    programs.start(SERVER, "rounds", 1 << 16, 2)
    for _ in range(6):
        streams = [brokerd.stream("rounds", 20, handler_wait=60) for _ in range(2)]
        for stream in streams:
            assert [response[-1] for response in stream] == list(range(20))
