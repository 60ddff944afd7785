//! What may be a name, and how much of a client's text is kept.

use brokerd_protocol::error;
use brokerd_protocol::limits::{MAX_NAME_BYTES, MAX_REASON_BYTES};

use crate::Result;

/// What the name of a queue's dead letters adds to its own.
pub const DEAD_SUFFIX: &str = ".dead";

/// Refuses what cannot be a name. `field` says what it was meant for, such as "queue name".
pub fn check_name(field: &str, name: &str) -> Result<()> {
    // The dead letters of a queue with the longest name can be opened too.
    let stem = name.strip_suffix(DEAD_SUFFIX).unwrap_or(name);
    if stem.len() > MAX_NAME_BYTES {
        let (start, len) = (name.chars().take(32).collect::<String>(), name.len());
        return Err(error!(
            Invalid,
            "the {field} {start:?}... has {len} bytes; shorten it to {MAX_NAME_BYTES}"
        ));
    }
    let fault = if name.is_empty() {
        "is empty"
    } else if name.chars().any(char::is_control) {
        "has a control character"
    } else if name.trim() != name {
        "begins or ends with a space"
    } else {
        return Ok(());
    };
    Err(error!(Invalid, "the {field} {name:?} {fault}; use printable text, such as \"jobs\""))
}

/// As much of a client's reason for a failure as is kept.
pub fn shorten(reason: &str) -> &str {
    (0..=MAX_REASON_BYTES).rev().find_map(|end| reason.get(..end)).unwrap_or_default()
}
