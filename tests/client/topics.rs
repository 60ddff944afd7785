//! Topics, subscriptions and groups.

use brokerd_client::Topic;

use crate::kit::*;

on_both_transports!(
    each_subscriber_gets_what_is_published_after_it_came,
    subscribers_share_one_copy_that_none_can_change,
    each_subscriber_has_its_own_bound_and_policy,
    a_subscriber_that_leaves_unblocks_the_publisher,
    a_group_shares_the_work,
    a_group_keeps_its_claims_and_backlog_until_it_is_deleted,
    deleting_a_topic_ends_its_subscriptions_and_frees_its_name,
    a_retry_reaches_only_its_own_subscription,
);

fn topic(daemon: &Daemon) -> Topic {
    daemon.client().topic("t").unwrap()
}

fn subscribe(daemon: &Daemon, settings: Settings) -> Queue {
    topic(daemon).subscribe(&settings).unwrap()
}

fn publish(topic: &Topic, numbers: std::ops::Range<u32>) {
    numbers.for_each(|number| topic.publish(item(number)).unwrap());
}

fn each_subscriber_gets_what_is_published_after_it_came(daemon: &Daemon) {
    let (topic, namesake) = (topic(daemon), daemon.client().queue("t").unwrap());
    publish(&topic, 0..50);
    daemon.assert_drains();
    let early = subscribe(daemon, Settings::new());
    publish(&topic, 50..100);
    let late = subscribe(daemon, Settings::new());
    topic.publish_many((100..150).map(item)).unwrap();
    assert_eq!((drain(&early), drain(&late)), (range(50..150), range(100..150)));
    assert_eq!((topic.info().unwrap().subscribers, namesake.len().unwrap()), (2, 0));
}

fn subscribers_share_one_copy_that_none_can_change(daemon: &Daemon) {
    const FRAME: usize = 16 << 20;
    let (topic, subscribers) =
        (topic(daemon), [(); 8].map(|()| subscribe(daemon, Settings::new())));
    let mut loan = topic.loan(FRAME).unwrap();
    loan.fill(7);
    loan.send().unwrap();
    let mut frames = subscribers.each_ref().map(|queue| queue.get().unwrap());
    let arena = daemon.client().status().unwrap().arena;
    assert_eq!(arena.live_bytes, FRAME as u64);
    assert!(arena.resident_bytes < 2 * FRAME as u64);
    frames[7].make_mut().fill(0);
    let expected = vec![7; FRAME];
    assert!(frames[..7].iter().all(|frame| frame.is_in_arena() && **frame == expected));
}

fn each_subscriber_has_its_own_bound_and_policy(daemon: &Daemon) {
    let bounded =
        |items, policy| subscribe(daemon, Settings::new().max_items(items).when_full(policy));
    let (newest, oldest) = (bounded(3, WhenFull::DropOldest), bounded(3, WhenFull::Refuse));
    let (topic, blocking) = (topic(daemon), bounded(20, WhenFull::Block));
    publish(&topic, 0..20);
    fails(Full, topic.publish_timeout(item(24), BRIEF));
    assert_eq!(drain(&blocking), range(0..20));
    assert_eq!((drain(&newest), drain(&oldest)), (range(17..20), range(0..3)));
    assert_eq!([newest, oldest].map(|queue| queue.info().unwrap().totals.dropped), [17, 17]);
}

fn a_subscriber_that_leaves_unblocks_the_publisher(daemon: &Daemon) {
    let (topic, steady) = (topic(daemon), subscribe(daemon, Settings::new().max_items(4)));
    let stuck = subscribe(daemon, Settings::new().max_items(2));
    thread::scope(|scope| {
        scope.spawn(|| publish(&topic, 0..200));
        wait_until("the publisher waits", || topic.info().unwrap().waiting_producers == 1);
        drop(stuck);
        (0..200).for_each(|next| assert_eq!(number(steady.get().unwrap()), next));
    });
    assert_eq!(topic.info().unwrap().subscribers, 1);
}

fn a_group_shares_the_work(daemon: &Daemon) {
    let join = |group, settings| topic(daemon).subscribe_group(group, &settings);
    let [first, second, other] = ["a", "a", "b"].map(|group| join(group, Settings::new()).unwrap());
    mentions(fails(Conflict, join("a", Settings::new().max_items(1))), &["max_items"]);
    fails(Invalid, join("", Settings::new()));
    publish(&topic(daemon), 0..20);
    for next in (0..10).step_by(2) {
        assert_eq!(numbers([first.get().unwrap(), second.get().unwrap()]), [next, next + 1]);
    }
    drop(first);
    assert_eq!((drain(&second), drain(&other)), (range(10..20), range(0..20)));
    [second, other].into_iter().for_each(|group| group.delete().unwrap());
}

fn a_group_keeps_its_claims_and_backlog_until_it_is_deleted(daemon: &Daemon) {
    let join = || topic(daemon).subscribe_group("g", &Settings::new()).unwrap();
    let (observer, member) = (daemon.client(), join());
    publish(&topic(daemon), 0..5);
    let claim = member.claim().unwrap();
    member.client().close();
    drop((claim, member));
    wait_until("nobody holds the group", || observer.status().unwrap().clients == 1);
    publish(&topic(daemon), 5..10);
    assert_eq!(join().peek(1).unwrap()[0].attempt(), 2);
    assert_eq!(drain(&join()), range(0..10));

    publish(&topic(daemon), 10..20);
    join().delete().unwrap();
    wait_until("the group and its topic are gone", || observer.queues().unwrap().is_empty());
    daemon.assert_drains();
}

fn deleting_a_topic_ends_its_subscriptions_and_frees_its_name(daemon: &Daemon) {
    let (old, subscription) = (topic(daemon), subscribe(daemon, Settings::new()));
    drop(old.subscribe_group("g", &Settings::new()).unwrap());
    publish(&old, 0..3);
    assert_eq!(old.purge().unwrap(), 6);
    publish(&old, 3..6);
    topic(daemon).delete().unwrap();
    fails(ShutDown, subscription.try_get());
    fails(ShutDown, old.publish(item(6)));
    fails(ShutDown, old.subscribe(&Settings::new()));

    let group = topic(daemon).subscribe_group("g", &Settings::new()).unwrap();
    drop((old, subscription));
    wait_until("the old ones are gone", || group.client().queues().unwrap().len() == 2);
    publish(&topic(daemon), 7..8);
    assert_eq!(drain(&group), [7]);
    topic(daemon).delete().unwrap();
}

fn a_retry_reaches_only_its_own_subscription(daemon: &Daemon) {
    let [failing, working] = [(); 2].map(|()| subscribe(daemon, Settings::new().max_attempts(2)));
    publish(&topic(daemon), 4..5);
    (0..2).for_each(|_| failing.try_claim().unwrap().retry().unwrap());
    assert_eq!(drain(&failing.dead_letters().unwrap()), [4]);
    let message = working.try_get().unwrap();
    assert_eq!((message.attempt(), message.headers().count()), (1, 0));
    fails(Empty, working.try_get());
}
