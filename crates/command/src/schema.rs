//! The tables and keys of the config file. Each value is checked as it is read.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::marker::PhantomData;
use std::path::PathBuf;

use brokerd_daemon::for_command::{LogFormat, check_budget};
use brokerd_protocol::wire::micros;
use brokerd_protocol::{Order, WhenFull, address};
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use crate::accounts::{GROUPS, USERS};
use crate::value::{Value, read};

/// A kind of table, for the advice on a key that is misspelled or misplaced.
pub struct Section {
    pub place: &'static str,
    pub keys: &'static [&'static str],
}

pub const TOP: Section = Section {
    place: "at the top, before any [heading]",
    keys: &[
        "socket",
        "state_dir",
        "arena_size",
        "max_arena_size",
        "spill_dir",
        "spill_size",
        "log_format",
        "namespaces",
    ],
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    #[serde(deserialize_with = "socket")]
    pub socket: Option<PathBuf>,
    #[serde(deserialize_with = "directory")]
    pub state_dir: Option<PathBuf>,
    #[serde(deserialize_with = "budget")]
    pub arena_size: Option<u64>,
    #[serde(deserialize_with = "budget")]
    pub max_arena_size: Option<u64>,
    #[serde(deserialize_with = "directory_or_auto")]
    pub spill_dir: Option<PathBuf>,
    #[serde(deserialize_with = "size_or_auto")]
    pub spill_size: Option<u64>,
    #[serde(deserialize_with = "log_format")]
    pub log_format: LogFormat,
    pub namespaces: Named<Namespace>,
}

#[rustfmt::skip]
pub const NAMESPACE: Section = Section {
    place: "under [namespaces.NAME]",
    keys: &[
        "arena_size", "users", "groups", "readers", "reader_groups", "monitors", "monitor_groups",
        "per_client", "per_user", "queues",
    ],
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Namespace {
    #[serde(deserialize_with = "budget")]
    pub arena_size: Option<u64>,
    #[serde(deserialize_with = "users")]
    pub users: BTreeSet<u32>,
    #[serde(deserialize_with = "groups")]
    pub groups: BTreeSet<u32>,
    #[serde(deserialize_with = "users")]
    pub readers: BTreeSet<u32>,
    #[serde(deserialize_with = "groups")]
    pub reader_groups: BTreeSet<u32>,
    #[serde(deserialize_with = "users")]
    pub monitors: BTreeSet<u32>,
    #[serde(deserialize_with = "groups")]
    pub monitor_groups: BTreeSet<u32>,
    pub per_client: Table<Quota>,
    pub per_user: Table<Quota>,
    pub queues: Named<Queue>,
}

pub const QUOTA: Section = Section {
    place: "under [namespaces.NAME.per_client] or [namespaces.NAME.per_user]",
    keys: &["max_bytes", "max_connections", "max_queues"],
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Quota {
    #[serde(deserialize_with = "max_size")]
    pub max_bytes: Option<u64>,
    #[serde(deserialize_with = "max_connections")]
    pub max_connections: Option<u64>,
    #[serde(deserialize_with = "max_count")]
    pub max_queues: Option<u64>,
}

#[rustfmt::skip]
pub const QUEUE: Section = Section {
    place: "under [namespaces.NAME.queues.NAME]",
    keys: &[
        "max_items", "max_bytes", "order", "when_full", "max_attempts", "ttl", "seed",
        "min_after_dequeue", "producers", "durable",
    ],
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Queue {
    #[serde(deserialize_with = "max_count")]
    pub max_items: Option<u64>,
    #[serde(deserialize_with = "max_size")]
    pub max_bytes: Option<u64>,
    #[serde(deserialize_with = "order")]
    pub order: Option<Order>,
    #[serde(deserialize_with = "when_full")]
    pub when_full: Option<WhenFull>,
    #[serde(deserialize_with = "count")]
    pub max_attempts: Option<u32>,
    #[serde(deserialize_with = "max_micros", rename = "ttl")]
    pub ttl_us: Option<u64>,
    #[serde(deserialize_with = "count")]
    pub seed: Option<u64>,
    #[serde(deserialize_with = "count")]
    pub min_after_dequeue: Option<u64>,
    #[serde(deserialize_with = "count")]
    pub producers: Option<u32>,
    #[serde(deserialize_with = "boolean")]
    pub durable: bool,
}

pub const SECTIONS: [Section; 4] = [TOP, NAMESPACE, QUEUE, QUOTA];

/// Tables under names of the user's choice.
pub type Named<T> = Table<BTreeMap<Spanned<String>, Table<T>>>;

/// Must be written as a table. By itself, a derived struct also takes a list of its values.
#[derive(Default)]
pub struct Table<T>(pub T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Table<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct OnlyMap<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for OnlyMap<T> {
            type Value = T;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a table; give it a [heading] of its own, with its keys below")
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map))
            }
        }

        input.deserialize_map(OnlyMap(PhantomData)).map(Self)
    }
}

