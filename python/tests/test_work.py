"""Claims, batches, orders, shutdown and topics."""

import copy
import queue
from concurrent.futures import ThreadPoolExecutor

import brokerd
import numpy as np
import pytest
from support import (
    DEADLINE,
    MIB,
    assert_drains,
    die,
    finish,
    in_arena,
    live_bytes,
    place_in_arena,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("daemon")


def test_a_claim_is_read_only_and_acknowledged_by_its_block():
    q = brokerd.Queue()
    q.put({"large": np.ones(MIB), "small": np.ones(1)})
    with q.claim() as item:
        assert in_arena(item["large"]) and q.info()["in_flight"] == 1
        assert not any(array.flags.writeable for array in item.values())
    q.join(DEADLINE)
    assert item["large"].all()
    del item
    assert_drains()


def test_a_failing_item_becomes_a_dead_letter_and_can_be_requeued():
    q = brokerd.Queue(max_attempts=2)
    q.put("job")
    for _ in range(2):
        with pytest.raises(KeyError), q.claim():
            raise KeyError("no such user")
    (letter,) = q.dead_letters().peek()
    assert letter.item == "job" and "no such user" in letter.headers["brokerd-reason"]
    assert q.requeue() == 1
    assert q.claim().attempt == 1


def test_the_ways_to_settle_a_claim():
    q = brokerd.Queue(name="jobs")
    q.put("job", headers={"user": "ada"})
    q.claim().release()
    claim = q.claim()
    assert (claim.item, claim.attempt, claim.headers) == ("job", 1, {"user": "ada"})
    claim.retry(0.01)
    with pytest.raises(ValueError, match="already been settled"):
        claim.ack()
    assert q.claim().attempt == 2
    claim = q.claim()
    with claim:
        assert claim.attempt == 3
        claim.reject("hopeless")
    assert brokerd.Queue(name="jobs.dead").get_nowait() == "job"


def test_a_deadline_can_be_extended_and_refuses_a_late_ack():
    q = brokerd.Queue()
    q.put("job")
    late = q.claim(deadline=DEADLINE)
    late.extend(0.01)
    with q.claim(DEADLINE) as item, pytest.raises(brokerd.ClaimExpired):
        late.ack()
    assert item == late.item == "job"


def test_a_killed_workers_claim_goes_to_another(start):
    q = brokerd.Queue()
    q.put("job")
    start(lambda: (q.claim(), die())).join()
    assert q.claim(DEADLINE).attempt == 2


def test_batches():
    q = brokerd.Queue()
    q.put_many(number for number in range(10))
    assert q.get_many(3) == [0, 1, 2]
    with pytest.raises(queue.Empty):
        q.get_many(8, timeout=0.01, exact=True)
    claims = q.claim_many(2, exact=True)
    assert [claim.item for claim in claims] == [3, 4]
    for claim in claims:
        claim.ack()
    assert q.get_many(100, linger=0.01) == [5, 6, 7, 8, 9]
    q.put_many([b"raw", np.ones(MIB)])
    q.shutdown()
    with pytest.raises(brokerd.ShortBatch):
        q.get_many(3, exact=True)
    assert len(q.get_many(3, exact=True, allow_short=True)) == 2
    with pytest.raises(ValueError, match="count"):
        q.get_many(0)


def test_a_batch_may_exceed_the_bound(start):
    q = brokerd.Queue(2)
    producer = start(q.put_many, range(10))
    assert q.get_many(10, exact=True) == list(range(10))
    finish(producer)
    with pytest.raises(queue.Full) as full:
        q.put_many("abc", timeout=0.01)
    assert full.value.count == q.qsize() == 2


def test_orders():
    q = brokerd.Queue(order="priority")
    for item, priority in [("b", 2), ("c", 2), ("a", -1)]:
        q.put(item, priority=priority)
    assert q.get_many(3) == ["a", "b", "c"]

    def shuffled(seed):
        q = brokerd.Queue(order="shuffle", seed=seed, min_after_dequeue=5)
        q.put_many(range(50))
        q.shutdown()
        return list(q)

    assert shuffled(1) == shuffled(1) != shuffled(2)
    assert sorted(shuffled(1)) == list(range(50))


def test_delay_time_to_live_and_dropping():
    q = brokerd.Queue()
    q.put("hidden", delay=DEADLINE)
    q.put("expires", ttl=0.001)
    wait_until(lambda: q.info()["totals"]["expired"] == 1)
    q.put("soon", delay=0.01)
    assert (q.get(), q.qsize(), q.purge()) == ("soon", 1, 1)

    latest = brokerd.Queue(2, when_full="drop_oldest")
    for number in range(5):
        latest.put(number)
    assert latest.get_many(5) == [3, 4]
    with pytest.raises(TypeError, match="headers"):
        q.put(1, headers={"number": 1})


def test_shutdown_drains_and_wakes():
    q = brokerd.Queue()
    with ThreadPoolExecutor(1) as pool:
        consumer = pool.submit(list, q)
        q.put_many([None, np.int8(1), 2])
        q.shutdown()
        assert consumer.result() == [None, 1, 2]
    for call in [q.get, lambda: q.put(1)]:
        with pytest.raises(getattr(queue, "ShutDown", brokerd.ShutDown)):
            call()

    q = brokerd.Queue()
    q.put(bytes(MIB))
    q.shutdown(immediate=True)
    assert list(q) == []
    assert_drains()


def test_epochs_end_for_each_consumer():
    q = brokerd.Queue()
    other = copy.copy(q)
    with q.producer() as producer:
        q.put(1)
        producer.end_epoch()
        q.put(2)
        q.end_epoch()
        q.put(3)
    assert list(q.epoch()) == [1]
    with pytest.raises(brokerd.EpochEnd):
        other.claim()
    with other.claim() as item:
        assert item == 2
    assert list(q) == [3]


@pytest.mark.parametrize("end, reason", [(die, None), (lambda: 1 / 0, "ZeroDivisionError")])
def test_a_lost_producer_is_not_a_clean_end(end, reason, start):
    q = brokerd.Queue()

    def produce():
        with q.producer():
            q.put(1)
            end()

    start(produce).join()
    items = iter(q)
    assert next(items) == 1
    with pytest.raises(brokerd.ProducerLost, match=reason):
        next(items)


def test_waiting_on_several_queues():
    first, second = brokerd.Queue(), brokerd.Queue()
    with pytest.raises(queue.Empty):
        brokerd.get_any([first, second], timeout=0.01)
    first.put_many("aaa")
    second.put("b")
    got = {brokerd.get_any([first, second]) for _ in range(2)}
    assert got == {(first, "a"), (second, "b")}
    with pytest.raises(ValueError, match="at least one"):
        brokerd.get_any([])


def test_subscribers_read_one_payload():
    topic = brokerd.Topic("frames")
    subscriptions = [topic.subscribe() for _ in range(4)]
    with topic.loan(4 * MIB, np.uint8) as frame:
        frame[:] = 9
    frames = [subscription.get() for subscription in subscriptions]
    assert in_arena(frame) and set(map(place_in_arena, frames)) == {place_in_arena(frame)}
    assert all(got[-1] == 9 and not got.flags.writeable for got in frames)
    assert live_bytes() < 5 * MIB


def test_each_subscription_has_its_policy_and_a_group_shares():
    topic = brokerd.Topic("events")
    latest = topic.subscribe(1, when_full="drop_oldest")
    workers = [topic.subscribe(group="workers") for _ in range(2)]
    with topic.subscribe(1):
        topic.publish(0)
        with pytest.raises(queue.Full):
            topic.publish(1, timeout=0.01)
    copy.deepcopy(topic).publish_many([1, 2, 3], timeout=DEADLINE)
    assert latest.get_many(9) == [3]
    assert [workers[number % 2].get() for number in range(4)] == [0, 1, 2, 3]
