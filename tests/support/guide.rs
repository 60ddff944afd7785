// An expression: a daemon and a client for one example of docs/rust.md.
{
    let socket = format!("@brokerd-guide-{}", std::process::id());
    let daemon = brokerd::Daemon::start(brokerd::Config::new(&socket).arena_size(64 << 20))?;
    (daemon, brokerd_client::Client::connect(&socket)?)
}
