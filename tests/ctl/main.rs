//! `brokerctl` and the transfer example, as real processes against a real daemon.

#[path = "../support/mod.rs"]
mod support;

mod backups;
mod bench;
mod call;
mod changes;
#[path = "../support/cold_start.rs"]
mod cold_start;
mod generate;
mod get;
mod harness;
mod jobs;
mod metrics;
mod object;
mod put;
mod queue;
mod reconnect;
mod reports;
mod streams;
mod tasks;
mod terminal;
mod top;
mod topics;
mod transfer;
mod work;
