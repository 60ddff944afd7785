//! A cold start: from the log into the broker.

use std::path::Path;

use brokerd_protocol::ErrorKind;

use super::clock::Clocks;
use super::state_dir::log_path;
use crate::server::Error;
use brokerd_core::{Broker, Host};
use brokerd_log::{Catalog, Directory, ReadError};
use brokerd_units::format_size;

/// More than a message's bookkeeping, beside what its record shows.
const MESSAGE_OVERHEAD: u64 = 512;

pub(super) fn load(
    state_dir: &Path,
    namespace: &str,
    broker: &mut Broker,
    host: &mut dyn Host,
) -> Result<Catalog<Directory>, Error> {
    let path = log_path(state_dir, namespace);
    let explain = |error| explain(state_dir, &error);
    let mut catalog = Catalog::read(Directory::new(path.clone())).map_err(explain)?;
    let (budget, messages, bytes) = (broker.budget(), catalog.index.count(), catalog.index.live());
    let refuse = |error: brokerd_protocol::Error| match error.kind() {
        ErrorKind::ArenaFull => {
            let enough = (bytes * 2 + messages * MESSAGE_OVERHEAD).next_multiple_of(1 << 20);
            let [bytes, budget, enough] = [bytes, budget, enough].map(format_size);
            Error::new(format!(
                "the durable queues of namespace {namespace:?} have a backlog of {messages} \
                 messages ({bytes}), which does not fit in its budget of {budget} and \
                 cannot spill; nothing has been changed, so start again with a larger spill_size, or \
                 a larger arena size, such as {enough}"
            ))
        }
        _ => Error::new(format!("cannot load {path:?}: {error}")),
    };

    let mut restorer =
        broker.restore(host, catalog.index.highest, &catalog.index.queues).map_err(refuse)?;
    let (clocks, mut buffer) = (Clocks::read(), Vec::new());
    for segment in catalog.numbers() {
        for entry in catalog.entries_in(segment).map_err(explain)? {
            let (mut metadata, payload) = catalog.message(entry, &mut buffer).map_err(explain)?;
            clocks.prepare_for_broker(&mut metadata);
            restorer.add(&metadata, payload).map_err(refuse)?;
        }
    }
    if let queues @ 1.. = catalog.index.queues.len() {
        tracing::info!(
            "namespace {namespace:?} has {messages} messages in {queues} durable queues"
        );
    }
    Ok(warn_of_torn_tail(catalog))
}

pub(super) fn warn_of_torn_tail(catalog: Catalog<Directory>) -> Catalog<Directory> {
    for gap in &catalog.gaps {
        tracing::warn!("dropping a torn tail, which was never confirmed: {gap}");
    }
    catalog
}

/// Adds the next step.
pub(super) fn explain(state_dir: &Path, error: &ReadError) -> Error {
    let salvage = format!("To salvage the rest, run: brokerd --salvage --state-dir {state_dir:?}");
    Error::new(match error {
        ReadError::Damaged { .. } => format!("{error}; nothing has been changed. {salvage}"),
        ReadError::Newer { may_be_damage: true, .. } => format!(
            "{error}; nothing has been changed. Its checksum suggests damage, and not a newer \
             brokerd. {salvage}"
        ),
        ReadError::Newer { .. } => {
            format!("{error}; nothing has been changed, so run the newer brokerd that wrote it")
        }
        ReadError::Unreadable { .. } => error.to_string(),
    })
}
