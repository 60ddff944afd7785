//! Taking the state directory, from the last daemon or afresh.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use super::EventLoop;
use crate::server::Error;
use crate::server::disk::StateDir;
use crate::server::error::Context;
use crate::server::inherited::STATE_LOCK;
use crate::server::namespace::Namespace;

impl EventLoop {
    /// The directory that inherited namespaces have, else the config's. `kept` may be its lock.
    pub(super) fn take_state_dir(&mut self, kept: Option<OwnedFd>) -> Result<(), Error> {
        let inherited = self.namespaces.iter().find_map(Namespace::state_dir).map(PathBuf::from);
        let is_optional = inherited.is_none() && !self.namespaces.is_empty();
        let path = inherited.or_else(|| self.config.state_dir.clone());
        match path.map(|path| self.lock_state_dir(path, kept)).transpose() {
            // A mistake in the config must not cost the messages of a daemon that has died.
            Err(error) if is_optional => tracing::error!("no queue can be durable: {error}"),
            state_dir => self.state_dir = state_dir?,
        }
        let Some(state_dir) = &self.state_dir else { return Ok(()) };
        for namespace in self.namespaces.iter_mut().filter(|it| it.state_dir().is_none()) {
            if let Err(error) = namespace.load(&state_dir.path, Arc::clone(&self.waker)) {
                let name = namespace.name();
                tracing::error!("no queue in {name:?} can be durable until a stop: {error}");
            }
        }
        Ok(())
    }

    fn lock_state_dir(&self, path: PathBuf, kept: Option<OwnedFd>) -> Result<StateDir, Error> {
        let had_one = kept.is_some();
        if let Some(state_dir) = kept.and_then(|kept| StateDir::adopt(&path, kept)) {
            return Ok(state_dir);
        }
        let state_dir = StateDir::lock(&path)?;
        if let Some(fd_store) = self.manager.fd_store() {
            if had_one {
                fd_store.forget(STATE_LOCK);
            }
            fd_store.keep(STATE_LOCK, &[state_dir.as_fd()]).cannot("have the lock kept")?;
        }
        Ok(state_dir)
    }
}
