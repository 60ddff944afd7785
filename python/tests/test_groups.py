"""A group outlasts its members, until it or its topic is deleted."""

import brokerd
import brokerd.aio
import pytest
from support import DEADLINE, assert_drains, die


def claim_and_die(topic):
    with topic.subscribe(group="workers").claim(timeout=DEADLINE):
        die()


def test_a_group_keeps_the_claim_and_the_backlog_of_its_only_member(daemon, start):
    topic = brokerd.Topic("events")
    topic.subscribe(group="workers").close()
    topic.publish_many(range(10))
    start(claim_and_die, topic).join(DEADLINE)

    group = topic.subscribe(group="workers")
    assert sorted(group.get(timeout=DEADLINE) for _ in range(10)) == list(range(10))
    assert group.info()["totals"]["retried"] == 1
    topic.publish(bytes(100_000))
    group.delete()
    assert_drains()
    assert topic.subscribe(group="workers").empty()


@pytest.mark.parametrize("kind", [brokerd.Topic, brokerd.aio.Topic])
def test_a_topic_is_purged_and_deleted_with_its_subscriptions(daemon, kind):
    topic = brokerd.Topic("events")
    subscriptions = [topic.subscribe(), topic.subscribe(group="workers")]
    topic.publish_many(range(3))
    assert kind("events").purge() == 6
    kind("events").delete()
    for call in [lambda: topic.publish(3), *(it.get_nowait for it in subscriptions)]:
        with pytest.raises(brokerd.ShutDown):
            call()
