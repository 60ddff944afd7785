//! The brokerd daemon, as a library.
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

pub use brokerd_daemon::{Config, Daemon, Error};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct RustGuide;

#[cfg(doctest)]
#[doc = include_str!("../docs/tasks.md")]
struct TasksGuide;

#[cfg(doctest)]
#[doc = include_str!("../docs/actors.md")]
struct ActorsGuide;
