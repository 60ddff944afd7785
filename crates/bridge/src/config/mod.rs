//! The config, with its defaults filled in and its secrets read.

mod file;
mod share;

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, fs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_nats::ConnectOptions;
use async_nats::jetstream::stream::StorageType;

use self::file::{File, Name, Subject};
pub use self::share::{Kind, Role, Share};

pub struct Config {
    pub socket: Option<PathBuf>,
    pub namespace: Option<String>,
    pub nats: Nats,
    pub streams: Streams,
    pub routes: Vec<Route>,
    pub shares: Vec<Share>,
}

pub struct Nats {
    pub servers: Vec<String>,
    pub timeout: Duration,
    /// The operator's word that the servers sync before they confirm, which no client can see.
    pub syncs_always: bool,
    pub login: Login,
    pub requires_tls: bool,
    pub ca_file: Option<PathBuf>,
    /// The client's certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

/// It has no `Debug`, so that it cannot be logged.
pub enum Login {
    None,
    Password { user: String, password: String },
    Token(String),
    Nkey(String),
    Credentials(String),
}

/// How streams are created, and how full exporters let them get.
pub struct Streams {
    pub replicas: usize,
    pub storage: StorageType,
    pub max_messages: u64,
    pub max_bytes: u64,
    pub duplicate_window: Duration,
}

pub struct Route {
    pub direction: Direction,
    pub queue: String,
    pub subject: String,
    pub stream: String,
    pub window: u64,
    pub window_bytes: u64,
}

pub enum Direction {
    Export,
    Import(Consumer),
}

pub struct Consumer {
    pub name: String,
    pub ack_wait: Duration,
    /// Whether to import pickles. By default, only from servers that admit no strangers.
    pub pickle: Option<bool>,
}

/// Marks an error as one in this config.
#[derive(Debug)]
pub struct Mistake(PathBuf);

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the config {:?}", self.0)
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let directory = path.parent().unwrap_or(path);
        let text = read_text(path).context("cannot read it");
        text.and_then(|text| Self::parse(&text, directory)).context(Mistake(path.into()))
    }

    /// What each route does: those of queues, and then the others.
    pub fn descriptions(&self) -> Vec<String> {
        let queues = self.routes.iter().map(Route::to_string);
        queues.chain(self.shares.iter().map(Share::to_string)).collect()
    }

    fn parse(text: &str, directory: &Path) -> Result<Self> {
        // The parser's own report quotes the line, which might hold a secret.
        let file: File = toml::from_str(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            anyhow!("line {}: {}", before.matches('\n').count() + 1, reword(error.message()))
        })?;
        let exports = file.export.into_iter().map(Route::export);
        let routes: Vec<_> =
            exports.chain(file.import.into_iter().map(Route::import)).collect::<Result<_>>()?;
        check_routes(&routes)?;
        let shares = Share::all(file.offer, file.uses)?;
        ensure!(
            routes.len() + shares.len() > 0,
            "it has no route; add an [[export]], an [[import]], an [[offer]] or a [[use]]"
        );
        let is_abstract = |socket: &Path| socket.as_os_str().as_encoded_bytes().starts_with(b"@");
        Ok(Self {
            socket: file.socket.map(|it| if is_abstract(&it) { it } else { directory.join(it) }),
            namespace: file.namespace,
            nats: Nats::new(file.nats, directory)?,
            streams: Streams::new(file.streams),
            routes,
            shares,
        })
    }
}

/// Puts the parser's complaints about types in a user's terms.
fn reword(complaint: &str) -> String {
    if complaint == "invalid type: map, expected a sequence" {
        return "write each route with double brackets, like [[export]]".into();
    }
    let complaint = complaint.replace("expected i64", "expected a whole number");
    // Text in the wrong place is left out: it may be an address with a password.
    let rest = complaint.strip_prefix("invalid type: string ");
    match rest.and_then(|rest| rest.rsplit_once(", expected ")) {
        Some((_, wanted)) => format!("expected {wanted}, not text in quotes"),
        None => complaint,
    }
}

/// Reads UTF-8, or the UTF-16 that a byte order mark announces. The mark is dropped.
fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path)?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "it is not Unicode text; save it as UTF-8");
    Ok(text.into_owned())
}

