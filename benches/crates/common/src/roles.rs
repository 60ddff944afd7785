//! What a process does, the same way over every transport.

use serde_json::json;

use crate::{Job, Result, Role, Transport, crowd, payload, report, rest, timing};

const OUT: &str = "out";
const BACK: &str = "back";

/// Receivers open first, because a sender may wait for its subscribers.
pub fn play(job: &Job, transport: &impl Transport) -> Result {
    match job.role {
        Role::Produce => (0..).try_for_each(transport.sender(OUT)?),
        Role::Consume => {
            let mut receive = in_order(transport, OUT)?;
            timing::rate(job, &mut receive)?;
            rest()
        }
        Role::Ping => {
            let (mut receive, mut send) = (in_order(transport, BACK)?, transport.sender(OUT)?);
            timing::latency(job, |sequence| send(sequence).and_then(|()| receive(sequence)))?;
            rest()
        }
        Role::Echo => {
            let (mut receive, mut send) = (in_order(transport, OUT)?, transport.sender(BACK)?);
            (0..).try_for_each(|sequence| receive(sequence).and_then(|()| send(sequence)))
        }
        Role::Churn => {
            // Only one process on both ends keeps the backlog at an exact length.
            let (mut receive, mut send) = (in_order(transport, OUT)?, transport.sender(OUT)?);
            (0..job.count).try_for_each(&mut send)?;
            timing::rate(job, |oldest| send(oldest + job.count).and_then(|()| receive(oldest)))?;
            rest()
        }
        Role::Feed => crowd::feed(job, transport),
        Role::Drain => crowd::drain(job, transport),
        Role::Burst => {
            report(json!({}));
            let (mut receive, mut send) = (in_order(transport, OUT)?, transport.sender(OUT)?);
            (0..job.depth).try_for_each(&mut send)?;
            (0..job.depth).try_for_each(&mut receive)?;
            // Connecting counts, since a transport may prepare its memory then.
            report(json!({ "rate": job.depth as f64 / job.started.elapsed().as_secs_f64() }));
            rest()
        }
        _ => Err("only brokerd has this role".into()),
    }
}

/// Gives a function that waits for one message, and fails unless it has that number.
fn in_order(transport: &impl Transport, channel: &str) -> Result<impl FnMut(u64) -> Result> {
    let mut receive = transport.receiver(channel)?;
    Ok(move |sequence| payload::expect(receive()?, sequence))
}
