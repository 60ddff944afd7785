//! The daemon.

fn main() -> std::process::ExitCode {
    brokerd_daemon::main(std::env::args_os()).into()
}
