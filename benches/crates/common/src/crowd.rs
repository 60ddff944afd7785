//! Any number of producers and consumers. Each counts in a tally, and the harness keeps the time.

use crate::{Job, Result, Tally, Transport};

/// A message's number has its producer above this many bits.
const SEQUENCE_BITS: u32 = 48;

/// One channel for all, or one for each consumer if they cannot compete.
fn channels(job: &Job) -> Vec<String> {
    if job.dealt {
        (0..job.consumers).map(|consumer| format!("out-{consumer}")).collect()
    } else {
        vec!["out".into()]
    }
}

pub fn feed(job: &Job, transport: &impl Transport) -> Result {
    let channels = channels(job);
    let mut senders =
        channels.iter().map(|name| transport.sender(name)).collect::<Result<Vec<_>>>()?;
    let tally = Tally::open(job, job.consumers + job.index)?;
    let (producer, mut sent) = ((job.index as u64) << SEQUENCE_BITS, 0);
    loop {
        for send in &mut senders {
            tally.set(sent);
            send(producer | sent)?;
            sent += 1;
        }
    }
}

/// Checks that each producer's messages come in order, and without gaps if nobody else takes any.
pub fn drain(job: &Job, transport: &impl Transport) -> Result {
    let channels = channels(job);
    let mut receive = transport.receiver(&channels[job.index % channels.len()])?;
    let tally = Tally::open(job, job.index)?;
    let mut due: Vec<_> = (0..job.producers as u64).map(|index| index << SEQUENCE_BITS).collect();
    (0..).try_for_each(|received| {
        tally.set(received);
        let number = receive()?;
        let due = due.get_mut((number >> SEQUENCE_BITS) as usize).ok_or("no such producer")?;
        if number < *due || (number > *due && job.consumers == 1) {
            return Err(format!("expected message {due:#x}, got {number:#x}").into());
        }
        *due = number + 1;
        Ok(())
    })
}
