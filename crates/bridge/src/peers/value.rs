//! Payloads that leave this machine or enter it, and those that may not.

use anyhow::{Result, anyhow, ensure};
use brokerd_client::{Encoding, Envelope, Message, Wrapped};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::Body;
use crate::config::Nats;
use crate::nats::{self, UNTRUSTED_PICKLE};

/// A payload from another machine that has been let in.
pub type Value = Wrapped<Bytes>;

/// What a frame's head says about the payload in its body.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Label {
    encoding: Encoding,
    headers: Vec<(String, String)>,
}

impl Label {
    /// Takes a payload apart for a frame, with its headers. The bytes are not copied.
    pub fn split(message: Message) -> Result<(Self, Bytes)> {
        let headers = message.headers().map(|(name, value)| (name.into(), value.into())).collect();
        Self::split_bare(message).map(|(label, bytes)| (Self { headers, ..label }, bytes))
    }

    /// The same without the headers.
    pub fn split_bare(message: Message) -> Result<(Self, Bytes)> {
        Self::check(&message)?;
        Ok((Self { encoding: message.encoding(), headers: Vec::new() }, Bytes::from_owner(message)))
    }

    /// Undoes [`split`](Self::split).
    pub fn join(&self, bytes: Bytes) -> Value {
        let headers = self.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        Envelope::new().encoding(self.encoding).headers(headers).wrap(bytes)
    }

    pub fn check(message: &Message) -> Result<()> {
        ensure!(
            message.contained().is_empty(),
            "it holds a reference, an actor's handle, a generator's stream, an object or a queue, \
             which exist only on their own machine"
        );
        Ok(())
    }
}

/// Judges what comes in over one connection to NATS.
pub struct Gate<'a> {
    nats: &'a Nats,
    /// Unless the route says, this is found out at the first pickle.
    takes_pickles: OnceCell<bool>,
}

impl<'a> Gate<'a> {
    pub fn new(nats: &'a Nats, pickle: Option<bool>) -> Self {
        Self { nats, takes_pickles: OnceCell::new_with(pickle) }
    }

    pub async fn admit(&self, label: Label, body: Body) -> Result<Value> {
        let bytes = body.map_err(|size| {
            anyhow!("its {size} bytes do not fit in the arena; raise that daemon's arena size")
        })?;
        if label.encoding == Encoding::PICKLE {
            self.admit_pickle().await?;
        }
        Ok(label.join(bytes))
    }

    pub async fn admit_pickle(&self) -> Result<()> {
        let ask = || Box::pin(nats::requires_authentication(self.nats));
        ensure!(*self.takes_pickles.get_or_try_init(ask).await?, UNTRUSTED_PICKLE);
        Ok(())
    }
}
