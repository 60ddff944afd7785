//! What a process does, the same way over every transport.

use crate::{Job, Result, Role, Transport, rest, timing};

const OUT: &str = "out";
const BACK: &str = "back";

/// Receivers open first, because a sender may wait for its subscribers.
pub fn play(job: &Job, transport: &impl Transport) -> Result {
    match job.role {
        Role::Produce => (0..).try_for_each(transport.sender(OUT)?),
        Role::Consume => {
            let mut receive = transport.receiver(OUT)?;
            timing::rate(job, &mut receive)?;
            rest()
        }
        Role::Ping => {
            let (mut receive, mut send) = (transport.receiver(BACK)?, transport.sender(OUT)?);
            timing::latency(job, |sequence| send(sequence).and_then(|()| receive(sequence)))?;
            rest()
        }
        Role::Echo => {
            let (mut receive, mut send) = (transport.receiver(OUT)?, transport.sender(BACK)?);
            (0..).try_for_each(|sequence| receive(sequence).and_then(|()| send(sequence)))
        }
        Role::Churn => {
            // Only one process on both ends keeps the backlog at an exact length.
            let (mut receive, mut send) = (transport.receiver(OUT)?, transport.sender(OUT)?);
            (0..job.count).try_for_each(&mut send)?;
            timing::rate(job, |oldest| send(oldest + job.count).and_then(|()| receive(oldest)))?;
            rest()
        }
        _ => Err("only brokerd has this role".into()),
    }
}
