//! `bench`: what this machine does between a producer process and a consumer process.

mod peer;

use std::process;
use std::time::{Duration, Instant};

use brokerd_client::{Client, Settings};
use brokerd_protocol::limits::MAX_INLINE_BYTES;
use brokerd_protocol::{DEFAULT_NAMESPACE, address};
use clap::Args;
use serde::Serialize;

use self::peer::{Peer, filling};
use super::failure::{Failure, Result};
use super::global::Global;
use super::report::Table;
use brokerd_daemon::{Config, Daemon};
use brokerd_units::{format_size, parse_duration, parse_size};

const ROUND_TRIP_BYTES: usize = 64;

/// The least budget of a private daemon.
const PRIVATE_BUDGET: u64 = 256 << 20;

#[derive(Args)]
pub struct Bench {
    /// The payload sizes to stream
    #[arg(long = "size", value_name = "SIZE", value_parser = parse_size, value_delimiter = ',')]
    #[arg(default_value = "64B,4KiB,1MiB,16MiB")]
    sizes: Vec<u64>,
    /// How long each measurement runs
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "1s")]
    duration: Duration,
    /// Start a private daemon even if a socket is named
    #[arg(long)]
    private: bool,
}

#[derive(Serialize)]
struct Results {
    private_daemon: bool,
    streams: Vec<Stream>,
    round_trip: RoundTrip,
}

#[derive(Serialize)]
struct Stream {
    size: u64,
    messages: u64,
    messages_per_second: f64,
    bytes_per_second: f64,
}

#[derive(Serialize)]
struct RoundTrip {
    size: usize,
    messages: usize,
    p50_us: f64,
    p99_us: f64,
}

/// The queue's bound: deep for small payloads, and shallow for large ones, to stay in the cache.
fn depth(size: u64) -> u64 {
    if size <= 4096 { 1024 } else { 8 }
}

impl Bench {
    pub fn run(self, global: &Global) -> Result<()> {
        let named = global.socket.clone().or_else(address::from_environment);
        let private_daemon = self.private || named.is_none();
        let socket = format!("@brokerd-bench-{}", process::id());
        let mut target = global.clone();
        if private_daemon {
            target.socket = Some(socket.clone().into());
            target.namespace = Some(DEFAULT_NAMESPACE.into());
        }

        let mut peer = Peer::start(&target)?;
        let config = Config::new(socket).arena_size(self.budget());
        let daemon = private_daemon.then(|| Daemon::start(config));
        let _daemon = daemon.transpose().map_err(Failure::error)?;
        let client = target.connect("bench")?;

        let streams = self.sizes.iter().map(|&size| self.stream(&client, &mut peer, size));
        let streams = streams.collect::<Result<_>>()?;
        let round_trip = self.round_trip(&client, &mut peer)?;
        let results = Results { private_daemon, streams, round_trip };
        global.report(&results, || results.describe(&client))
    }

    fn budget(&self) -> u64 {
        let needs = self.sizes.iter().map(|&size| size.saturating_mul(2 * depth(size)));
        needs.fold(PRIVATE_BUDGET, u64::max)
    }

    fn stream(&self, client: &Client, peer: &mut Peer, size: u64) -> Result<Stream> {
        let queue = client.anonymous_queue(&Settings::new().max_items(depth(size)))?;
        let ((started, sent), arrived) = peer.beside(&queue, None, || {
            let (started, mut sent, len) = (Instant::now(), 0, size as usize);
            let mut small = [0; MAX_INLINE_BYTES];
            // Reading the clock for each small message would show in the result.
            while sent == 0 || sent % depth(size) != 0 || started.elapsed() < self.duration {
                if let Some(payload) = small.get_mut(..len) {
                    payload.fill(filling(sent));
                    queue.put(payload)?;
                } else {
                    let mut loan = queue.loan(len)?;
                    loan.fill(filling(sent));
                    loan.send()?;
                }
                sent += 1;
            }
            Ok((started, sent))
        })?;
        let rate = arrived as f64 / started.elapsed().as_secs_f64();
        if arrived != sent {
            return Err(Failure::error(format!("{arrived} of {sent} messages arrived")));
        }
        let bytes_per_second = rate * size as f64;
        Ok(Stream { size, messages: sent, messages_per_second: rate, bytes_per_second })
    }

    fn round_trip(&self, client: &Client, peer: &mut Peer) -> Result<RoundTrip> {
        let there = client.anonymous_queue(&Settings::new())?;
        let back = client.anonymous_queue(&Settings::new())?;
        let (mut times, _) = peer.beside(&there, Some(&back), || {
            let (started, mut times) = (Instant::now(), Vec::new());
            while times.is_empty() || started.elapsed() < self.duration {
                let sent = Instant::now();
                there.put([filling(times.len() as u64); ROUND_TRIP_BYTES])?;
                back.get()?;
                times.push(sent.elapsed());
            }
            Ok(times)
        })?;
        times.sort_unstable();
        let percentile = |p: usize| times[times.len() * p / 100].as_secs_f64() * 1e6;
        let (p50_us, p99_us) = (percentile(50), percentile(99));
        Ok(RoundTrip { size: ROUND_TRIP_BYTES, messages: times.len(), p50_us, p99_us })
    }
}

impl Results {
    fn describe(&self, client: &Client) -> String {
        let daemon = match self.private_daemon {
            true => "a private daemon".to_owned(),
            false => format!("the daemon at {:?}", client.socket()),
        };
        let rows = self.streams.iter().map(|stream| {
            [
                format_size(stream.size),
                format!("{:.0}", stream.messages_per_second),
                format!("{:.3}", stream.bytes_per_second / 1e9),
            ]
        });
        let streams = Table::new([">SIZE", ">MESSAGES/S", ">GB/S"]).render(rows);
        let RoundTrip { size, p50_us, p99_us, .. } = self.round_trip;
        format!(
            "Two processes, through {daemon}\n\n{streams}\n\
             Round trip of {size} B: p50 {p50_us:.1} µs, p99 {p99_us:.1} µs\n"
        )
    }
}
