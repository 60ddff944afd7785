//! The daemon.

fn main() -> std::process::ExitCode {
    brokerd::daemon_main(std::env::args_os()).into()
}
