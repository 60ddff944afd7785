//! All of the daemon's reports together, for `top` and `metrics`.

use brokerd_client::{Client, ClientInfo, QueueInfo, Status};
use serde::Serialize;

use super::failure::Result;

/// The daemon serves others between the pages of a listing, so this is not one instant.
#[derive(Serialize)]
pub struct Reading {
    pub namespace: String,
    pub status: Status,
    pub queues: Vec<QueueInfo>,
    pub clients: Vec<ClientInfo>,
}

impl Reading {
    pub fn take(client: &Client) -> Result<Self> {
        Ok(Self {
            namespace: client.namespace().to_owned(),
            status: client.status()?,
            queues: client.queues()?,
            clients: client.clients()?,
        })
    }
}
