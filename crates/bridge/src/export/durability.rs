//! Whether a stream keeps a message as safely as a durable queue does.

use anyhow::{Result, bail};
use async_nats::jetstream::stream::{self, PersistenceMode, StorageType};

use crate::config::Nats;
use crate::nats::Link;

const REPLICATE: &str = "use a stream on a cluster, with `replicas = 3`";

/// Fails if a power cut could undo what the stream has confirmed.
pub fn check(stream: &stream::Config, nats: &Nats, link: &Link) -> Result<()> {
    let (flaw, remedy) = if stream.storage == StorageType::Memory {
        ("is kept in memory", "use one with file storage".into())
    } else if stream.num_replicas > 1 {
        return Ok(());
    } else if !nats.syncs_always {
        (
            "has one replica, which confirms a message before it is on disk",
            format!(
                "{REPLICATE}, or give the server `sync_interval: always` and the bridge \
                 `nats.syncs_always = true`"
            ),
        )
    } else if !link.client.is_server_compatible(2, 10, 0) {
        (
            "is on a server before 2.10, which cannot sync always",
            format!("upgrade it, or {REPLICATE}"),
        )
    } else if stream.persist_mode == Some(PersistenceMode::Async) {
        ("has the `persist_mode` async, which does not sync always", "use one without it".into())
    } else {
        return Ok(());
    };
    bail!(
        "the queue is durable and is not exported, since the stream {:?} {flaw}; {remedy}",
        stream.name
    )
}
