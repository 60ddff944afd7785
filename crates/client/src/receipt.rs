//! Receipts: how a producer learns that its messages are finished.

use crate::{Client, Receipt, Result};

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
