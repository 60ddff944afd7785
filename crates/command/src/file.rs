//! Turns the config file into a [`Config`], with the checks that involve more than one value.

use std::path::Path;

use brokerd_core::{Quota, check_declaration, check_name};
use brokerd_daemon::Config;
use brokerd_daemon::for_command::{Members, NamespaceConfig};
use brokerd_protocol::limits::MAX_NAMESPACES;
use brokerd_protocol::{Settings, address};
use toml::Spanned;

use crate::mistake::Mistake;
use crate::schema::{self, File, Table};
use crate::value::check_encoding;

/// Changes `config` as `text` says, which came from `path`.
pub fn apply(path: &Path, text: &str, config: &mut Config) -> Result<(), String> {
    let directory = path.parent().unwrap_or(Path::new(""));
    let file = toml::from_str(text).map_err(Mistake::from);
    file.and_then(|file| convert(file, directory, config)).map_err(|it| it.explain(path, text))
}

/// Relative paths count from `directory`.
fn convert(file: File, directory: &Path, config: &mut Config) -> Result<(), Mistake> {
    if let Some(socket) = file.socket {
        let is_file = address::abstract_name(&socket).is_none();
        config.socket = if is_file { directory.join(socket) } else { socket };
    }
    config.state_dir = file.state_dir.map(|path| directory.join(path));
    config.spill_dir = file.spill_dir.map(|path| directory.join(path));
    (config.arena_size, config.spill_size) = (file.arena_size, file.spill_size);
    (config.max_arena_size, config.log_format) = (file.max_arena_size, file.log_format);

    let Table(namespaces) = file.namespaces;
    if let Some(surplus) = namespaces.keys().nth(MAX_NAMESPACES) {
        let message = format!(
            "a daemon has at most {MAX_NAMESPACES} namespaces; give the rest to a second one"
        );
        return Err(Mistake::in_table(surplus, message));
    }
    if !namespaces.is_empty() {
        config.namespaces = convert_each(namespaces, namespace)?;
    }
    Ok(())
}

fn convert_each<T, U, Converted: FromIterator<(String, U)>>(
    tables: impl IntoIterator<Item = (Spanned<String>, Table<T>)>,
    convert: fn(&Spanned<String>, T) -> Result<U, Mistake>,
) -> Result<Converted, Mistake> {
    let convert = |(name, Table(table)): (Spanned<String>, _)| {
        check_encoding(name.get_ref()).map_err(|cause| Mistake::in_table(&name, cause))?;
        let converted = convert(&name, table)?;
        Ok((name.into_inner(), converted))
    };
    tables.into_iter().map(convert).collect()
}

fn namespace(name: &Spanned<String>, table: schema::Namespace) -> Result<NamespaceConfig, Mistake> {
    check_name("namespace", name.get_ref()).map_err(|error| Mistake::in_table(name, error))?;
    let schema::Namespace {
        users, groups, readers, reader_groups, monitors, monitor_groups, ..
    } = table;
    for (key, noun, [role, other], ids, others) in [
        ("readers", "user", ["reader", "member"], &readers, &users),
        ("reader_groups", "group", ["reader", "member"], &reader_groups, &groups),
        ("monitors", "user", ["monitor", "member"], &monitors, &users),
        ("monitors", "user", ["monitor", "reader"], &monitors, &readers),
        ("monitor_groups", "group", ["monitor", "member"], &monitor_groups, &groups),
        ("monitor_groups", "group", ["monitor", "reader"], &monitor_groups, &reader_groups),
    ] {
        if let Some(id) = ids.intersection(others).next() {
            let message = format!(
                "{key} has {noun} {id}, which is listed both as a {other} and as a {role}; keep one \
                 of the two"
            );
            return Err(Mistake::in_table(name, message));
        }
    }
    let mut config = NamespaceConfig {
        arena_size: table.arena_size,
        members: Members { users, groups, readers, reader_groups, monitors, monitor_groups },
        queues: convert_each(table.queues.0, queue)?,
        ..NamespaceConfig::default()
    };
    config.limits.per_client = quota(table.per_client.0);
    config.limits.per_user = quota(table.per_user.0);
    Ok(config)
}

fn quota(table: schema::Quota) -> Quota {
    Quota { bytes: table.max_bytes, connections: table.max_connections, queues: table.max_queues }
}

fn queue(name: &Spanned<String>, table: schema::Queue) -> Result<Settings, Mistake> {
    let mut settings = Settings::new();
    settings.max_items = table.max_items;
    settings.max_bytes = table.max_bytes;
    settings.order = table.order;
    settings.when_full = table.when_full;
    settings.max_attempts = table.max_attempts;
    settings.ttl_us = table.ttl_us;
    settings.seed = table.seed;
    settings.min_after_dequeue = table.min_after_dequeue;
    settings.producers = table.producers;
    settings.durable = table.durable.then_some(true);
    check_declaration(name.get_ref(), &settings).map_err(|error| Mistake::in_table(name, error))?;
    Ok(settings)
}
