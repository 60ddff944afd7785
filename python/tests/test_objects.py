"""The object store."""

import asyncio
import pickle
import queue

import brokerd
import numpy as np
import pytest
from support import DEADLINE, MIB, assert_drains, die, finish, in_arena, live_bytes, place_in_arena

pytestmark = pytest.mark.usefixtures("daemon")


@pytest.mark.arena("16MiB")
def test_get_is_a_read_only_view_however_full_the_arena_is():
    ref = brokerd.put({"image": np.arange(12 * MIB, dtype=np.uint8)})
    first, second = (it["image"] for it in brokerd.get([ref, ref]))
    assert in_arena(first) and place_in_arena(first) == place_in_arena(second)
    assert not first.flags.writeable
    with pytest.raises(queue.Full):
        brokerd.put(bytes(8 * MIB), timeout=0.01)
    del ref
    assert first[257] == 1 and live_bytes() >= 12 * MIB
    del first, second
    assert_drains()


def test_values_of_every_kind_come_back_in_order():
    values = [None, b"raw", "text" * 1000, {"a": [1.5]}, range(3)]
    assert brokerd.get([brokerd.put(value) for value in values]) == values
    assert brokerd.get(brokerd.put(lambda x: x + 1))(1) == 2
    assert brokerd.get([]) == []


@pytest.mark.parametrize("wrong", [5, "ref", [1], None])
def test_get_refuses_what_is_no_reference(wrong):
    with pytest.raises(TypeError, match="Ref"):
        brokerd.get(wrong)


def test_a_promise_is_kept_later_or_stands_for_another():
    first, second = brokerd.Promise(), brokerd.Promise()
    with pytest.raises(TimeoutError, match="promised"):
        brokerd.get(first.ref, timeout=0.01)
    first.fulfil(second.ref)
    assert first.ref.info()["alias"] == second.ref.handle
    second.fulfil([1, 2])
    assert brokerd.get(first.ref) == [1, 2]
    with pytest.raises(ValueError, match="already"):
        second.fulfil(3)


def test_a_promise_fails_when_told_to_when_dropped_and_in_a_cycle():
    failed, cyclic = brokerd.Promise(), brokerd.Promise()
    failed.fail(KeyError("gone"))
    with pytest.raises(KeyError, match="gone"):
        brokerd.get(failed.ref)
    with pytest.raises(brokerd.TaskError, match="dropped"):
        brokerd.get(brokerd.Promise().ref)
    with pytest.raises(ValueError, match="cycle"):
        cyclic.fulfil(cyclic.ref)


def promise_and_die(q, go):
    promise = brokerd.Promise()
    q.put([promise.ref, brokerd.put(np.ones(MIB))])
    go.get()
    die()


@pytest.mark.arena("1MiB")
def test_a_value_that_cannot_be_stored_leaves_its_promise_open():
    promise = brokerd.Promise()
    with pytest.raises(brokerd.TooLarge):
        promise.fulfil(bytes(2 << 20))
    promise.fulfil("smaller")
    assert brokerd.get(promise.ref) == "smaller"


def test_a_value_outlives_its_creator_but_a_promise_does_not(start):
    q, go = brokerd.Queue(), brokerd.Queue()
    child = start(promise_and_die, q, go)
    promised, stored = q.get(timeout=DEADLINE)
    go.put(b"")
    with pytest.raises(brokerd.ProducerLost):
        brokerd.get(promised, timeout=DEADLINE)
    child.join()
    assert brokerd.get(stored).sum() == MIB
    del promised, stored
    assert_drains()


def test_wait_divides_the_ready_from_the_pending():
    promise = brokerd.Promise()
    late, one, two = refs = [promise.ref, brokerd.put(1), brokerd.put(2)]
    assert brokerd.wait(refs) == ([one], [late, two])
    assert brokerd.wait(refs, num_returns=3, timeout=0.01) == ([one, two], [late])
    promise.fulfil(0)
    assert brokerd.wait(refs, num_returns=3) == (refs, [])
    assert brokerd.wait([]) == ([], [])
    with pytest.raises(ValueError, match="num_returns"):
        brokerd.wait(refs, num_returns=4)


def test_a_container_holds_what_it_contains_however_deep():
    ref = brokerd.put(np.ones(MIB))
    for _ in range(3000):
        ref = brokerd.put([ref])
    for _ in range(3000):
        [ref] = brokerd.get(ref)
    assert brokerd.get(ref).sum() == MIB
    del ref
    assert_drains()


def test_a_reference_pickled_outside_is_good_only_while_it_is_held():
    ref = brokerd.put(b"first")
    pickled = pickle.dumps(ref)
    assert {pickle.loads(pickled)} == {ref}
    del ref
    others = [brokerd.put(b"other") for _ in range(100)]
    with pytest.raises(brokerd.NotFound, match="stale"):
        pickle.loads(pickled)
    assert len(set(others)) == 100


def read(ref, q):
    q.put((int(brokerd.get(ref).sum()), ref.info()["state"], ref))


def test_a_reference_is_a_process_argument(start, context):
    q, ref = brokerd.Queue(), brokerd.put(np.ones(5000))
    finish(start(read, ref, q, context=context))
    assert q.get() == (5000, "ready", ref)


def test_a_named_object_stays_until_it_is_deleted(programs):
    programs.run("import brokerd, numpy; brokerd.put(numpy.ones(5000), name='ones')")
    assert brokerd.get(brokerd.lookup("ones")).sum() == 5000
    with pytest.raises(ValueError, match="there is an object"):
        brokerd.put(1, name="ones")
    brokerd.put(2, name="ones", replace=True)
    assert brokerd.get(brokerd.lookup("ones")) == 2
    brokerd.delete("ones")
    with pytest.raises(brokerd.NotFound):
        brokerd.lookup("ones")
    assert_drains()


def test_the_asyncio_forms():
    async def main():
        promise, ref = brokerd.Promise(), await brokerd.aio.put("now")
        later = asyncio.create_task(brokerd.aio.get([promise.ref, ref]))
        assert await brokerd.aio.wait([promise.ref, ref]) == ([ref], [promise.ref])
        promise.fulfil("later")
        return await later

    assert asyncio.run(main()) == ["later", "now"]
