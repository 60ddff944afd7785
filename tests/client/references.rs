//! Stored values: promises, aliases, containment and names.

use brokerd_client::{Promise, Ref};

use crate::kit::*;

on_both_transports! {
    a_value_outlives_its_creator_and_goes_with_its_last_holder,
    get_many_keeps_order_and_duplicates,
    a_promise_is_kept_later,
    a_promise_that_is_dropped_or_orphaned_fails_its_waiters,
    wait_tells_the_ready_from_the_pending,
    an_alias_may_stand_for_what_is_not_ready,
    a_cycle_of_aliases_is_refused,
    a_container_holds_what_it_contains,
    a_name_holds_its_object,
    a_handle_of_another_kind_is_refused,
}

fn containing(inner: &Ref) -> impl brokerd_client::Outgoing + use<> {
    Envelope::new().containing(inner.handle()).wrap(b"box")
}

fn a_value_outlives_its_creator_and_goes_with_its_last_holder(daemon: &Daemon) {
    for payload in [item(1), item(4)] {
        let (creator, reader) = (daemon.client(), daemon.client());
        let original = creator.put(&payload).unwrap();
        let handle = original.handle();
        let copy = reader.reference(handle).unwrap();
        drop((original, creator));
        let view = copy.get().unwrap();
        assert_eq!(view.is_in_arena(), payload.len() == LARGE);
        drop(copy);
        fails(Stale, reader.reference(handle));
        assert_eq!(*view, *payload);
    }
}

fn get_many_keeps_order_and_duplicates(daemon: &Daemon) {
    let client = daemon.client();
    let refs: Vec<Ref> = (0..10).map(|it| client.put(item(it)).unwrap()).collect();
    let wanted: Vec<u32> = (0..5000).map(|it| it * 7 % 10).collect();
    let chosen: Vec<Ref> = wanted.iter().map(|&it| refs[it as usize].clone()).collect();
    assert_eq!(numbers(client.get_many(&chosen).unwrap()), wanted);
    assert!(client.get_many(&[]).unwrap().is_empty());
}

fn a_promise_is_kept_later(daemon: &Daemon) {
    let (maker, reader) = (daemon.client(), daemon.client());
    let promise = maker.promise().unwrap();
    let reference = reader.reference(promise.reference().handle()).unwrap();
    fails(TimedOut, reference.get_timeout(BRIEF));
    assert_eq!(reference.info().unwrap().state, "promised");
    let waiter = thread::spawn(move || number(reference.get().unwrap()));
    wait_until("it waits", || maker.clients().unwrap().iter().any(|it| it.waiting == 1));
    promise.fulfil(item(4)).unwrap();
    assert_eq!(waiter.join().unwrap(), 4);
}

fn a_promise_that_is_dropped_or_orphaned_fails_its_waiters(daemon: &Daemon) {
    let (maker, reader) = (daemon.client(), daemon.client());
    let [dropped, failed, orphaned] = [(); 3].map(|()| maker.promise().unwrap());
    let refs =
        [&dropped, &failed, &orphaned].map(|it| reader.reference(it.reference().handle()).unwrap());
    drop(dropped);
    failed.fail("no disk").unwrap();
    fails(TaskFailed, refs[0].get());
    assert_eq!(refs[1].get().unwrap_err().message(), "no disk");
    // A failure does not wait for what comes after it.
    fails(TaskFailed, reader.get_many(&refs));
    maker.close();
    fails(ProducerLost, refs[2].get());
}

fn wait_tells_the_ready_from_the_pending(daemon: &Daemon) {
    let client = daemon.client();
    let [early, late] = [(); 2].map(|()| client.promise().unwrap());
    let refs = [late.reference(), client.put(b"").unwrap(), early.reference(), early.reference()];
    assert_eq!(client.wait(&refs, 1).unwrap(), [1]);
    assert_eq!(client.wait_timeout(&refs, 2, BRIEF).unwrap(), [1]);
    fails(Invalid, client.wait(&refs, 5));
    thread::scope(|scope| {
        let waiter = scope.spawn(|| client.wait(&refs, 3).unwrap());
        wait_until("it waits", || client.clients().unwrap().iter().any(|it| it.waiting == 1));
        early.fail("failures are ready too").unwrap();
        assert_eq!(waiter.join().unwrap(), [1, 2, 3]);
    });
    let many = [vec![refs[0].clone(); 70_000], vec![refs[1].clone()]].concat();
    assert_eq!(client.wait(&many, 1).unwrap(), [70_000]);
}

fn an_alias_may_stand_for_what_is_not_ready(daemon: &Daemon) {
    let client = daemon.client();
    let [first, second, third] = [(); 3].map(|()| client.promise().unwrap());
    let (head, end) = (first.reference(), third.reference().handle());
    thread::scope(|scope| {
        let waiter = scope.spawn(|| number(head.get().unwrap()));
        wait_until("it waits", || client.clients().unwrap().iter().any(|it| it.waiting == 1));
        first.alias(&second.reference()).unwrap();
        second.alias(&third.reference()).unwrap();
        assert_eq!(head.info().unwrap().alias, Some(end));
        third.fulfil(item(9)).unwrap();
        assert_eq!(waiter.join().unwrap(), 9);
    });
}

