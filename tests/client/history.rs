//! A topic's history.

use crate::kit::*;

fn rest(queue: &Queue) -> Vec<u8> {
    backlog(queue).map(|message| message[0]).collect()
}

#[test]
fn a_late_subscriber_gets_the_last_messages_and_then_the_new_ones() {
    let daemon = Daemon::start();
    let publisher = daemon.client();
    publisher
        .topic_with_history("t", 3)
        .unwrap()
        .publish_many((0..10).map(|it| [it; LARGE]))
        .unwrap();
    drop(publisher);
    let client = daemon.client();
    let (topic, stored) = (client.topic("t").unwrap(), client.status().unwrap().objects);
    let [all, group] =
        [topic.subscribe(&Settings::new()), topic.subscribe_group("g", &Settings::new())]
            .map(Result::unwrap);
    let bounded = topic.subscribe(&Settings::new().max_items(2)).unwrap();
    assert!(client.status().unwrap().objects <= stored);
    assert_eq!(rest(&bounded), [8, 9]);
    topic.publish([10]).unwrap();
    topic.subscribe_group("g", &Settings::new()).unwrap();
    assert_eq!([rest(&all), rest(&group)], [[7, 8, 9, 10]; 2]);
    assert_eq!((topic.info().unwrap().subscribers, topic.info().unwrap().history), (3, 3));

    fails(Conflict, client.topic_with_history("t", 4));
    fails(Limit, client.topic_with_history("other", 1 << 20));
    topic.purge().unwrap();
    assert!(topic.subscribe(&Settings::new()).unwrap().is_empty().unwrap());
    topic.delete().unwrap();
    daemon.assert_drains();
}
