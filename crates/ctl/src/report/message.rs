//! A message as JSON.

use std::collections::BTreeMap;
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use brokerd_client::{Encoding, Message, MessageId};
use serde::Serialize;

pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

#[derive(Serialize)]
pub struct MessageReport<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    put_at: Option<String>,
    /// Unless it is plain bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    encoding: Option<Encoding>,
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
        Self {
            id: None,
            put_at: None,
            encoding: None,
            size: bytes.len(),
            attempt: 1,
            priority: 0,
            headers: BTreeMap::new(),
            payload,
        }
    }

    /// Adds what the daemon knows of a message in a queue.
    pub fn known_as(self, id: MessageId, put_at: SystemTime) -> Self {
        Self { id: Some(id.to_string()), put_at: Some(timestamp(put_at)), ..self }
    }
}

impl<'a> From<&'a Message> for MessageReport<'a> {
    fn from(message: &'a Message) -> Self {
        Self {
            encoding: Some(message.encoding()).filter(|&it| it != Encoding::RAW),
            attempt: message.attempt(),
            priority: message.priority(),
            headers: message.headers().collect(),
            ..Self::plain(message)
        }
    }
}
