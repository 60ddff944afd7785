//! The keys of the config file, and what each one sets.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use brokerd_protocol::limits::MAX_NAMESPACES;
use brokerd_protocol::wire::micros;
use brokerd_protocol::{Order, Settings, WhenFull, address};

use super::budget::check_budget;
use super::directory::{GROUPS, USERS};
use super::document::{self, Entry, Fault, Result, nearest};
use super::{Config, LogFormat, NamespaceConfig};
use brokerd_core::{Quota, check_declaration, check_name};

/// One kind of table.
pub(super) struct Section {
    place: &'static str,
    pub keys: &'static [&'static str],
}

const TOP: Section = Section {
    place: "at the top, before any [heading]",
    keys: &["socket", "state_dir", "arena_size", "log_format", "namespaces"],
};
const NAMESPACE: Section = Section {
    place: "under [namespaces.NAME]",
    keys: &[
        "arena_size",
        "users",
        "groups",
        "readers",
        "reader_groups",
        "per_client",
        "per_user",
        "queues",
    ],
};
const QUOTA: Section = Section {
    place: "under [namespaces.NAME.per_client] or [namespaces.NAME.per_user]",
    keys: &["max_bytes", "max_connections", "max_queues"],
};
const QUEUE: Section = Section {
    place: "under [namespaces.NAME.queues.NAME]",
    keys: &[
        "max_items",
        "max_bytes",
        "order",
        "when_full",
        "max_attempts",
        "ttl",
        "seed",
        "min_after_dequeue",
        "producers",
        "durable",
    ],
};
pub(super) const SECTIONS: [Section; 4] = [TOP, NAMESPACE, QUEUE, QUOTA];

const UNLIMITED: &str = "unlimited";

impl Section {
    fn refuse(&self, entry: &Entry<'_>) -> Fault {
        match SECTIONS.iter().find(|other| other.keys.contains(&entry.key)) {
            Some(other) => entry.unknown(format!("it belongs {}", other.place)),
            None => entry.unknown(format!("did you mean {:?}?", nearest(entry.key, self.keys))),
        }
    }
}

/// Changes `config` as `text` says, which came from `path`.
pub(super) fn apply(
    path: &Path,
    text: &str,
    config: &mut Config,
) -> std::result::Result<(), String> {
    document::read(path, text, |top| {
        for entry in top.entries()? {
            match entry.key {
                "socket" => config.socket = socket(&entry, path)?,
                "state_dir" => {
                    config.state_dir = entry.unless("none", |entry| full_path(entry, path))?
                }
                "arena_size" => config.arena_size = arena_size(&entry)?,
                "log_format" => {
                    config.log_format =
                        entry.choice(&[("text", LogFormat::Text), ("json", LogFormat::Json)])?;
                }
                "namespaces" if entry.entries()?.is_empty() => {}
                "namespaces" => config.namespaces = namespaces(&entry)?,
                _ => return Err(TOP.refuse(&entry)),
            }
        }
        Ok(())
    })
}

fn socket(entry: &Entry<'_>, file: &Path) -> Result<PathBuf> {
    let socket = Path::new(entry.text()?);
    address::socket_address(socket).map_err(|error| entry.fault(error))?;
    if address::abstract_name(socket).is_some() {
        Ok(socket.into())
    } else {
        full_path(entry, file)
    }
}

/// A relative path counts from the config's own directory.
fn full_path(entry: &Entry<'_>, file: &Path) -> Result<PathBuf> {
    match entry.text()? {
        "" => Err(entry.fault("the path is empty; write one, or leave it out")),
        path if path.starts_with(['~', '$']) => {
            Err(entry.fault(format!("no shell expands {path:?} here; write the full path")))
        }
        path => Ok(file.parent().unwrap_or(Path::new("")).join(path)),
    }
}

fn arena_size(entry: &Entry<'_>) -> Result<Option<u64>> {
    entry.unless("auto", |entry| check_budget(entry.size()?).map_err(|cause| entry.fault(cause)))
}

