//! Every feature, through the Rust client, against the real daemon.

/// Runs each scenario twice: with clients that use the rings, and with ones that do not.
macro_rules! on_both_transports {
    ($($scenario:ident),* $(,)?) => {
        mod rings {
            $(#[test] fn $scenario() { crate::kit::run(false, super::$scenario) })*
        }
        mod socket {
            $(#[test] fn $scenario() { crate::kit::run(true, super::$scenario) })*
        }
    };
}

mod actors;
mod batches;
mod bounds;
mod call_flow;
mod calls;
mod claims;
#[path = "../support/cold_start.rs"]
mod cold_start;
mod endings;
mod forks;
mod futures;
mod history;
mod idle_tasks;
mod kit;
mod long_batches;
mod messages;
mod objects;
mod orders;
mod real_time;
mod receipts;
mod reconnect;
mod references;
mod select;
mod sequences;
mod serving;
mod settings;
mod stopped;
#[path = "../support/mod.rs"]
mod support;
mod tasks;
mod threads;
mod topics;
mod typed;
mod views;
