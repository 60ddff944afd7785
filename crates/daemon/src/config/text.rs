//! A file's text, whichever editor saved it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use brokerd_units::format_size;

const MAX_FILE_BYTES: u64 = 16 << 20;

pub(super) fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| format!("cannot read the config {path:?}: {cause}; check --config"))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        let limit = format_size(MAX_FILE_BYTES);
        return Err(format!("the config {path:?} is over the limit of {limit}; check --config"));
    }
    Ok(decode(&bytes))
}

/// Bytes that are no text become U+FFFD, which does no harm in a comment and is refused elsewhere.
pub(super) fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0xff, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    // Files that were joined have a mark at the start of each, and pages indent with odd spaces.
    let is_margin = |c: char| c.is_whitespace() || c == '\u{feff}';
    let lines = text.trim_end_matches(['\0', '\x1a']).lines();
    lines.flat_map(|line| [line.trim_matches(is_margin), "\n"]).collect()
}
