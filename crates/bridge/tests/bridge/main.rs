//! The bridge between real daemons and real NATS servers, all on loopback.

mod carrying;
mod config;
mod faults;
mod flow;
mod kit;
mod large;
mod security;
