//! The command-line tool.

use std::process::ExitCode;

fn main() -> ExitCode {
    brokerd::ctl_main(std::env::args_os()).into()
}