impl Nats {
    fn new(file: file::Nats, directory: &Path) -> Result<Self> {
        let servers = file.servers.map_or_else(|| vec!["nats://127.0.0.1:4222".into()], |it| it.0);
        // The error leaves the path out, in case the secret itself was written there.
        let read = |key: &str, path: &Path| {
            read_text(&directory.join(path)).with_context(|| format!("cannot read the `{key}`"))
        };
        let secret = |key: &str, path: Option<PathBuf>| {
            let text = path.map(|path| read(key, &path)).transpose()?;
            let text = text.map(|text| text.trim_end_matches(['\r', '\n']).replace("\r\n", "\n"));
            ensure!(text.as_ref().is_none_or(|text| !text.is_empty()), "the `{key}` is empty");
            Ok(text)
        };
        let pem = |key: &str, path: Option<PathBuf>| {
            let Some(path) = path else { return Ok(None) };
            ensure!(read(key, &path)?.contains("-----BEGIN "), "the `{key}` is not in PEM format");
            Ok(Some(directory.join(path)))
        };

        let login = match (
            (file.user, secret("password_file", file.password_file)?),
            secret("token_file", file.token_file)?,
            secret("nkey_file", file.nkey_file)?,
            secret("credentials_file", file.credentials_file)?,
        ) {
            ((None, None), None, None, None) => Login::None,
            ((Some(user), Some(password)), None, None, None) => Login::Password { user, password },
            ((None, None), Some(token), None, None) => Login::Token(token),
            ((None, None), None, Some(seed), None) => Login::Nkey(seed.trim().into()),
            ((None, None), None, None, Some(text)) => Login::credentials(text + "\n")?,
            _ => bail!(
                "give one of `user` with `password_file`, `token_file`, `nkey_file` and `credentials_file`"
            ),
        };
        let identity = match (pem("cert_file", file.cert_file)?, pem("key_file", file.key_file)?) {
            (None, None) => None,
            (Some(certificate), Some(key)) => Some((certificate, key)),
            _ => bail!("give both `cert_file` and `key_file`, or neither"),
        };
        let ca_file = pem("ca_file", file.ca_file)?;
        // Once TLS is asked for in any way, no server may do without, nor one that they tell of.
        let is_tls = |server: &String| server.to_ascii_lowercase().starts_with("tls:");
        let requires_tls = ca_file.is_some() || identity.is_some() || servers.iter().any(is_tls);
        let timeout = file.timeout.map_or(Duration::from_secs(5), |it| it.0);
        let syncs_always = file.syncs_always;
        Ok(Self { servers, timeout, syncs_always, login, requires_tls, ca_file, identity })
    }
}

impl Login {
    fn credentials(text: String) -> Result<Self> {
        ensure!(
            ConnectOptions::with_credentials(&text).is_ok(),
            "the `credentials_file` lacks a user's JWT or seed; use the .creds file that nsc writes"
        );
        Ok(Self::Credentials(text))
    }
}

impl Streams {
    fn new(file: file::Streams) -> Self {
        Self {
            replicas: file.replicas.map_or(1, |it| it.0 as usize),
            storage: file.storage.unwrap_or(StorageType::File),
            max_messages: file.max_messages.map_or(1_000_000, |it| it.0),
            max_bytes: file.max_bytes.map_or(1 << 30, |it| it.0),
            duplicate_window: file.duplicate_window.map_or(Duration::from_secs(120), |it| it.0),
        }
    }
}

impl Route {
    fn export(file: file::Route) -> Result<Self> {
        ensure!(
            file.consumer.is_none() && file.ack_wait.is_none() && file.pickle.is_none(),
            "the export of {:?} has a `consumer`, an `ack_wait` or `pickle`, which only an import takes",
            file.queue.0
        );
        Self::new(file, 1024)
    }

    fn import(mut file: file::Route) -> Result<Self> {
        let (name, ack_wait, pickle) = (file.consumer.take(), file.ack_wait.take(), file.pickle);
        let route = Self::new(file, 256)?;
        let name =
            name.map_or_else(|| Name::after(&route.subject), Ok).map_err(anyhow::Error::msg)?;
        let ack_wait = ack_wait.map_or(Duration::from_secs(30), |it| it.0);
        Ok(Self {
            direction: Direction::Import(Consumer { name: name.0, ack_wait, pickle }),
            ..route
        })
    }

    fn new(file: file::Route, default_window: u64) -> Result<Self> {
        let queue = file.queue.0;
        let subject =
            file.subject.map_or_else(|| Subject::try_from(format!("brokerd.{queue}")), Ok);
        let subject = subject.map_err(anyhow::Error::msg)?.0;
        let stream = file.stream.map_or_else(|| Name::after(&subject), Ok);
        Ok(Self {
            direction: Direction::Export,
            stream: stream.map_err(anyhow::Error::msg)?.0,
            window: file.window.map_or(default_window, |it| it.0),
            window_bytes: file.window_bytes.map_or(64 << 20, |it| it.0),
            queue,
            subject,
        })
    }

    fn is_export(&self) -> bool {
        matches!(self.direction, Direction::Export)
    }
}

fn check_routes(routes: &[Route]) -> Result<()> {
    for (index, route) in routes.iter().enumerate() {
        for earlier in routes[..index].iter().filter(|earlier| earlier.queue == route.queue) {
            let queue = &route.queue;
            ensure!(
                !route.is_export(),
                "the queue {queue:?} is exported twice, and each message would go only one way; keep one"
            );
            ensure!(
                !earlier.is_export() || earlier.subject != route.subject,
                "the queue {queue:?} is exported to and imported from {:?}, so its messages would \
                 circle; import into another queue",
                route.subject
            );
        }
    }
    Ok(())
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { queue, subject, stream, .. } = self;
        match &self.direction {
            Direction::Export => {
                write!(f, "export queue {queue:?} to {subject:?}, stream {stream:?}")
            }
            Direction::Import(Consumer { name, .. }) => {
                write!(
                    f,
                    "import queue {queue:?} from {subject:?}, stream {stream:?}, consumer {name:?}"
                )
            }
        }
    }
}
