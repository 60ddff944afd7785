//! A supervised daemon is killed again and again, under load from real processes.

mod kills;
mod load;
#[path = "../support/mod.rs"]
mod support;
mod visitors;
