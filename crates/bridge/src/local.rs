//! The daemon's end of a route.

use std::time::Duration;

use anyhow::Result;
use brokerd_client::{Client, ErrorKind, Queue, QueueInfo};
use tokio::time::sleep;

use crate::config::Config;

const LOOK_INTERVAL: Duration = Duration::from_millis(100);

pub fn connect(config: &Config) -> Result<Client> {
    let mut options = Client::options();
    if let Some(socket) = &config.socket {
        options = options.socket(socket);
    }
    if let Some(namespace) = &config.namespace {
        options = options.namespace(namespace);
    }
    Ok(options.connect()?)
}

/// Connects, and waits until the queue exists and `obstacle` names nothing to wait for.
///
/// The bridge creates no queue: its settings would conflict with those that the programs ask for.
pub async fn open(
    config: &Config,
    name: &str,
    obstacle: impl Fn(&QueueInfo) -> Option<&'static str>,
) -> Result<Queue> {
    let (client, mut said) = (connect(config)?, "");
    loop {
        let reason = match client.existing_queue(name) {
            Ok(queue) => match obstacle(&queue.info()?) {
                Some(reason) => reason,
                None => return Ok(queue),
            },
            Err(error) if error.kind() == ErrorKind::NotFound => "no program has created it yet",
            Err(error) => return Err(error.into()),
        };
        if std::mem::replace(&mut said, reason) != reason {
            tracing::info!("waiting for the queue: {reason}");
        }
        sleep(LOOK_INTERVAL).await;
    }
}
