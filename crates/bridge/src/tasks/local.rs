//! Hands a task that cannot cross to a worker on its own machine.
//!
//! A worker cannot decline a task without costing it an attempt. So the bridge submits a copy, and
//! takes no tasks until another worker has begun that.

use std::time::Duration;

use anyhow::{Result, ensure};
use brokerd_client::{Client, Envelope, Message, Ref};
use tokio::time::sleep;

use super::attempt::{Attempt, Call};
use super::roster::{Member, Roster};

const LOOK_INTERVAL: Duration = Duration::from_millis(2);

/// The results of the copy once it has ended, or `None` if its worker was lost.
pub async fn run(
    client: &Client,
    roster: &Roster,
    member: &Member,
    call: &Call,
    arguments: Message,
    inputs: &[Ref],
) -> Result<Option<Vec<Ref>>> {
    let envelope = Envelope::new().encoding(arguments.encoding());
    let contained = arguments.contained().iter().map(|hold| hold.handle());
    let envelope = contained.fold(envelope, Envelope::containing);
    let pause = roster.pause();
    let mut attempt = Attempt::submit(client, call, envelope.wrap(arguments), inputs).await?;
    while !attempt.has_begun()? {
        let workers = client.function(&call.function).workers()?;
        ensure!(workers > roster.count(&call.function), "start a worker on its own machine");
        sleep(LOOK_INTERVAL).await;
    }
    let _slot = roster.add_slot(member);
    drop(pause);
    Ok(attempt.outcomes().await?.map(|_| attempt.results.clone()))
}
