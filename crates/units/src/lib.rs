//! Sizes and durations, as people write them.

use std::time::Duration;

use bytesize::ByteSize;

/// Reads `64MiB`, `64 mib`, `1.5 GB` or a bare number of bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let size = text.trim().parse::<ByteSize>().map(|size| size.as_u64());
    // The parser saturates, and no real size is that large.
    size.ok().filter(|&size| size < u64::MAX).ok_or_else(|| {
        format!("{text:?} is not a size; write a number of bytes, or one like 64MiB or 1.5GB")
    })
}

/// Reads `30s`, `1 min`, `250ms` or a bare number of seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let tidy = text.trim().to_lowercase();
    let duration = match tidy.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&tidy).ok(),
    };
    duration.ok_or_else(|| {
        format!("{text:?} is not a duration; write a number of seconds, or one like 250ms or 5min")
    })
}

/// Writes a size in binary units, such as `1.5 MiB`.
pub fn format_size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}
