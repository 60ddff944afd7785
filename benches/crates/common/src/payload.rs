//! A message is its sequence number, and then that number's low byte over and over.

use crate::{Job, Result};

#[inline]
pub fn write(bytes: &mut [u8], sequence: u64) {
    bytes.fill(sequence as u8);
    bytes[..8].copy_from_slice(&sequence.to_le_bytes());
}

/// Checks the length and both ends of a message, and returns its number.
#[inline]
pub fn read(bytes: &[u8], job: &Job) -> Result<u64> {
    let len = bytes.len();
    match bytes.first_chunk().copied().map(u64::from_le_bytes) {
        Some(number) if len == job.size_of(number) && bytes[len - 1] == number as u8 => Ok(number),
        head => Err(format!("message {head:?}, of {len} bytes, is damaged").into()),
    }
}

#[inline]
pub fn expect(number: u64, sequence: u64) -> Result {
    if number == sequence {
        return Ok(());
    }
    Err(format!("expected message {sequence}, got {number}").into())
}

/// Reads all of a message.
pub fn check_whole(bytes: &[u8], job: &Job, sequence: u64) -> Result {
    expect(read(bytes, job)?, sequence)?;
    match bytes[8..].iter().fold(0, |wrong, byte| wrong | (byte ^ sequence as u8)) {
        0 => Ok(()),
        _ => Err(format!("message {sequence} is torn").into()),
    }
}
