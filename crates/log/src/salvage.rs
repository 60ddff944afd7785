//! Copying what can still be read of a damaged log into a new one.

use std::collections::BTreeSet;
use std::io;

use brokerd_protocol::Settings;
use brokerd_protocol::wire::write_map;

use crate::append::Log;
use crate::change::{Arrival, Change, Contents, Definition, Phase};
use crate::folder::Folder;
use crate::scan::Catalog;

const GROUP_BYTES: u64 = 4 << 20;

/// Fills the empty `log`, and returns the names made up for queues whose own were lost.
pub fn salvage<F: Folder>(damaged: &mut Catalog<F>, log: &mut Log<F>) -> io::Result<Vec<String>> {
    let no_arena = |_, _: &mut [u8]| Err(io::ErrorKind::Unsupported.into());
    let mut commit = |changes| log.commit(changes, &no_arena).map_err(|failure| failure.cause);
    let definitions = damaged.index.queues.values().cloned();
    let mut changes: Vec<Change> = definitions.map(Box::new).map(Change::Define).collect();
    let mut known: BTreeSet<u64> = damaged.index.queues.keys().copied().collect();
    let (mut names, mut len) = (Vec::new(), 0);
    for segment in damaged.numbers() {
        for entry in damaged.entries_in(segment).map_err(io::Error::other)? {
            let (metadata, payload) = damaged.whole_message(entry)?;
            if known.insert(metadata.queue) {
                let definition = make_up(metadata.queue);
                names.push(definition.name.clone());
                changes.push(Change::Define(Box::new(definition)));
            }
            let contents = Contents::Bytes(payload.into());
            changes.push(Change::Put(Box::new(Arrival { metadata, contents, may_fail: false })));
            len += entry.put.len;
            if len >= GROUP_BYTES {
                commit(std::mem::take(&mut changes))?;
                len = 0;
            }
        }
    }
    commit(changes)?;
    log.tidy().map(|()| names)
}

/// For a queue whose definition is lost.
fn make_up(number: u64) -> Definition {
    let (name, mut settings) = (format!("salvaged-{number}"), Vec::new());
    write_map(&Settings::new(), &mut settings);
    Definition { number, name, phase: Phase::Open, settings, owner: None }
}
