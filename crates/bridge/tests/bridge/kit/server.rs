//! NATS servers, and a client to look at them.

use std::net::Ipv4Addr;
use std::process;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use async_nats::jetstream::{self, Context, stream};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

use super::*;

/// What the bridge names after the queue `jobs`.
pub const SUBJECT: &str = "brokerd.jobs";
pub const STREAM: &str = "brokerd_jobs";
pub const BUCKET: &str = "brokerd_jobs_payloads";
pub const BUCKET_STREAM: &str = "OBJ_brokerd_jobs_payloads";

const CLIENT_PORT: u16 = 24222;
const CLUSTER_PORT: u16 = 26222;

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
    });
    RUNTIME.block_on(future)
}

/// A loopback address for one server alone, so that nothing takes its port while it is down.
pub fn own_address() -> Ipv4Addr {
    static TAKEN: AtomicU32 = AtomicU32::new(1);
    let network = 256 + process::id() % 65_000;
    Ipv4Addr::from(127 << 24 | network << 8 | TAKEN.fetch_add(1, Ordering::Relaxed))
}

/// One version of nats-server.
#[derive(Clone)]
pub struct Nats {
    program: PathBuf,
    pub version: String,
}

pub struct Server {
    pub process: Process,
    pub address: Ipv4Addr,
    program: PathBuf,
    directory: TempDir,
}

impl Nats {
    /// Each version that `fetch-servers` has unpacked or that is installed.
    pub fn all() -> Vec<Self> {
        let fetched = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/nats"));
        let fetched = fetched.into_iter().flatten().flatten().map(|entry| entry.path());
        // Debian has it in /usr/sbin.
        let installed = ["nats-server", "/usr/sbin/nats-server"].map(PathBuf::from);
        let probe = |program: PathBuf| {
            let said = String::from_utf8(command(&program).arg("--version").output().ok()?.stdout);
            Some(Self { version: said.ok()?.split_whitespace().last()?.into(), program })
        };
        let mut all: Vec<_> = fetched.chain(installed).filter_map(probe).collect();
        all.sort_by(|a, b| a.version.cmp(&b.version));
        all.dedup_by(|a, b| a.version == b.version);
        all
    }

    /// Whether it is 2.9, the oldest that the bridge supports.
    pub fn is_oldest(&self) -> bool {
        self.version.starts_with("v2.9.")
    }

    /// A server with these further lines of config.
    pub fn start(&self, config: &str) -> Server {
        self.start_at(own_address(), config)
    }

    /// Three servers that have chosen their leader.
    pub fn cluster(&self, config: &str) -> [Server; 3] {
        let addresses = [(); 3].map(|()| own_address());
        let routes = addresses.map(|address| format!("nats://{address}:{CLUSTER_PORT}"));
        let servers = addresses.map(|address| {
            let listen = format!("listen: \"{address}:{CLUSTER_PORT}\"");
            self.start_at(
                address,
                &format!("{config}\ncluster {{ name: test, {listen}, routes: {routes:?} }}"),
            )
        });
        let leads = |server: &Server| {
            server.process.log().contains("new JetStream cluster metadata leader")
        };
        wait_until("the cluster has a leader", || servers.iter().any(leads));
        servers
    }

    pub fn start_at(&self, address: Ipv4Addr, config: &str) -> Server {
        self.launch(command(&self.program), address, config, "")
    }

    /// A server on the near side of a [`Network`].
    pub fn start_in(&self, near: &Side) -> Server {
        self.launch(near.command(&self.program), NEAR, "", "")
    }

    /// A server with these further settings of JetStream.
    pub fn start_with_jetstream(&self, settings: &str) -> Server {
        self.launch(command(&self.program), own_address(), "", settings)
    }

    fn launch(&self, server: Command, address: Ipv4Addr, config: &str, jetstream: &str) -> Server {
        let directory = tempfile::tempdir().unwrap();
        let config = format!(
            "server_name: \"{}\"\nlisten: \"{address}:{CLIENT_PORT}\"\n{config}\n\
             jetstream {{ store_dir: {:?}, max_file_store: 8GB, max_memory_store: 8GB\n{jetstream}}}\n",
            name(address),
            directory.path(),
        );
        fs::write(directory.path().join("nats.conf"), config).unwrap();
        let program = self.program.clone();
        Server { process: spawn(server, &directory), address, program, directory }
    }
}

impl Server {
    pub fn name(&self) -> String {
        name(self.address)
    }

    pub fn url(&self) -> String {
        format!("nats://{}:{CLIENT_PORT}", self.address)
    }

    /// `kill -9`, and a start from what is on disk.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = spawn(command(&self.program), &self.directory);
    }

    pub fn observer(&self) -> Observer {
        block_on(async {
            let client = async_nats::connect(self.url()).await.unwrap();
            let mut jetstream = jetstream::new(client.clone());
            jetstream.set_timeout(DEADLINE);
            Observer { client, jetstream }
        })
    }
}

fn name(address: Ipv4Addr) -> String {
    format!("server{}", address.octets()[3])
}

fn spawn(mut server: Command, directory: &TempDir) -> Process {
    server.arg("--config").arg(directory.path().join("nats.conf"));
    let process = Process::spawn(&mut server, directory.path().join("nats.log"));
    process.await_log("Server is ready");
    process
}

/// One try of several. A cluster without a leader may never answer.
fn briefly<T, E>(request: impl Future<Output = Result<T, E>>) -> Option<T> {
    block_on(async { tokio::time::timeout(Duration::from_secs(2), request).await.ok()?.ok() })
}

pub struct Observer {
    pub client: async_nats::Client,
    pub jetstream: Context,
}

impl Observer {
    /// Waits until the stream exists and answers.
    #[track_caller]
    pub fn stream(&self, name: &str) -> stream::Stream {
        let mut found = None;
        wait_until("the stream answers", || {
            found = briefly(self.jetstream.get_stream(name));
            found.is_some()
        });
        found.unwrap()
    }

    #[track_caller]
    pub fn state(&self, name: &str) -> stream::State {
        self.stream(name).cached_info().state.clone()
    }

    #[track_caller]
    pub fn await_messages(&self, name: &str, count: u64) {
        wait_until(&format!("{name} has {count} messages"), || self.state(name).messages == count);
    }

    /// Publishes as any other NATS client might.
    pub fn publish(&self, subject: &'static str, headers: &[(&str, &str)], payload: Vec<u8>) {
        let mut map = async_nats::HeaderMap::new();
        headers.iter().for_each(|&(name, value)| map.insert(name, value));
        let sent = self.jetstream.publish_with_headers(subject, map, payload.into());
        block_on(async { sent.await.unwrap().await.unwrap() });
    }

    /// Waits until an importer has created it.
    #[track_caller]
    pub fn consumer(&self) -> jetstream::consumer::Info {
        let (stream, mut found) = (self.stream(STREAM), None);
        wait_until("the consumer exists", || {
            found = briefly(stream.consumer_info(STREAM));
            found.is_some()
        });
        found.unwrap()
    }
}
