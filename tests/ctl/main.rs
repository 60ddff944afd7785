//! `brokerctl` and the transfer example, as real processes against a real daemon.

#[path = "../support/mod.rs"]
mod support;

mod bench;
mod call;
mod generate;
mod get;
mod harness;
mod metrics;
mod object;
mod put;
mod queue;
mod reports;
mod streams;
mod tasks;
mod terminal;
mod top;
mod topics;
mod transfer;
mod work;
