//! The routes of services and of tasks.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::file::{self, Subject};

/// What is offered to other machines, or used from them.
pub struct Share {
    pub role: Role,
    pub kind: Kind,
    /// Of a service, a function or a module.
    pub name: String,
    pub subject: String,
    /// Whether to let pickles in. By default, only from servers that admit no strangers.
    pub pickle: Option<bool>,
    pub sequence_idle: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Offer,
    Use,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Service,
    Tasks,
}

impl Kind {
    fn key(self) -> &'static str {
        match self {
            Self::Service => "service",
            Self::Tasks => "tasks",
        }
    }
}

impl Share {
    pub(super) fn all(offers: Vec<file::Share>, uses: Vec<file::Share>) -> Result<Vec<Self>> {
        let offers = offers.into_iter().map(|file| Self::new(Role::Offer, file));
        let uses = uses.into_iter().map(|file| Self::new(Role::Use, file));
        let shares: Vec<Self> = offers.chain(uses).collect::<Result<_>>()?;
        for (index, share) in shares.iter().enumerate() {
            for earlier in shares[..index].iter().filter(|earlier| earlier.overlaps(share)) {
                ensure!(
                    earlier.role == Role::Offer
                        && share.role == Role::Offer
                        && earlier.subject != share.subject,
                    "it would both {earlier} and {share}, so work could circle; keep one"
                );
            }
        }
        Ok(shares)
    }

    fn new(role: Role, file: file::Share) -> Result<Self> {
        let (kind, name) = match (file.service, file.tasks) {
            (Some(name), None) => (Kind::Service, name.0),
            (None, Some(name)) => (Kind::Tasks, name.0),
            _ => bail!("give each [[offer]] and each [[use]] either a `service` or `tasks`"),
        };
        ensure!(
            file.sequence_idle.is_none() || (role, kind) == (Role::Use, Kind::Service),
            "the route of {name:?} has a `sequence_idle`, which only the [[use]] of a service takes"
        );
        let subject = file
            .subject
            .map_or_else(|| Subject::try_from(format!("brokerd.{}.{name}", kind.key())), Ok);
        let subject = subject.map_err(anyhow::Error::msg)?.0;
        let sequence_idle = file.sequence_idle.map(|it| it.0);
        Ok(Self { role, kind, name, subject, pickle: file.pickle, sequence_idle })
    }

    /// Whether a name is the route's own, or that of a function in its module.
    pub fn covers(&self, name: &str) -> bool {
        let is_member = |rest: &str| self.kind == Kind::Tasks && rest.starts_with('.');
        name.strip_prefix(&self.name).is_some_and(|rest| rest.is_empty() || is_member(rest))
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.kind == other.kind && (self.covers(&other.name) || other.covers(&self.name))
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { name, subject, .. }, kind) = (self, self.kind.key());
        match self.role {
            Role::Offer => write!(f, "offer {kind} {name:?} on {subject:?}"),
            Role::Use => write!(f, "use {kind} {name:?} from {subject:?}"),
        }
    }
}
