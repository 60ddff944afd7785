//! Inheriting what an earlier daemon has left with the manager.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use super::error::Context;
use super::manager::{Keeper, Manager};
use super::namespace::{Namespace, Remains};
use super::{Error, program};
use crate::store::snapshot::{self, Form};

/// The name of a listener that the daemon has bound itself.
pub(super) const LISTENER: &str = "listener";

/// The name of the descriptor that locks the state directory.
pub(super) const STATE_LOCK: &str = "state";

#[derive(Default)]
pub(super) struct Estate {
    pub namespaces: Vec<Namespace>,
    pub listener: Option<OwnedFd>,
    pub state_lock: Option<OwnedFd>,
    /// The earlier daemon stopped on purpose.
    pub is_handover: bool,
    /// The first part of the store that no namespace has had.
    pub next_part: usize,
}

/// Each build has its program kept, since no other can replay its journal.
fn program_name(build: u64) -> String {
    format!("x{build:x}")
}

impl Estate {
    /// If this build cannot read it all, the process becomes the program that wrote it.
    pub fn claim(manager: &mut Manager, waker: &Arc<mio::Waker>) -> Result<Self, Error> {
        let Some(keeper) = manager.keeper() else { return Ok(Self::default()) };
        let mut estate = Self::default();
        let mut found = Vec::new();
        for number in keeper.parts_in(&manager.files) {
            let part = keeper.part(number);
            let remains = Remains::find(&part, &manager.files).cannot("open the kept state")?;
            estate.is_handover |= remains.iter().any(|kept| kept.header.form() == Form::Portable);
            estate.next_part = number + 1;
            let load = |remains: Remains| {
                let build = remains.header.build;
                remains.load().map_err(|cause| fall_back(&keeper, manager, build, cause))
            };
            found.push((part, remains.map(load).transpose()?));
        }

        let own = program_name(snapshot::build());
        if keeper.find(&own, &manager.files).is_none() {
            let kept = program::running().and_then(|file| keeper.keep(&own, &[file.as_fd()]));
            kept.cannot("have the program kept")?;
        }
        for (part, loaded) in found {
            let files = part.take_from(&mut manager.files);
            let Some(loaded) = loaded else {
                files.keys().for_each(|name| part.forget(name));
                continue;
            };
            let recovered = loaded.recover(files, part, Arc::clone(waker));
            estate.namespaces.extend(recovered.cannot("recover the kept state")?);
        }
        let mut rest = keeper.take_from(&mut manager.files);
        estate.listener = rest.remove(LISTENER).and_then(|mut files| files.pop());
        estate.state_lock = rest.remove(STATE_LOCK).and_then(|mut files| files.pop());
        rest.keys().filter(|&name| *name != own).for_each(|name| keeper.forget(name));
        Ok(estate)
    }
}

/// Returns only if there is no earlier program left to try.
fn fall_back(keeper: &Keeper, manager: &Manager, build: u64, cause: io::Error) -> Error {
    match keeper.find(&program_name(build), &manager.files) {
        Some(earlier) if build != snapshot::build() && !program::is_fallback() => {
            tracing::info!(
                "running the brokerd that left the state, as this one cannot read it: {cause}"
            );
            program::exec(Some(earlier.as_fd()), &manager.files)
        }
        _ => Error::new(format!(
            "cannot read the state that was kept: {cause}; stop the service to start afresh"
        )),
    }
}
