//! Actors and resources, as a Rust program has them.

use brokerd_client::{ActorOptions, Handle, Resources, WorkerOptions};

use crate::kit::*;

#[test]
fn calls_run_in_order_and_fail_once_the_worker_has_gone() {
    let daemon = Daemon::start();
    let (server, client) = (daemon.client(), daemon.client());
    let worker = server.become_actor("a").unwrap();
    fails(Conflict, client.become_actor("a"));
    let (echo, gate) = (client.actor("a").unwrap().method("echo"), client.promise().unwrap());
    let first = echo.submit(b"first", &[gate.reference()]).unwrap();
    let second = echo.submit(b"second", &[]).unwrap();
    server.actor("a").unwrap().method("echo").submit(b"other", &[]).unwrap();
    let answer = |expected: &[u8]| {
        let call = worker.next_task().unwrap();
        assert_eq!((call.function(), &**call.arguments()), ("echo", expected));
        call.finish(expected).unwrap();
    };
    answer(b"other");
    gate.fulfil(b"").unwrap();
    answer(b"first");
    assert_eq!(*first.get().unwrap(), *b"first");
    drop(worker);
    fails(ActorDied, second.get());
    fails(ActorDied, echo.submit(b"", &[]).unwrap().get());
    fails(NotFound, client.actor("a"));
}

#[test]
fn a_keeper_is_told_when_to_start_and_to_stop() {
    let daemon = Daemon::start();
    let client = daemon.client();
    let _member = client.worker_with(&WorkerOptions::new().pool("p").slots(0)).unwrap();
    client.provide("p", &Resources::new(), &["3"]).unwrap();
    let orders = client.queue("orders").unwrap();
    let create = |gpus| {
        let options = ActorOptions::new("Model").kept_by(&orders, 1);
        client.create_actor(&options.needs("p", Resources::new().with("GPU", gpus)))
    };
    let expect = |verb: &str, actor: Handle, gpus: &str| {
        assert_eq!(
            str::from_utf8(&orders.get().unwrap()).unwrap(),
            format!("{verb} {actor} {gpus}")
        );
    };
    fails(Invalid, create(2.0));
    let [first, second] = [0.6, 0.5].map(|gpus| create(gpus).unwrap());
    let [one, other] = [&first, &second].map(|it| it.reference().handle());
    expect("start", one, "3");
    client.actor_exited(one, "has crashed").unwrap();
    expect("start", other, "3");
    drop(second);
    expect("stop", other, "");
    client.actor_exited(other, "has exited").unwrap();
    let mut rest = [(); 2].map(|()| orders.get().unwrap().to_vec());
    rest.sort();
    assert_eq!(rest, [format!("forget {other} "), format!("start {one} 3")].map(Vec::from));
    client.actor_exited(one, "has crashed again").unwrap();
    let error = first.method("m").submit(b"", &[]).unwrap().get().unwrap_err();
    assert!(error.to_string().contains("the Model actor has crashed again"), "{error}");
}
