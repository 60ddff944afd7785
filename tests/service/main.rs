//! brokerd as a system service: its config, its users, their limits, and systemd.

#[path = "../support/mod.rs"]
mod support;

mod config;
mod host;
mod kit;
mod limits;
mod monitors;
mod namespaces;
mod readers;
mod reload;
mod systemd;
mod trust;
