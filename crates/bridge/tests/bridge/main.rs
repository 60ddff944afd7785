//! The bridge between real daemons and real NATS servers, all on loopback.
//!
//! `../fetch-servers` provides the servers.

mod carrying;
mod config;
mod faults;
mod flow;
mod keeping;
mod kit;
mod large;
mod partition;
mod security;
mod services;
mod tasks;

use libtest_mimic::Arguments;

fn main() {
    let servers = kit::Nats::all();
    let tests = [
        carrying::ALL,
        config::ALL,
        faults::ALL,
        flow::ALL,
        keeping::ALL,
        large::ALL,
        partition::ALL,
        security::ALL,
        services::ALL,
        tasks::ALL,
    ];
    let mut arguments = Arguments::from_args();
    // They mostly wait for timers.
    arguments.test_threads.get_or_insert(6);
    let trials = tests.into_iter().flatten().flat_map(|test| test.trials(&servers)).collect();
    libtest_mimic::run(&arguments, trials).exit();
}