fn a_cycle_of_aliases_is_refused(daemon: &Daemon) {
    let client = daemon.client();
    let [first, second] = [(); 2].map(|()| client.promise().unwrap());
    let head = first.reference();
    first.alias(&second.reference()).unwrap();
    fails(Invalid, second.alias(&head));
    assert!(head.get().unwrap_err().message().contains("cycle"));
}

fn a_container_holds_what_it_contains(daemon: &Daemon) {
    let (client, queue) = (daemon.client(), daemon.queue());
    let inner = client.put(item(4)).unwrap();
    let outer = client.put(containing(&inner)).unwrap();
    queue.put(containing(&outer)).unwrap();
    drop((inner, outer, client));
    let open = |mut message: brokerd_client::Message| Ref::from(message.take_contained().remove(0));
    let outer = open(queue.get().unwrap());
    assert_eq!(number(open(outer.get().unwrap()).get().unwrap()), 4);
}

fn a_name_holds_its_object(daemon: &Daemon) {
    daemon.client().put(item(4)).unwrap().set_name("data").unwrap();
    let client = daemon.client();
    assert_eq!(number(client.named("data").unwrap().get().unwrap()), 4);
    let other = client.put(item(1)).unwrap();
    fails(Conflict, other.set_name("data"));
    fails(Invalid, other.set_name(""));
    other.take_name("data").unwrap();
    let listed = client.named_objects().unwrap();
    assert_eq!(listed.len(), 1);
    assert_eq!((listed[0].name.as_deref(), listed[0].bytes, listed[0].holds), (Some("data"), 8, 2));
    assert_eq!(client.objects().unwrap(), listed);
    client.delete_named("data").unwrap();
    fails(NotFound, client.named("data"));
    fails(NotFound, client.delete_named("data"));
    assert_eq!(number(other.get().unwrap()), 1);
}

fn a_handle_of_another_kind_is_refused(daemon: &Daemon) {
    let (client, queue) = (daemon.client(), daemon.queue());
    let reference = client.put(b"").unwrap();
    fails(Invalid, client.reference(queue.handle()));
    fails(Invalid, client.object(reference.handle()));
    fails(Invalid, client.queue_by_handle(reference.handle()));
    fails(Invalid, client.put(Envelope::new().header("a", "b").wrap(b"")));
}

#[test]
fn long_chains_and_deep_nests_need_no_recursion() {
    run(false, |daemon| {
        let client = daemon.client();
        let mut nest = client.put(b"core").unwrap();
        for _ in 0..50_000 {
            nest = client.put(containing(&nest)).unwrap();
        }
        let mut promise = client.promise().unwrap();
        let head = promise.reference();
        for _ in 0..5_000 {
            let next = client.promise().unwrap();
            promise.alias(&next.reference()).unwrap();
            promise = next;
        }
        promise.alias(&nest).unwrap();
        assert_eq!(&*head.get().unwrap(), b"box");
    });
}

#[test]
fn cycles_of_containment_are_collected_once_nothing_leads_to_them() {
    run(false, |daemon| {
        let client = daemon.client();
        let knot = |close: &dyn Fn(Promise, Ref)| {
            let promise = client.promise().unwrap();
            let reference = promise.reference();
            close(promise, reference.clone());
            reference
        };
        let itself = |promise: Promise, own: Ref| promise.fulfil(containing(&own)).unwrap();
        let kept = client.put(containing(&knot(&itself))).unwrap();
        let baseline = client.status().unwrap().arena.live_bytes;
        knot(&itself);
        knot(&|promise, own| promise.alias(&client.put(containing(&own)).unwrap()).unwrap());
        knot(&|promise, own| {
            let queue = client.anonymous_queue(&Settings::new()).unwrap();
            promise.fulfil(Envelope::new().containing(queue.handle()).wrap(b"queue")).unwrap();
            queue.put(containing(&own)).unwrap();
        });
        wait_until("the cycles go", || client.status().unwrap().arena.live_bytes == baseline);
        let inner = Ref::from(kept.get().unwrap().take_contained().remove(0));
        assert_eq!(&*inner.get().unwrap(), b"box");
    });
}

#[test]
fn small_values_fill_the_budget_and_no_more() {
    let daemon = Daemon::with_arena("1MiB");
    let client = daemon.client();
    client.set_threads(2);
    let mut kept: Vec<Ref> = std::iter::from_fn(|| client.try_put([7; 500]).ok()).collect();
    fails(Full, client.put_timeout([7; 500], BRIEF));
    let arena = client.status().unwrap().arena;
    assert!(kept.len() > 1000 && arena.used_bytes <= arena.budget_bytes, "{arena:?}");
    thread::scope(|scope| {
        let putter = scope.spawn(|| client.put(b"late").unwrap());
        wait_until("it waits", || client.status().unwrap().arena.waiting == 1);
        kept.clear();
        assert_eq!(&*putter.join().unwrap().get().unwrap(), b"late");
    });
}
