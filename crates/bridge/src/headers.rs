//! How a message's envelope travels in NATS headers.

use std::fmt::Write;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use async_nats::header::{HeaderMap, HeaderName, NATS_MESSAGE_ID};
use base64::prelude::{BASE64_STANDARD, Engine};
use brokerd_client::{Encoding, Envelope, Message, MessageId};

const ENCODING: &str = "Brokerd-Encoding";
const PRIORITY: &str = "Brokerd-Priority";
/// When its time to live ends, in microseconds since 1970.
const EXPIRES: &str = "Brokerd-Expires";
/// The headers that NATS would change, refuse or obey: pairs in JSON, in base64.
const PACKED: &str = "Brokerd-Headers";
/// The name of the object that has the payload.
pub const OBJECT: HeaderName = HeaderName::from_static("Brokerd-Object");

const ID_BYTES: usize = 33;

const OUR_PREFIX: &str = "Brokerd-";
const SERVERS_PREFIX: &str = "Nats-";

/// Whether a header can travel as it is.
fn is_plain(name: &str, value: &str) -> bool {
    let is_token = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    let is_text = value.bytes().all(|byte| matches!(byte, b' '..=b'~')) && value.trim() == value;
    // Some servers find their own headers by a search of the whole block, values included.
    let is_reserved = name.starts_with(OUR_PREFIX)
        || name.contains(SERVERS_PREFIX)
        || value.contains(SERVERS_PREFIX);
    is_token && is_text && !is_reserved && !name.is_empty() && !value.is_empty()
}

/// What the headers of a message from the bridge, or from any other publisher, come to.
pub struct Decoded {
    pub envelope: Envelope,
    pub encoding: Encoding,
    pub expires: Option<SystemTime>,
}

/// The message's time to live counts from `claimed`.
pub fn encode(id: MessageId, message: &Message, claimed: SystemTime) -> Result<HeaderMap> {
    let mut map = HeaderMap::new();
    // `to_string` would reallocate three times.
    let mut text = String::with_capacity(ID_BYTES);
    write!(text, "{id}")?;
    map.insert(NATS_MESSAGE_ID, text);
    if message.encoding() != Encoding::RAW {
        map.insert(ENCODING, message.encoding().0.to_string());
    }
    if message.priority() != 0 {
        map.insert(PRIORITY, message.priority().to_string());
    }
    if let Some(ttl) = message.ttl() {
        let expires = claimed.duration_since(SystemTime::UNIX_EPOCH)?.saturating_add(ttl);
        map.insert(EXPIRES, expires.as_micros().min(u64::MAX.into()).to_string());
    }
    let mut packed = Vec::new();
    for (name, value) in message.headers() {
        if is_plain(name, value) {
            map.append(name, value);
        } else {
            packed.push((name, value));
        }
    }
    if !packed.is_empty() {
        map.insert(PACKED, BASE64_STANDARD.encode(serde_json::to_vec(&packed)?));
    }
    Ok(map)
}

pub fn decode(map: Option<&HeaderMap>) -> Result<Decoded> {
    let (mut encoding, mut expires) = (Encoding::RAW, None);
    let (mut envelope, mut pairs) = (Envelope::new(), Vec::<(String, String)>::new());
    for (name, values) in map.into_iter().flat_map(HeaderMap::iter) {
        let name: &str = name.as_ref();
        for value in values.iter().map(|value| value.as_str()) {
            match name {
                ENCODING => encoding = Encoding(number(name, value)?),
                EXPIRES => {
                    expires =
                        Some(SystemTime::UNIX_EPOCH + Duration::from_micros(number(name, value)?))
                }
                PRIORITY => envelope = envelope.priority(number(name, value)?),
                PACKED => pairs.extend(unpack(value).context("its packed headers are damaged")?),
                _ if name.starts_with(OUR_PREFIX) || name.starts_with(SERVERS_PREFIX) => {}
                _ => pairs.push((name.into(), value.into())),
            }
        }
    }
    pairs.sort_by(|a, b| a.0.cmp(&b.0));
    let pairs = pairs.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    Ok(Decoded { envelope: envelope.encoding(encoding).headers(pairs), encoding, expires })
}

fn number<T: FromStr>(name: &str, value: &str) -> Result<T> {
    value.parse().ok().with_context(|| format!("its header {name} is {value:?}, not a number"))
}

fn unpack(value: &str) -> Option<Vec<(String, String)>> {
    serde_json::from_slice(&BASE64_STANDARD.decode(value).ok()?).ok()
}

/// The bytes that headers take of the server's `max_payload`.
pub fn size(map: &HeaderMap) -> u64 {
    let lines = map.iter().flat_map(|(name, values)| {
        let name: &str = name.as_ref();
        values.iter().map(move |value| name.len() + value.as_str().len() + ": \r\n".len())
    });
    ("NATS/1.0\r\n\r\n".len() + lines.sum::<usize>()) as u64
}
