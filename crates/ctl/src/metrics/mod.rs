//! `metrics`: the daemon's reports for Prometheus.

mod exposition;
mod families;
mod http;

use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use clap::Args;

use super::failure::{Context, Failure, Result};
use super::global::Global;
use super::reading::Reading;
use super::report;

#[derive(Args)]
pub struct Metrics {
    /// Serve them over HTTP, on PORT of the loopback address or on IP:PORT [default: 9469]
    #[arg(long, value_name = "ADDRESS", value_parser = parse_address)]
    #[arg(num_args = 0..=1, default_missing_value = "9469")]
    listen: Option<SocketAddr>,
}

fn parse_address(text: &str) -> std::result::Result<SocketAddr, String> {
    let port = text.strip_prefix("localhost:").or(text.strip_prefix(':')).unwrap_or(text);
    let on_loopback = port.parse().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback.or_else(|_| text.parse()).map_err(|_| {
        format!("{text:?} is not an address; write a port, or one like 10.0.0.5:9469 or [::1]:9469")
    })
}

/// Connects anew each time, and so outlasts a daemon.
fn read(global: &Global) -> Result<Reading> {
    Reading::take(&global.connect("metrics")?)
}

impl Metrics {
    pub fn run(self, global: &Global) -> Result<()> {
        if self.listen.is_some() && global.json {
            return Err(Failure::error("--listen serves Prometheus's format; leave out --json"));
        }
        // Before listening too, so that a wrong socket or namespace is found at once.
        let reading = read(global)?;
        match self.listen {
            Some(address) => listen(address, global),
            None if global.json => global.report(&reading, String::new),
            None => global.report(&(), || families::render(Some(reading))),
        }
    }
}

fn listen(address: SocketAddr, global: &Global) -> Result<()> {
    let listener = TcpListener::bind(address).map_err(|cause| {
        Failure::error(format!(
            "cannot listen on {address}: {cause}; give --listen another address"
        ))
    })?;
    let address = listener.local_addr().cannot("find the port")?;
    report::note(format!("serving metrics at http://{address}/metrics"));
    if !address.ip().is_loopback() {
        report::note("whoever reaches that address can read the names of queues and clients");
    }

    let (global, mut was_up) = (global.clone(), true);
    let scrape = move || {
        let reading = read(&global);
        match &reading {
            Err(failure) if was_up => report::note(&failure.message),
            Ok(_) if !was_up => report::note("the daemon is back"),
            _ => {}
        }
        was_up = reading.is_ok();
        families::render(reading.ok())
    };
    http::serve(listener, scrape).cannot("serve metrics")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use crate::{Cli, Command};

    fn address(words: &[&str]) -> String {
        let cli = Cli::try_parse_from([&["brokerctl", "metrics", "--listen"], words].concat());
        let Command::Metrics(metrics) = cli.unwrap().command else { unreachable!() };
        metrics.listen.unwrap().to_string()
    }

    #[test]
    fn only_an_explicit_address_leaves_loopback() {
        for words in [&[][..], &["9469"], &[":9469"], &["localhost:9469"]] {
            assert_eq!(address(words), "127.0.0.1:9469");
        }
        assert_eq!(address(&["0.0.0.0:80"]), "0.0.0.0:80");
        assert_eq!(address(&["[::1]:80"]), "[::1]:80");
    }
}
