//! The [permits](brokerd_protocol::shared::permit) by which timed puts can be withdrawn.

use std::collections::BTreeMap;

use brokerd_protocol::shared::permit::{self, Withdrawn};
use brokerd_protocol::shared::region::Region;
use brokerd_protocol::{Error, ErrorKind, Ticket};

use crate::connection::deadline::unanswered;

#[derive(Default)]
pub struct Permits {
    /// By put: its permit, and how many messages it has.
    issued: BTreeMap<u64, (Ticket, u64)>,
    /// Permits that are finished with, and the messages that each was for.
    spent: Vec<(Ticket, u64)>,
    /// How many words have ever been used for permits.
    used: usize,
}

impl Permits {
    /// A permit for the put `id` of `len` messages, unless there are no rings or all are in use.
    pub fn issue(&mut self, region: Option<&Region>, id: u64, len: u64) -> Option<Ticket> {
        let region = region?;
        let permit = match self.spent.pop() {
            Some((last, len)) => permit::renew(region.word(last.index()), last, len),
            None => {
                let index = permit::WORDS.clone().nth(self.used)?;
                self.used += 1;
                Ticket::new(index, 0)
            }
        };
        self.issued.insert(id, (permit, len));
        Some(permit)
    }

    /// The daemon has finished with the put, or will never see it.
    #[inline]
    pub fn settle(&mut self, id: u64) {
        self.spent.extend(self.issued.remove(&id));
    }

    /// Stops a put where it is. It is a success if all of it had gone in.
    pub fn withdraw(&mut self, region: Option<&Region>, id: u64) -> Result<(), Error> {
        let (Some(region), Some(&(permit, len))) = (region, self.issued.get(&id)) else {
            return Err(unanswered(ErrorKind::OutcomeUnknown));
        };
        match permit::withdraw(region.word(permit.index()), permit) {
            Withdrawn { await_sync: true, .. } => Err(unanswered(ErrorKind::OutcomeUnknown)),
            Withdrawn { admitted, .. } if admitted == len => Ok(()),
            Withdrawn { admitted, .. } => {
                // A word that the daemon has moved is not reused before its answer, since a daemon
                // that recovers from a crash may have to read it again.
                if admitted == 0 {
                    self.settle(id);
                }
                Err(unanswered(ErrorKind::Full).with_count(admitted as usize))
            }
        }
    }
}
