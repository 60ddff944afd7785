//! All of the daemon's reports together, for `top` and `metrics`.

use brokerd_client::{Client, ClientInfo, ObjectInfo, QueueInfo, SchedulerInfo, Status};
use serde::Serialize;

use super::failure::Result;

/// The daemon serves others between the pages of a listing, so this is not one instant.
#[derive(Debug, Serialize)]
pub struct Reading {
    pub namespace: String,
    pub status: Status,
    pub queues: Vec<QueueInfo>,
    pub clients: Vec<ClientInfo>,
    pub named_objects: Vec<ObjectInfo>,
    pub scheduler: SchedulerInfo,
}

impl Reading {
    pub fn take(client: &Client) -> Result<Self> {
        Ok(Self {
            namespace: client.namespace().to_owned(),
            status: client.status()?,
            queues: client.queues()?,
            clients: client.clients()?,
            named_objects: client.named_objects()?,
            scheduler: client.scheduler_info()?,
        })
    }
}
