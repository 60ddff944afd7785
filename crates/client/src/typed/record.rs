//! Where the type of a queue or a topic is kept: in a named object, since the daemon knows no types.
//!
//! The name has the queue's handle. So giving it is atomic, and a queue that has been deleted and
//! made again has no type.

use std::collections::BTreeSet;

use brokerd_protocol::{ErrorKind, Handle, error};

use crate::{Client, Result};

const PREFIX: &str = "brokerd.type.";

/// Records `wanted` as the type of the `kind` of thing with this name, or compares it with its own.
pub(super) fn check(
    client: &Client,
    (kind, name, handle): (&str, &str, Handle),
    wanted: &str,
) -> Result<()> {
    let label = format!("{PREFIX}{handle}");
    let record = loop {
        match client.named(&label) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            found => break found?.get()?,
        }
        match client.try_put(wanted).and_then(|record| record.set_name(&label)) {
            Ok(()) => return forget_the_gone(client),
            Err(error) => match error.kind() {
                ErrorKind::Conflict => {}
                // A reader may not store, and a consumer must get to a queue that fills the arena,
                // or its user's share.
                ErrorKind::Denied | ErrorKind::Full | ErrorKind::ArenaFull | ErrorKind::Limit => {
                    return Ok(());
                }
                _ => return Err(error),
            },
        }
    };
    if *record == *wanted.as_bytes() {
        return Ok(());
    }
    let found = String::from_utf8_lossy(&record);
    Err(error!(
        Conflict,
        "{kind} {name:?} carries {found}, not {wanted}; open it with that type, or delete it first"
    ))
}

/// Deletes the records of the queues and topics that have gone.
fn forget_the_gone(client: &Client) -> Result<()> {
    // In this order, so that a queue which is made meanwhile keeps its record.
    let labels = client.named_objects()?.into_iter().filter_map(|object| object.name);
    let live: BTreeSet<_> = client.queues()?.iter().map(|it| it.handle.to_string()).collect();
    for label in labels.filter(|it| it.strip_prefix(PREFIX).is_some_and(|it| !live.contains(it))) {
        // Another client may have been quicker.
        let _ = client.delete_named(&label);
    }
    Ok(())
}
