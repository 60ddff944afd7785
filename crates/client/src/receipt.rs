//! Receipts: how a producer learns that its messages are finished.

use brokerd_protocol::Fate;

use crate::{Client, Result};

/// Says that a message which [asked for it](crate::Envelope::receipt) has left its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// The number that the message was put with.
    pub number: u64,
    /// How it left.
    pub fate: Fate,
}

impl Client {
    /// Takes the receipts for this client's messages, and waits until there is at least one.
    pub fn receipts(&self) -> Result<Vec<Receipt>> {
        self.connection().block_on(self.receipts_async())
    }

    /// [`receipts`](Self::receipts) as a future. Dropping it loses none.
    pub async fn receipts_async(&self) -> Result<Vec<Receipt>> {
        self.connection().until(|session| session.take_receipts()).await
    }
}
