//! The command-line tool.

use std::process::ExitCode;

#[allow(unsafe_code)]
#[used]
// SAFETY: the loader calls each function in this section before `main`. This one only makes system
// calls, and so needs nothing of Rust's runtime.
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = brokerd_ctl::reserve_closed_streams;

fn main() -> ExitCode {
    brokerd_ctl::main(std::env::args_os()).into()
}
