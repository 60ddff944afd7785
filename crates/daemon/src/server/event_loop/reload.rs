//! Changing the config of a daemon that runs.

use std::sync::{Arc, mpsc};

use brokerd_protocol::error;

use super::{EventLoop, spilling};
use crate::config::{Config, Plan, memory};
use crate::server::connection::Connection;
use crate::server::namespace::Namespace;
use brokerd_core::Access;
use brokerd_units::format_size;

/// A new config, or why there is none.
pub(super) type Reload = Result<Config, String>;

fn resize(namespace: &mut Namespace, budget: u64) {
    if budget == namespace.budget() {
        return;
    }
    let name = namespace.name();
    let [has, wanted, room, memory_text] =
        [namespace.budget(), budget, namespace.max_budget(), memory()].map(format_size);
    let keeps = format!("namespace {name:?} keeps its budget of {has} instead of {wanted}");
    if budget > namespace.budget().max(memory()) {
        tracing::warn!("{keeps}, because the machine or the cgroup allows only {memory_text}");
    } else if budget > namespace.max_budget() {
        tracing::warn!(
            "{keeps}, because its arena has room for {room} (see max_arena_size); for more, stop and start the daemon"
        );
    } else if let largest = namespace.largest_payload()
        && budget < namespace.budget()
        && largest > budget / 8 * 7
    {
        let largest = format_size(largest);
        tracing::warn!(
            "{keeps}, because a payload of up to {largest} could not be read; reload again once that is gone"
        );
    } else {
        tracing::info!("namespace {name:?} now has a budget of {wanted}, in place of {has}");
        namespace.set_budget(budget);
    }
}

impl EventLoop {
    /// A function by which another thread hands the loop a config that it has read.
    pub fn reloader(&mut self) -> impl Fn(Reload) + Send + use<> {
        let ((sender, reloads), waker) = (mpsc::channel(), Arc::clone(&self.waker));
        self.reloads = Some(reloads);
        move |reload| {
            let _ = sender.send(reload);
            let _ = waker.wake();
        }
    }

    pub(super) fn apply_reloads(&mut self) {
        while let Some(reload) = self.reloads.as_ref().and_then(|reloads| reloads.try_recv().ok()) {
            self.manager.reloading();
            match reload.and_then(|config| self.reconfigure(&config)) {
                Ok(()) => {
                    tracing::info!("reloaded the config");
                    self.manager.ready("running");
                }
                Err(cause) => {
                    tracing::error!("keeping the old config: {cause}");
                    self.manager.ready("running with the old config, as a reload failed");
                }
            }
        }
    }

    pub(super) fn reconfigure(&mut self, config: &Config) -> Result<(), String> {
        let plans = config.plans()?;
        self.add_namespaces(&plans, config)?;
        if config.socket != self.config.socket {
            let path = &self.listener.path;
            tracing::warn!("socket cannot change until the daemon is stopped, and stays {path:?}");
        }
        let wanted = config.state_dir.as_ref().and_then(|path| std::path::absolute(path).ok());
        if wanted.as_ref() != self.state_dir.as_ref().map(|state_dir| &state_dir.path) {
            let event = if self.state_dir.is_some() { "stopped" } else { "restarted" };
            tracing::warn!("state_dir cannot change until the daemon is {event}");
        }
        if let Some(state_dir) = &self.state_dir {
            state_dir.warn_of_others(self.namespaces.iter().map(Namespace::name));
        }
        if config.spill_dir != self.config.spill_dir
            && self.namespaces.iter().any(|it| it.spill_file().is_some())
        {
            tracing::warn!("spill_dir cannot change until the daemon is stopped");
        }
        if config.log_format != self.config.log_format {
            tracing::warn!("log_format cannot change without a restart");
        }
        for namespace in &mut self.namespaces {
            let name = namespace.name();
            let Some(plan) = plans.iter().find(|plan| plan.name == name) else {
                tracing::warn!(
                    "namespace {name:?} cannot go until the daemon is stopped; it keeps its messages, and \
                     admits only root and the daemon's user"
                );
                namespace.abandon();
                continue;
            };
            resize(namespace, plan.budget);
            spilling::arrange(namespace, config);
            namespace.configure(plan.config);
        }
        self.listener.open_to(config.audience());
        self.expel_outsiders();
        Ok(())
    }

    /// Creates those that are new.
    fn add_namespaces(&mut self, plans: &[Plan<'_>], config: &Config) -> Result<(), String> {
        // A namespace that a reload adds may load a long log, while the watchdog goes unfed.
        let is_reload = self.reloads.is_some() && self.state_dir.is_some();
        let _progress = is_reload.then(|| self.manager.extend_start());
        let is_new = |plan: &&Plan<'_>| self.namespaces.iter().all(|old| old.name() != plan.name);
        let cannot = |name: &str, cause| format!("cannot create namespace {name:?}: {cause}");
        let create = |plan: &Plan<'_>| {
            let mut namespace =
                Namespace::new(plan.name, plan.budget, plan.max_budget, Arc::clone(&self.waker))
                    .map_err(|cause| cannot(plan.name, cause))?;
            spilling::arrange(&mut namespace, config);
            if let Some(state_dir) = &self.state_dir {
                let loaded = namespace.load(&state_dir.path, Arc::clone(&self.waker));
                loaded.map_err(|error| error.to_string())?;
            }
            Ok(namespace)
        };
        let added: Vec<_> =
            plans.iter().filter(is_new).map(create).collect::<Result<_, String>>()?;
        for mut namespace in added {
            if let Some(fd_store) = self.manager.fd_store() {
                self.next_part += 1;
                let kept = namespace.keep(fd_store.part(self.next_part - 1));
                kept.map_err(|cause| cannot(namespace.name(), cause))?;
            }
            self.namespaces.push(namespace);
        }
        Ok(())
    }

    /// Drops the clients that came in with more access than they would be given now.
    pub(super) fn expel_outsiders(&mut self) {
        let is_outsider = |connection: &Connection| {
            connection.member.is_some_and(|member| {
                let namespace = &self.namespaces[member.namespace];
                let access = namespace.members().access_of(&connection.credentials);
                let given = namespace.session(member.client).admission.access;
                access != Some(Access::Member) && access != Some(given)
            })
        };
        let fault = error!(Denied, "the daemon's config no longer gives this user that access");
        for (key, connection) in self.connections.iter_mut() {
            if is_outsider(connection) {
                // The next turn closes it, once the puts that have returned are applied.
                connection.fault = Some(fault.clone());
                connection.socket.is_readable = true;
                if !std::mem::replace(&mut connection.is_active, true) {
                    self.active.push(key);
                }
            }
        }
    }
}
