//! Durable queues, with a real daemon that is killed and started again on the same directory.

#[path = "../support/mod.rs"]
mod support;

mod faults;
mod fixture;
mod groups;
mod in_place;
mod kit;
mod large;
mod promises;
mod restarts;
mod rules;
mod supervised;
