//! A message as JSON.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use brokerd_client::Message;
use serde::Serialize;

#[derive(Serialize)]
pub struct MessageReport<'a> {
    size: usize,
    attempt: u32,
    priority: i64,
    headers: BTreeMap<&'a str, &'a str>,
    #[serde(flatten)]
    payload: Payload<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Payload<'a> {
    Text(&'a str),
    Base64(String),
}

impl<'a> MessageReport<'a> {
    /// Bytes that came without an envelope.
    pub fn plain(bytes: &'a [u8]) -> Self {
        let payload = str::from_utf8(bytes)
            .map_or_else(|_| Payload::Base64(BASE64_STANDARD.encode(bytes)), Payload::Text);
        Self { size: bytes.len(), attempt: 1, priority: 0, headers: BTreeMap::new(), payload }
    }
}

impl<'a> From<&'a Message> for MessageReport<'a> {
    fn from(message: &'a Message) -> Self {
        Self {
            attempt: message.attempt(),
            priority: message.priority(),
            headers: message.headers().collect(),
            ..Self::plain(message)
        }
    }
}
