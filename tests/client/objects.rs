//! Objects and anonymous queues: found by handle, and alive while something holds them.

use brokerd_client::Handle;

use crate::kit::*;

on_both_transports!(
    an_object_lives_while_anyone_holds_it,
    an_object_is_put_without_a_copy_and_never_written,
    a_message_keeps_what_it_contains_alive,
    an_anonymous_queue_goes_with_its_last_holder,
    a_put_that_contains_a_stale_handle_fails,
    handles_of_the_wrong_kind_are_refused,
);

fn an_object_lives_while_anyone_holds_it(daemon: &Daemon) {
    let (writer, reader) = (daemon.client(), daemon.client());
    let mut draft = writer.create_object(LARGE).unwrap();
    draft[..5].copy_from_slice(b"hello");
    draft.truncate(5);
    let object = draft.seal().unwrap();
    let handle = object.handle();

    let view = reader.object(handle).unwrap();
    object.release();
    assert_eq!((&*view, &*writer.object(handle).unwrap()), (&b"hello"[..], &b"hello"[..]));
    drop(view);
    daemon.assert_drains();
    let successor = writer.put_object([0; LARGE]).unwrap();
    assert_ne!(successor.handle(), handle);
    mentions(fails(Stale, reader.object(handle)), &[&handle.to_string()]);
    assert!(reader.object(writer.put_object([]).unwrap().handle()).unwrap().is_empty());
}

fn an_object_is_put_without_a_copy_and_never_written(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue(), daemon.queue());
    let object = producer.client().put_object(item(4)).unwrap();
    (0..50).for_each(|_| producer.put_object(&object).unwrap());
    assert_eq!(producer.client().status().unwrap().arena.live_bytes, LARGE as u64);
    for _ in 0..50 {
        let mut message = consumer.get().unwrap();
        assert_eq!(number(&message), 4);
        message.make_mut().fill(0);
    }
    assert_eq!(number(&object), 4);
    fails(Invalid, consumer.put_object(&object));
}

fn a_message_keeps_what_it_contains_alive(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue(), daemon.queue());
    warm_up(&producer, &consumer, by_get);
    let object = producer.client().put_object(item(4)).unwrap();
    let replies = producer.client().anonymous_queue(&Settings::new()).unwrap();
    replies.put(item(1)).unwrap();
    let handles = [object.handle(), replies.handle()];
    producer.put(Envelope::new().containing(handles[0]).containing(handles[1]).wrap(b"")).unwrap();
    drop((object, replies, producer));

    let (client, holds) = (consumer.client(), consumer.get().unwrap().take_contained());
    assert_eq!(holds.iter().map(|hold| hold.handle()).collect::<Vec<_>>(), handles);
    assert_eq!(number(client.object(handles[0]).unwrap()), 4);
    assert_eq!(drain(&client.queue_by_handle(handles[1]).unwrap()), [1]);
    drop(holds);
    fails(Stale, client.object(handles[0]));
    fails(Stale, client.queue_by_handle(handles[1]));
}

fn an_anonymous_queue_goes_with_its_last_holder(daemon: &Daemon) {
    let (first, second) = (daemon.client(), daemon.client());
    let queue = first.anonymous_queue(&Settings::new()).unwrap();
    let same = second.queue_by_handle(queue.handle()).unwrap();
    warm_up(&queue, &same, by_get);
    fill(&queue, 0..50);
    drop(queue);
    assert_eq!((same.name(), number(same.get().unwrap())), (None, 0));
    drop(same);
    daemon.assert_drains();
    wait_until("the queue has gone", || first.status().unwrap().queues == 0);
}

fn a_put_that_contains_a_stale_handle_fails(daemon: &Daemon) {
    let (producer, consumer) = (daemon.queue(), daemon.queue());
    let stale = producer.client().put_object(b"gone").unwrap().handle();
    warm_up(&producer, &consumer, by_get);
    for payload in [item(1), item(4)] {
        fails(Stale, producer.put(Envelope::new().containing(stale).wrap(payload)));
    }
    fill(&producer, 0..3);
    assert_eq!(drain(&consumer), range(0..3));
}

fn handles_of_the_wrong_kind_are_refused(daemon: &Daemon) {
    let queue = daemon.queue();
    let client = queue.client();
    fails(Invalid, client.object(queue.handle()));
    fails(Invalid, client.queue_by_handle(client.put_object(item(4)).unwrap().handle()));
    for handle in [0, 1 << 40, u64::MAX] {
        fails(Stale, client.object(Handle(handle)));
    }
}

#[test]
fn a_queue_that_only_its_own_message_holds_is_collected() {
    run(false, |daemon| {
        let queue = daemon.client().anonymous_queue(&Settings::new()).unwrap();
        queue.put(Envelope::new().containing(queue.handle()).wrap(item(4))).unwrap();
    });
}