const UNLIMITED: &str = "unlimited";

fn path(value: &Value) -> Result<PathBuf, String> {
    match value.text()? {
        "" => Err("the path is empty; write one, or leave it out".into()),
        path if path.starts_with(['~', '$']) => {
            Err(format!("no shell expands {path:?} here; write the full path"))
        }
        path => Ok(path.into()),
    }
}

fn socket<'de, D: Deserializer<'de>>(input: D) -> Result<Option<PathBuf>, D::Error> {
    read(input, |value| {
        address::socket_address(value.text()?.as_ref()).map_err(|error| error.to_string())?;
        path(value).map(Some)
    })
}

fn directory<'de, D: Deserializer<'de>>(input: D) -> Result<Option<PathBuf>, D::Error> {
    read(input, |value| value.unless("none", path))
}

fn directory_or_auto<'de, D: Deserializer<'de>>(input: D) -> Result<Option<PathBuf>, D::Error> {
    read(input, |value| value.unless("auto", path))
}

fn size_or_auto<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    read(input, |value| value.unless("auto", Value::size))
}

fn budget<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    read(input, |value| value.unless("auto", |value| check_budget(value.size()?)))
}

fn log_format<'de, D: Deserializer<'de>>(input: D) -> Result<LogFormat, D::Error> {
    read(input, |value| value.choice(&[("text", LogFormat::Text), ("json", LogFormat::Json)]))
}

fn users<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeSet<u32>, D::Error> {
    read(input, |list| USERS.ids(list))
}

fn groups<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeSet<u32>, D::Error> {
    read(input, |list| GROUPS.ids(list))
}

fn max_size<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    read(input, |value| value.unless(UNLIMITED, Value::size))
}

fn max_count<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    read(input, |value| value.unless(UNLIMITED, Value::count))
}

fn max_connections<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    read(input, |value| match value.unless(UNLIMITED, Value::count)? {
        Some(0) => Err(format!("0 admits nobody; give at least 1, or {UNLIMITED:?}")),
        count => Ok(count),
    })
}

fn max_micros<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    read(input, |value| Ok(value.unless(UNLIMITED, Value::duration)?.map(micros)))
}

fn count<'de, D: Deserializer<'de>, T: TryFrom<u64>>(input: D) -> Result<Option<T>, D::Error> {
    read(input, Value::count).map(Some)
}

fn boolean<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    read(input, Value::boolean)
}

fn order<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Order>, D::Error> {
    use Order::{Fifo, Priority, Shuffle};
    let choices = [("fifo", Fifo), ("priority", Priority), ("shuffle", Shuffle)];
    read(input, |value| value.choice(&choices)).map(Some)
}

fn when_full<'de, D: Deserializer<'de>>(input: D) -> Result<Option<WhenFull>, D::Error> {
    use WhenFull::{Block, DropOldest, Refuse};
    let choices = [("block", Block), ("refuse", Refuse), ("drop_oldest", DropOldest)];
    read(input, |value| value.choice(&choices)).map(Some)
}
