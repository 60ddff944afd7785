//! A network that drops everything for a while, and tells nobody.

use crate::kit::*;
use crate::services::{OFFER, USE, await_machines, begin, check_lost, service};

tests! { WithNats:
    a_partition_ends_calls_on_both_sides_and_heals needs "network namespaces",
}

fn a_partition_ends_calls_on_both_sides_and_heals(nats: &Nats) {
    let network = Network::new();
    let server = nats.start_in(&network.near);
    let start = |side, route| Machine::start_in(side, &server, &format!("timeout = 1.5\n{route}"));
    let [near, cut_off, spared] =
        [start(&network.near, USE), start(&network.far, OFFER), start(&network.near, OFFER)];
    let (echo, handler) = (service(&near), service(&cut_off).handler().unwrap());
    let (stream, responder) = begin(&echo, &handler);

    network.set_connected(false);
    responder.send("never arrives").unwrap();
    check_lost(&stream);
    wait_until("the handler hears of it", || responder.is_cancelled());
    drop(responder);
    drop(begin(&echo, &service(&spared).handler().unwrap()));
    await_machines(&echo, 0);

    network.set_connected(true);
    begin(&echo, &handler);
}
