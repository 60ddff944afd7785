//! libbrokerd, the client for C and C++. `docs/c.md` is its guide.
//!
//! cbindgen makes `include/brokerd.h` of these sources, so names and comments are C's. The top of
//! that header has the *contract*: what a caller promises about pointers, handles and threads.
//! Only `arguments` and `handle` touch raw memory.
#![allow(unsafe_code, reason = "exporting a function is unsafe")]
#![allow(non_camel_case_types, clippy::upper_case_acronyms, reason = "the names are C's")]

mod arguments;
mod caller;
mod claim;
mod client;
#[allow(dead_code, reason = "some constants are only for the header")]
mod envelope;
mod executor;
mod handle;
mod handler;
mod loan;
mod message;
mod object;
mod poller;
mod queue;
mod settings;
mod status;
mod take;
mod topic;
mod wait;
