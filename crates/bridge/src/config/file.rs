//! The config file as it is written. Each value is checked as it is read, so errors have its line.

use std::path::PathBuf;
use std::time::Duration;

use async_nats::ServerAddr;
use async_nats::jetstream::stream::StorageType;
use brokerd_units::{parse_duration, parse_size};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub socket: Option<PathBuf>,
    pub namespace: Option<String>,
    #[serde(default)]
    pub nats: Nats,
    #[serde(default)]
    pub streams: Streams,
    #[serde(default)]
    pub export: Vec<Route>,
    #[serde(default)]
    pub import: Vec<Route>,
    #[serde(default)]
    pub offer: Vec<Share>,
    #[serde(default, rename = "use")]
    pub uses: Vec<Share>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, like [nats] with `servers` in it")]
pub struct Nats {
    pub servers: Option<Servers>,
    pub timeout: Option<Period>,
    #[serde(default)]
    pub syncs_always: bool,
    pub user: Option<String>,
    pub password_file: Option<PathBuf>,
    pub token_file: Option<PathBuf>,
    pub nkey_file: Option<PathBuf>,
    pub credentials_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, like [streams] with `replicas` in it")]
pub struct Streams {
    pub replicas: Option<Count<5>>,
    pub storage: Option<StorageType>,
    pub max_messages: Option<Count<{ i64::MAX }>>,
    pub max_bytes: Option<Size>,
    pub duplicate_window: Option<Period>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, like [[export]] with a `queue` in it")]
pub struct Route {
    pub queue: LocalName,
    pub subject: Option<Subject>,
    pub stream: Option<Name>,
    /// The NATS client keeps 65,536 unread messages for a subscription.
    pub window: Option<Count<32_768>>,
    pub window_bytes: Option<Size>,
    pub consumer: Option<Name>,
    pub ack_wait: Option<Period>,
    pub pickle: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, like [[offer]] with a `service` in it")]
pub struct Share {
    pub service: Option<LocalName>,
    pub tasks: Option<LocalName>,
    pub subject: Option<Subject>,
    pub pickle: Option<bool>,
    pub sequence_idle: Option<Period>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of addresses, like [\"nats://10.0.0.1:4222\"]")]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(try_from = "OneOrMany")]
pub struct Servers(pub Vec<String>);

impl TryFrom<OneOrMany> for Servers {
    type Error = String;

    fn try_from(written: OneOrMany) -> Result<Self, String> {
        let list = match written {
            OneOrMany::One(list) => list,
            OneOrMany::Many(servers) => servers.join(","),
        };
        // Addresses are logged. This error must not repeat one either.
        if list.contains('@') {
            return Err("an address has credentials in it; put them in a file, and name that \
                        with `password_file` or `token_file`"
                .into());
        }
        if list.trim().is_empty() {
            return Err("`servers` is empty; give an address, like nats://10.0.0.1:4222".into());
        }
        let check = |server: &str| match server.trim().parse::<ServerAddr>() {
            Ok(address) if matches!(address.scheme(), "nats" | "tls") => Ok(server.trim().into()),
            _ => {
                Err(format!("{server:?} is no address; write nats://HOST:PORT or tls://HOST:PORT"))
            }
        };
        list.split(',').map(check).collect::<Result<_, _>>().map(Self)
    }
}

#[derive(Deserialize)]
#[serde(try_from = "i64")]
pub struct Count<const MAX: i64>(pub u64);

impl<const MAX: i64> TryFrom<i64> for Count<MAX> {
    type Error = String;

    fn try_from(count: i64) -> Result<Self, String> {
        let fits = (1..=MAX).contains(&count);
        fits.then_some(Self(count as u64)).ok_or_else(|| format!("{count} is not from 1 to {MAX}"))
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number, or one with a unit in quotes")]
enum Amount {
    Number(f64),
    Text(String),
}

impl Amount {
    fn text(self) -> String {
        match self {
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text.trim().into(),
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Amount")]
pub struct Size(pub u64);

impl TryFrom<Amount> for Size {
    type Error = String;

    fn try_from(amount: Amount) -> Result<Self, String> {
        let text = amount.text();
        let size = parse_size(&text).ok().filter(|size| (4 << 10..1 << 60).contains(size));
        size.map(Self).ok_or_else(|| format!("{text:?} is not a size of 4KiB or more, like 64MiB"))
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Amount")]
pub struct Period(pub Duration);

impl TryFrom<Amount> for Period {
    type Error = String;

    fn try_from(amount: Amount) -> Result<Self, String> {
        let text = amount.text();
        let allowed = Duration::from_millis(100)..=Duration::from_secs(30 * 24 * 3600);
        let duration = parse_duration(&text).ok().filter(|duration| allowed.contains(duration));
        duration
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a time from 100ms to 30days, like 30s"))
    }
}

const MAX_NAME_BYTES: usize = 200;

/// The name of something in the daemon.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct LocalName(pub String);

impl TryFrom<String> for LocalName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let is_clean = name.trim() == name && !name.contains(char::is_control);
        match is_clean && (1..=MAX_NAME_BYTES).contains(&name.len()) {
            true => Ok(Self(name)),
            false => Err(format!(
                "{name:?} is no name; use 1 to {MAX_NAME_BYTES} bytes, with no control \
                 characters and no space at either end"
            )),
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Subject(pub String);

impl TryFrom<String> for Subject {
    type Error = String;

    fn try_from(subject: String) -> Result<Self, String> {
        let is_odd = |it: char| it.is_whitespace() || it.is_control() || "*>".contains(it);
        let is_token = |token: &str| !token.is_empty() && !token.contains(is_odd);
        match subject.split('.').all(is_token) && subject.len() <= 256 {
            true => Ok(Self(subject)),
            false => Err(format!(
                "{subject:?} is no subject; give the route a `subject` of up to 256 bytes, of words \
                 between dots, with no space or wildcard"
            )),
        }
    }
}

/// The name of a stream or a consumer.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Name(pub String);

impl Name {
    fn allows(it: char) -> bool {
        it.is_ascii_alphanumeric() || "-_".contains(it)
    }

    /// Dots become underscores, and other characters that a name cannot have become their codes.
    pub fn after(subject: &str) -> Result<Self, String> {
        let spell = |it: char| match it {
            '.' => "_".into(),
            _ if Self::allows(it) => it.to_string(),
            _ => format!("-{:x}", u32::from(it)),
        };
        subject.chars().map(spell).collect::<String>().try_into()
    }
}

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name.chars().all(Self::allows) && (1..=MAX_NAME_BYTES).contains(&name.len()) {
            true => Ok(Self(name)),
            false => Err(format!(
                "{name:?} cannot name a `stream` or a `consumer`; use 1 to {MAX_NAME_BYTES} ASCII \
                 letters, digits, - and _"
            )),
        }
    }
}