fn namespaces(table: &Entry<'_>) -> Result<BTreeMap<String, NamespaceConfig>> {
    let entries = table.entries()?;
    if let Some(surplus) = entries.get(MAX_NAMESPACES) {
        return Err(surplus.fault(format!(
            "a daemon has at most {MAX_NAMESPACES} namespaces; give the rest to a second one"
        )));
    }
    entries.iter().map(|entry| Ok((entry.key.into(), namespace(entry)?))).collect()
}

fn namespace(table: &Entry<'_>) -> Result<NamespaceConfig> {
    check_name("namespace", table.key).map_err(|error| table.fault(error))?;
    let mut config = NamespaceConfig::default();
    for entry in table.entries()? {
        let members = &mut config.members;
        match entry.key {
            "arena_size" => config.arena_size = arena_size(&entry)?,
            "users" => members.users = USERS.ids(&entry, &members.readers)?,
            "readers" => members.readers = USERS.ids(&entry, &members.users)?,
            "groups" => members.groups = GROUPS.ids(&entry, &members.reader_groups)?,
            "reader_groups" => members.reader_groups = GROUPS.ids(&entry, &members.groups)?,
            "per_client" => config.limits.per_client = quota(&entry)?,
            "per_user" => config.limits.per_user = quota(&entry)?,
            "queues" => {
                for entry in entry.entries()? {
                    config.queues.insert(entry.key.into(), queue(&entry)?);
                }
            }
            _ => return Err(NAMESPACE.refuse(&entry)),
        }
    }
    Ok(config)
}

fn quota(table: &Entry<'_>) -> Result<Quota> {
    let mut quota = Quota::default();
    for entry in table.entries()? {
        match entry.key {
            "max_bytes" => quota.bytes = entry.unless(UNLIMITED, Entry::size)?,
            "max_connections" => quota.connections = entry.unless(UNLIMITED, Entry::count)?,
            "max_queues" => quota.queues = entry.unless(UNLIMITED, Entry::count)?,
            _ => return Err(QUOTA.refuse(&entry)),
        }
        if quota.connections == Some(0) {
            return Err(entry.fault(format!("0 admits nobody; give at least 1, or {UNLIMITED:?}")));
        }
    }
    Ok(quota)
}

fn queue(table: &Entry<'_>) -> Result<Settings> {
    const ORDERS: [(&str, Order); 3] =
        [("fifo", Order::Fifo), ("priority", Order::Priority), ("shuffle", Order::Shuffle)];
    const WHEN_FULL: [(&str, WhenFull); 3] = [
        ("block", WhenFull::Block),
        ("refuse", WhenFull::Refuse),
        ("drop_oldest", WhenFull::DropOldest),
    ];
    let (entries, mut settings) = (table.entries()?, Settings::new());
    for entry in &entries {
        match entry.key {
            "max_items" => settings.max_items = entry.unless(UNLIMITED, Entry::count)?,
            "max_bytes" => settings.max_bytes = entry.unless(UNLIMITED, Entry::size)?,
            "order" => settings.order = Some(entry.choice(&ORDERS)?),
            "when_full" => settings.when_full = Some(entry.choice(&WHEN_FULL)?),
            "max_attempts" => settings.max_attempts = Some(entry.count()?),
            "ttl" => settings.ttl_us = entry.unless(UNLIMITED, Entry::duration)?.map(micros),
            "seed" => settings.seed = Some(entry.count()?),
            "min_after_dequeue" => settings.min_after_dequeue = Some(entry.count()?),
            "producers" => settings.producers = Some(entry.count()?),
            "durable" => settings.durable = entry.boolean()?.then_some(true),
            _ if entry.entries().is_ok() && !NAMESPACE.keys.contains(&entry.key) => {
                return Err(entry.unknown("a name with a dot needs quotes, as in queues.\"a.b\""));
            }
            _ => return Err(QUEUE.refuse(entry)),
        }
    }
    check_declaration(table.key, &settings).map_err(|error| {
        // A complaint about a setting begins with its name.
        let blamed = entries.iter().find(|entry| error.message().starts_with(entry.key));
        blamed.unwrap_or(table).fault(error)
    })?;
    Ok(settings)
}
