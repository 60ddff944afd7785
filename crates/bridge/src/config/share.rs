//! The routes of services.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::file::{self, Subject};

/// A service that is offered to other machines, or used from them.
pub struct Share {
    pub role: Role,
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
        let name = file.service.0;
        ensure!(
            file.sequence_idle.is_none() || role == Role::Use,
            "the route of {name:?} has a `sequence_idle`, which only the [[use]] of a service takes"
        );
        let subject =
            file.subject.map_or_else(|| Subject::try_from(format!("brokerd.service.{name}")), Ok);
        let subject = subject.map_err(anyhow::Error::msg)?.0;
        let sequence_idle = file.sequence_idle.map(|it| it.0);
        Ok(Self { role, name, subject, pickle: file.pickle, sequence_idle })
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, subject, .. } = self;
        match self.role {
            Role::Offer => write!(f, "offer service {name:?} on {subject:?}"),
            Role::Use => write!(f, "use service {name:?} from {subject:?}"),
        }
    }
}
