//! Where the type of a queue or a topic is kept: in a named object, since the daemon knows no types.
//!
//! The name has the queue's handle. So giving it is atomic, and a queue that has been deleted and
//! made again has no type.

use brokerd_protocol::{ErrorKind, Handle, error};

use crate::{Client, Result};

/// Records `wanted` as the type of the `kind` of thing with this name, or compares it with its own.
pub(super) fn check(
    client: &Client,
    (kind, name, handle): (&str, &str, Handle),
    wanted: &str,
) -> Result<()> {
    // The name itself may be too long to be a part of another.
    let family = format!("brokerd.type.{kind}.{:016x}.", fnv1a(name));
    let label = format!("{family}{handle}");
    let record = loop {
        match client.named(&label) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            found => break found?.get()?,
        }
        match client.try_put(wanted).and_then(|record| record.set_name(&label)) {
            Ok(()) => return forget_others(client, &family, &label),
            Err(error) => match error.kind() {
                ErrorKind::Conflict => {}
                // A reader may not store, and a consumer must get to a queue that fills the arena.
                ErrorKind::Denied | ErrorKind::Full | ErrorKind::ArenaFull => return Ok(()),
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

/// Deletes the records of earlier queues that had the same name.
fn forget_others(client: &Client, family: &str, label: &str) -> Result<()> {
    let labels = client.named_objects()?.into_iter().filter_map(|object| object.name);
    for other in labels.filter(|other| other.starts_with(family) && other != label) {
        // Another client may have been quicker.
        let _ = client.delete_named(&other);
    }
    Ok(())
}

/// Unlike the standard library's hash, this is the same in every program.
fn fnv1a(text: &str) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    text.bytes().fold(0xcbf2_9ce4_8422_2325, step)
}
