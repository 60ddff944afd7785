//! The supervisor, systemd's descriptor store and `brokerctl restart`, as their users meet them.

#[path = "../service/kit.rs"]
#[allow(dead_code, unused_imports, reason = "the service's tests use the rest")]
mod service;
#[path = "../support/mod.rs"]
mod support;

mod crashes;
mod kit;
mod memory_limit;
mod restarts;
mod ring_versions;
mod supervisor;
mod systemd;
