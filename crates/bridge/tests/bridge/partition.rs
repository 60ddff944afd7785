//! A network that drops everything for a while, and tells nobody.

use crate::kit::*;
use crate::services::{OFFER, USE, await_machines, begin, check_lost, service};
use crate::tasks::{self, FUNCTION, next_task, worker};

tests! { WithNats:
    a_partition_ends_work_on_both_sides_and_heals needs "network namespaces",
}

fn a_partition_ends_work_on_both_sides_and_heals(nats: &Nats) {
    let network = Network::new();
    let server = nats.start_in(&network.near);
    let start =
        |side, routes: &str| Machine::start_in(side, &server, &format!("timeout = 4\n{routes}"));
    let [uses, offers] = [[USE, tasks::USE].concat(), [OFFER, tasks::OFFER].concat()];
    let [near, cut_off, spared] =
        [start(&network.near, &uses), start(&network.far, &offers), start(&network.near, &offers)];
    let (echo, handler) = (service(&near), service(&cut_off).handler().unwrap());
    let (stream, responder) = begin(&echo, &handler);
    let result = near.client().function(FUNCTION).submit("job", &[]).unwrap();
    let first_attempt = next_task(&worker(&cut_off));

    network.set_connected(false);
    responder.send("never arrives").unwrap();
    check_lost(&stream);
    wait_until("the handler hears of it", || responder.is_cancelled());
    drop(responder);
    next_task(&worker(&spared)).finish("second").unwrap();
    wait_until("the first attempt is cancelled", || first_attempt.is_cancelled());
    assert_eq!(&*result.get_timeout(DEADLINE).unwrap(), b"second");
    drop(begin(&echo, &service(&spared).handler().unwrap()));
    await_machines(&echo, 0);

    network.set_connected(true);
    begin(&echo, &handler);
}
