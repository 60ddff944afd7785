//! Inheriting what an earlier daemon has left with the manager.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use super::Error;
use super::error::Context;
use super::manager::{FdStore, Manager};
use super::namespace::{KeptNamespace, Namespace};
use super::program::{self, Choice};
use crate::store::snapshot::{self, Form};

/// The name of a listener that the daemon has bound itself.
pub(super) const LISTENER: &str = "listener";

/// The name of the descriptor that locks the state directory.
pub(super) const STATE_LOCK: &str = "state";

#[derive(Default)]
pub(super) struct Inherited {
    pub namespaces: Vec<Namespace>,
    pub listener: Option<OwnedFd>,
    pub state_lock: Option<OwnedFd>,
    /// The earlier daemon stopped on purpose.
    pub is_handover: bool,
    /// The first [part](FdStore::part) of the descriptor store that no namespace has had.
    pub next_part: usize,
}

/// The name under which a build keeps its own executable, since no other can replay its journal.
fn program_name(build: u64) -> String {
    format!("x{build:x}")
}

impl Inherited {
    /// If this build cannot or should not read it all, the process becomes the program that wrote
    /// it.
    pub fn claim(manager: &mut Manager, waker: &Arc<mio::Waker>) -> Result<Self, Error> {
        let Some(fd_store) = manager.fd_store() else { return Ok(Self::default()) };
        let mut inherited = Self::default();
        let mut found = Vec::new();
        for number in fd_store.parts_in(&manager.files) {
            let part = fd_store.part(number);
            let kept = KeptNamespace::find(&part, &manager.files).cannot("open the kept state")?;
            inherited.is_handover |= kept.iter().any(|kept| kept.header.form() == Form::Handover);
            inherited.next_part = number + 1;
            let load = |kept: KeptNamespace| {
                let build = kept.header.build;
                if manager.choice == Choice::BuiltIn {
                    make_way(&fd_store, manager, build, "this one is only the supervisor's");
                }
                kept.load().map_err(|cause| {
                    let reason = format!(
                        "this one cannot read it: {cause}; to upgrade, run `brokerctl restart`, and \
                         if that is refused, follow the steps in the changelog"
                    );
                    make_way(&fd_store, manager, build, &reason);
                    let advice = "to start afresh, stop the service and empty its descriptor store";
                    Error::new(format!("cannot read the state that was kept: {cause}; {advice}"))
                })
            };
            found.push((part, kept.map(load).transpose()?));
        }

        let own = program_name(snapshot::build());
        if fd_store.find(&own, &manager.files).is_none() {
            let kept = program::running().and_then(|file| fd_store.keep(&own, &[file.as_fd()]));
            kept.cannot("have the program kept")?;
        }
        // This starts a thread, so it comes after `make_way`, whose exec allows no other thread.
        let _progress = found.first().and_then(|_| manager.extend_start());
        for (part, loaded) in found {
            let files = part.take_from(&mut manager.files);
            let Some(loaded) = loaded else {
                files.keys().for_each(|name| part.forget(name));
                continue;
            };
            let recovered = loaded.recover(files, part, Arc::clone(waker));
            inherited.namespaces.extend(recovered.cannot("recover the kept state")?);
        }
        let mut rest = fd_store.take_from(&mut manager.files);
        inherited.listener = rest.remove(LISTENER).and_then(|mut files| files.pop());
        inherited.state_lock = rest.remove(STATE_LOCK).and_then(|mut files| files.pop());
        rest.keys().filter(|&name| *name != own).for_each(|name| fd_store.forget(name));
        Ok(inherited)
    }
}

/// Execs the program that is `build`, if that is another one and has been kept.
fn make_way(fd_store: &FdStore, manager: &Manager, build: u64, reason: &str) {
    if build != snapshot::build()
        && manager.choice != Choice::Fallback
        && let Some(kept) = fd_store.find(&program_name(build), &manager.files)
    {
        tracing::info!("running the brokerd that left the state, as {reason}");
        program::exec(Some(kept.as_fd()), &manager.files)
    }
}
