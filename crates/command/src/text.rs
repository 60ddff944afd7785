//! A config file's text.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use brokerd_units::format_size;

const MAX_FILE_BYTES: u64 = 16 << 20;

pub fn read(path: &Path) -> Result<String, String> {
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
pub fn decode(bytes: &[u8]) -> String {
    // This follows a byte order mark, also one of UTF-16.
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    tidy(&text)
}

/// Removes what TOML forbids and an editor does not show: lines that end in a lone CR, no-break
/// spaces copied from a web page, the byte order marks of joined files, and DOS's end of file.
fn tidy(text: &str) -> String {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let is_margin = |c: char| c.is_whitespace() || c == '\u{feff}';
    let lines = text.trim_end_matches(['\0', '\x1a']).lines();
    lines.flat_map(|line| [line.trim_matches(is_margin), "\n"]).collect()
}
