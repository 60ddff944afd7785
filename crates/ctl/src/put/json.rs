//! Reads back the lines that `get --json` writes.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use brokerd_client::Encoding;
use serde::Deserialize;

/// The keys that a put has a use for. Others, such as `attempt`, are ignored.
#[derive(Deserialize)]
struct Line {
    text: Option<String>,
    base64: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    #[serde(default)]
    priority: i64,
    #[serde(default)]
    encoding: Encoding,
}

pub struct Record {
    pub payload: Vec<u8>,
    pub headers: BTreeMap<String, String>,
    pub priority: i64,
    pub encoding: Encoding,
}

/// The longest line that a payload of this size can take. A control character takes six bytes.
pub fn max_line_bytes(payload_bytes: u64) -> u64 {
    6 * payload_bytes + (64 << 10)
}

pub fn parse(line: &[u8]) -> Result<Record, String> {
    // Serde would take a list for the same fields, in their order.
    if !line.trim_ascii_start().starts_with(b"{") {
        return Err("it is not a JSON object".into());
    }
    let Line { text, base64, headers, priority, encoding } =
        serde_json::from_slice(line).map_err(|cause| {
            // Its line is always the first.
            cause.to_string().replace(" at line 1 column ", " at column ")
        })?;
    let payload = match (text, base64) {
        (Some(text), None) => text.into_bytes(),
        (None, Some(base64)) => BASE64_STANDARD
            .decode(base64)
            .map_err(|cause| format!("its \"base64\" cannot be decoded ({cause})"))?,
        (None, None) => return Err("it has neither \"text\" nor \"base64\"".into()),
        (Some(_), Some(_)) => return Err("it has both \"text\" and \"base64\"".into()),
    };
    Ok(Record { payload, headers, priority, encoding })
}
