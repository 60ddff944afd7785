//! When the daemon goes, every call fails with a typed error and every view stays readable.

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
