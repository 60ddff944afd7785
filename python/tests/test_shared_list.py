import pickle
import re
from pathlib import Path

import brokerd
import pytest
from brokerd.data import SharedList
from support import DEADLINE, finish


def private_kib():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def add_up(records, results):
    before = private_kib()
    results.put((sum(number for _, number in records), private_kib() - before))


def test_it_is_a_read_only_sequence():
    plain = [{"n": n} for n in range(5)]
    records = SharedList(iter(plain))
    assert (len(records), list(records), records[-1]) == (5, plain, plain[-1])
    assert records[3:0:-2] == plain[3:0:-2] and records.index({"n": 2}) == 2
    assert list(SharedList()) == []
    for index in (5, -6):
        with pytest.raises(IndexError, match=str(index)):
            records[index]
    with pytest.raises(TypeError):
        records[0] = 1


@pytest.fixture(scope="module")
def million():
    return SharedList((f"images/{n}.jpg", n) for n in range(1_000_000))


@pytest.mark.usefixtures("daemon")
def test_a_worker_reads_a_million_records_without_growing(million, context, start):
    results = brokerd.Queue()
    worker = start(add_up, million, results, context=context)
    total, growth = results.get(timeout=DEADLINE)
    finish(worker)
    assert total == sum(range(1_000_000)) and growth < 2048


def test_a_pickle_is_a_reference():
    records = SharedList(range(10_000))
    reference = pickle.dumps(records)
    assert len(reference) < 500 and pickle.loads(reference)[-1] == 9999
    del records
    same_descriptor = SharedList("other")
    with pytest.raises(brokerd.NotFound, match="no longer"):
        pickle.loads(reference)
    assert same_descriptor[0] == "o"
