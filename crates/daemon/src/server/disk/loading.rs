//! A cold start: from the log into the broker.

use std::path::Path;

use brokerd_protocol::ErrorKind;

use super::clock::Clocks;
use super::state_dir::log_path;
use crate::server::Error;
use brokerd_core::{Broker, Host};
use brokerd_log::{Directory, Fault, Shelf};
use brokerd_units::format_size;

/// More than a message's bookkeeping, beside what its record shows.
const BOOKS_PER_MESSAGE: u64 = 512;

pub(super) fn load(
    state_dir: &Path,
    namespace: &str,
    broker: &mut Broker<impl Host>,
) -> Result<Shelf<Directory>, Error> {
    let path = log_path(state_dir, namespace);
    let explain = |fault| explain(state_dir, &fault);
    let mut shelf = Shelf::read(Directory::new(path.clone())).map_err(explain)?;
    let (budget, entries) = (broker.budget(), shelf.entries());
    let (messages, bytes) = (entries.len() as u64, shelf.index.live);
    let refuse = |error: brokerd_protocol::Error| match error.kind() {
        ErrorKind::ArenaFull => {
            let enough = (bytes * 2 + messages * BOOKS_PER_MESSAGE).next_multiple_of(1 << 20);
            let [bytes, budget, enough] = [bytes, budget, enough].map(format_size);
            Error::new(format!(
                "the durable queues of namespace {namespace:?} have a backlog of {messages} \
                 messages ({bytes}), which does not fit in its budget of {budget}; nothing has \
                 been changed, so start again with a larger arena size, such as {enough}"
            ))
        }
        _ => Error::new(format!("cannot load {path:?}: {error}")),
    };

    let mut restorer = broker.restore(shelf.index.highest, &shelf.index.queues).map_err(refuse)?;
    let (clocks, mut buffer) = (Clocks::read(), Vec::new());
    for entry in entries {
        let (mut metadata, payload) = shelf.message(entry, &mut buffer).map_err(explain)?;
        clocks.prepare_for_broker(&mut metadata);
        restorer.add(&metadata, payload).map_err(refuse)?;
    }
    if let queues @ 1.. = shelf.index.queues.len() {
        tracing::info!(
            "namespace {namespace:?} has {messages} messages in {queues} durable queues"
        );
    }
    Ok(warn_of_torn_tail(shelf))
}

pub(super) fn warn_of_torn_tail(shelf: Shelf<Directory>) -> Shelf<Directory> {
    for gap in &shelf.gaps {
        tracing::warn!("dropping a torn tail, which was never confirmed: {gap}");
    }
    shelf
}

/// Adds the next step.
pub(super) fn explain(state_dir: &Path, fault: &Fault) -> Error {
    let salvage = format!("To salvage the rest, run: brokerd --salvage --state-dir {state_dir:?}");
    Error::new(match fault {
        Fault::Damaged { .. } => format!("{fault}; nothing has been changed. {salvage}"),
        Fault::Newer { may_be_damage: true, .. } => format!(
            "{fault}; nothing has been changed. Its checksum suggests damage, and not a newer \
             brokerd. {salvage}"
        ),
        Fault::Newer { .. } => {
            format!("{fault}; nothing has been changed, so run the newer brokerd that wrote it")
        }
        Fault::Unreadable { .. } => fault.to_string(),
    })
}
