//! Inheriting what an earlier daemon has left with the manager.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use super::Error;
use super::error::Context;
use super::manager::{Keeper, Manager};
use super::namespace::{Namespace, Remains};
use super::program::{self, Choice};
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
    /// If this build cannot or should not read it all, the process becomes the program that wrote it.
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
                if manager.choice == Choice::Deputy {
                    make_way(&keeper, manager, build, "this one is only the supervisor's");
                }
                remains.load().map_err(|cause| {
                    let reason = format!(
                        "this one cannot read it: {cause}; to upgrade, run `brokerctl restart`"
                    );
                    make_way(&keeper, manager, build, &reason);
                    let advice = "to start afresh, stop the service and empty its descriptor store";
                    Error::new(format!("cannot read the state that was kept: {cause}; {advice}"))
                })
            };
            found.push((part, remains.map(load).transpose()?));
        }

        let own = program_name(snapshot::build());
        if keeper.find(&own, &manager.files).is_none() {
            let kept = program::running().and_then(|file| keeper.keep(&own, &[file.as_fd()]));
            kept.cannot("have the program kept")?;
        }
        // Only from here, since a process with another thread could not have made way.
        let _progress = found.first().and_then(|_| manager.extend_start());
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

/// Becomes the program that is `build`, if that is another one and has been kept.
fn make_way(keeper: &Keeper, manager: &Manager, build: u64, reason: &str) {
    if build != snapshot::build()
        && manager.choice != Choice::Fallback
        && let Some(kept) = keeper.find(&program_name(build), &manager.files)
    {
        tracing::info!("running the brokerd that left the state, as {reason}");
        program::exec(Some(kept.as_fd()), &manager.files)
    }
}
