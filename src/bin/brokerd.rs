//! The daemon.

fn main() -> std::process::ExitCode {
    brokerd_command::main(std::env::args_os()).into()
}
