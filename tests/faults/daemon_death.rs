//! When the daemon goes, every call fails with a typed error and every view stays readable.

use std::os::fd::AsFd;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use crate::kit::*;

fn outlive(signal: Signal, socket_only: bool) {
    let mut daemon = Daemon::start();
    daemon.socket_only = socket_only;
    let (client, busy) = (daemon.client(), daemon.client().queue("busy").unwrap());
    let empty = client.queue("empty").unwrap();
    let full = client.queue_with("full", &Settings::new().max_items(1)).unwrap();
    (0..2).for_each(|_| busy.put(item(6)).unwrap());
    let (message, claim, mut loan) =
        (busy.get().unwrap(), busy.claim().unwrap(), busy.loan(MIB).unwrap());
    full.put(b"").unwrap();
    let in_task = daemon.client().queue("empty").unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();

    thread::scope(|scope| {
        scope.spawn(|| fails(Disconnected, empty.get()));
        scope.spawn(|| fails(Disconnected, runtime.block_on(in_task.claim_async(None))));
        scope.spawn(|| fails(Disconnected, full.put(item(6))));
        scope.spawn(|| fails(Disconnected, full.join()));
        scope.spawn(|| {
            let pass = |_| busy.put(item(0)).and_then(|()| busy.get()).map(drop);
            fails(Disconnected, (0u64..).try_for_each(pass));
        });
        wait_until("they wait", || empty.info().unwrap().waiting_consumers == 2);
        daemon.process.signal(signal);
    });
    assert_eq!(daemon.process.wait().success(), signal != Signal::KILL);
    assert_eq!(daemon.socket.exists(), signal == Signal::KILL);
    assert_eq!((number(&message), number(&claim)), (6, 6));
    loan.fill(1);
    fails(Disconnected, loan.send());
    fails(Disconnected, claim.ack());
    fails(Disconnected, client.status());
}

#[test]
fn clients_outlive_a_killed_daemon() {
    outlive(Signal::KILL, false);
    outlive(Signal::KILL, true);
}

#[test]
fn clients_outlive_a_daemon_that_is_told_to_stop() {
    outlive(Signal::TERM, false);
    outlive(Signal::INT, true);
}

/// A loop that is told only of changes, as tokio is, dispatches once for both.
#[test]
fn one_dispatch_finds_a_hang_up_behind_an_answer() {
    struct Flag(AtomicBool);
    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    for socket_only in [false, true] {
        let mut daemon = Daemon::start();
        daemon.socket_only = socket_only;
        let (client, other) = (daemon.client(), daemon.client());
        let [served, idle] = ["served", "idle"].map(|name| client.queue(name).unwrap());
        client.as_fd();
        let woken = Arc::new(Flag(false.into()));
        let waker = Waker::from(woken.clone());
        let mut first = pin!(served.claim_async(None));
        let mut second = pin!(idle.claim_async(None));
        assert!(first.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        assert!(second.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        other.queue("served").unwrap().put(b"news").unwrap();
        other.status().unwrap();
        daemon.process.signal(Signal::KILL);
        daemon.process.wait();

        client.dispatch();
        assert!(woken.0.load(Ordering::Relaxed));
        let Poll::Ready(outcome) = second.poll(&mut Context::from_waker(&waker)) else { panic!() };
        fails(Disconnected, outcome);
    }
}
