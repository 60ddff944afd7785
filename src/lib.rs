//! The brokerd daemon and the `brokerctl` tool, as a library.
//!
//! Programs talk to a daemon through `brokerd-client`. This crate is for running one inside a
//! program, as tests and examples do:
//!
//! ```
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let directory = tempfile::tempdir()?;
//! # let socket = directory.path().join("brokerd.sock");
//! let daemon = brokerd::Daemon::start(brokerd::Config::new(socket).arena_size(64 << 20))?;
//! let jobs = brokerd_client::Client::connect(daemon.socket())?.queue("jobs")?;
//! jobs.put(b"hello")?;
//! assert_eq!(&*jobs.get()?, b"hello");
//! # Ok(()) }
//! ```

mod broker;
mod config;
mod ctl;
mod server;
mod store;
mod units;

pub use config::Config;
pub use ctl::main as ctl_main;
#[doc(hidden)]
pub use ctl::reserve_closed_streams;
pub use server::{Daemon, Error, main as daemon_main};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct RustGuide;

#[cfg(doctest)]
#[doc = include_str!("../docs/tasks.md")]
struct TasksGuide;
