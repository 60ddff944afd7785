//! Moves real files from one process to another through a private daemon, and checks every byte.
//!
//! ```text
//! cargo run --release --example transfer [FILE_OR_DIR...]
//! ```
//!
//! The producer reads each file straight into shared memory, and the consumer reads those same
//! bytes: nothing is copied in between. Without arguments it sends the Rust toolchain's libraries.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{self, Command, ExitCode, Stdio};
use std::time::Instant;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use brokerd_client::{Client, ErrorKind, Queue, Settings};
use brokerd_daemon::{Config, Daemon};
use walkdir::WalkDir;

const QUEUE: &str = "files";
const MIB: u64 = 1 << 20;

/// Files go in pieces, so one of any size fits through a small arena.
const PIECE_BYTES: u64 = MIB;

/// Set for the second process, to the daemon's socket.
const CONSUMER_SOCKET: &str = "TRANSFER_CONSUMER_SOCKET";

/// The producer: borrows shared memory, fills it from a file and sends it.
fn produce(queue: &Queue, files: &[PathBuf]) -> Result<Receipt> {
    let mut sent = Receipt::default();
    for path in files {
        let unreadable = || format!("cannot read {path:?}");
        let mut file = File::open(path).with_context(unreadable)?;
        let mut left = file.metadata()?.len();
        while left > 0 {
            let mut loan = queue.loan(left.min(PIECE_BYTES) as usize)?;
            file.read_exact(&mut loan).with_context(unreadable)?;
            left -= loan.len() as u64;
            sent.add(&loan);
            loan.send()?; // Waits while the queue is full.
        }
    }
    queue.shutdown()?; // The consumer drains the queue, and is then told of its end.
    Ok(sent)
}

/// The consumer: reads each piece where the producer wrote it.
fn consume(queue: &Queue) -> Result<Receipt> {
    let mut received = Receipt::default();
    loop {
        match queue.get() {
            Ok(piece) => received.add(&piece), // Dropping the piece frees its memory.
            Err(end) if end.kind() == ErrorKind::ShutDown => return Ok(received),
            Err(error) => return Err(error.into()),
        }
    }
}

/// Starts a daemon and a consumer, sends the files and compares what the two sides saw.
fn transfer(files: Vec<PathBuf>) -> Result<()> {
    let socket = format!("@brokerd-transfer-{}", process::id()); // With `@` it needs no file.
    let _daemon = Daemon::start(Config::new(&socket).arena_size(64 * MIB))?;
    let queue = Client::connect(&socket)?.queue_with(QUEUE, &Settings::new().max_bytes(8 * MIB))?;

    let (count, started) = (files.len(), Instant::now());
    let consumer = Command::new(env::current_exe()?)
        .env(CONSUMER_SOCKET, &socket)
        .stdout(Stdio::piped())
        .spawn()?;
    println!("Sending {count} files from process {} to process {}", process::id(), consumer.id());

    // If the consumer ends early, the producer must not wait for it.
    let client = queue.client();
    let consumer = thread::spawn(move || consumer.wait_with_output().inspect(|_| client.close()));
    let sent = produce(&queue, &files)?;
    let received = String::from_utf8(consumer.join().expect("the thread only waits")?.stdout)?;
    let seconds = started.elapsed().as_secs_f64();

    ensure!(received == sent.to_string(), "sent {sent}, but received {received:?}");
    println!("Verified {sent}");
    println!("Took {seconds:.2} s: {:.2} GB/s", sent.bytes as f64 / seconds / 1e9);
    Ok(())
}

fn run() -> Result<()> {
    if let Some(socket) = env::var_os(CONSUMER_SOCKET) {
        print!("{}", consume(&Client::connect(socket)?.queue(QUEUE)?)?);
        return Ok(());
    }
    let mut roots: Vec<PathBuf> = env::args_os().skip(1).map(PathBuf::from).collect();
    if roots.is_empty() {
        roots.push(toolchain_libraries().context("cannot ask rustc for its files; name some")?);
    }
    transfer(files_under(&roots)?)
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("transfer: {error:#}");
    ExitCode::FAILURE
}

/// The length and checksum of everything that one side has seen, in order.
#[derive(Default)]
struct Receipt {
    bytes: u64,
    checksum: crc32fast::Hasher,
}

impl Receipt {
    fn add(&mut self, piece: &[u8]) {
        self.bytes += piece.len() as u64;
        self.checksum.update(piece);
    }
}

impl std::fmt::Display for Receipt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes with CRC-32 {:08x}", self.bytes, self.checksum.clone().finalize())
    }
}

fn files_under(roots: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in roots.iter().flat_map(|root| WalkDir::new(root).sort_by_file_name()) {
        let path = entry?.into_path();
        files.extend(path.is_file().then_some(path));
    }
    ensure!(!files.is_empty(), "there are no files in {roots:?}");
    Ok(files)
}

fn toolchain_libraries() -> Result<PathBuf> {
    let rustc = Command::new("rustc").args(["--print", "sysroot"]).output()?;
    ensure!(rustc.status.success(), "it ended with {}", rustc.status);
    Ok(Path::new(str::from_utf8(&rustc.stdout)?.trim_end()).join("lib"))
}
