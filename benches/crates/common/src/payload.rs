//! A message is its sequence number, and then that number's low byte over and over.

use crate::Result;

#[inline]
pub fn write(bytes: &mut [u8], sequence: u64) {
    bytes.fill(sequence as u8);
    bytes[..8].copy_from_slice(&sequence.to_le_bytes());
}

/// Reads both ends of a message.
#[inline]
pub fn check(bytes: &[u8], size: usize, sequence: u64) -> Result {
    if bytes.len() == size
        && bytes[..8] == sequence.to_le_bytes()
        && bytes[size - 1] == sequence as u8
    {
        return Ok(());
    }
    let (len, head) = (bytes.len(), bytes.first_chunk().copied().map(u64::from_le_bytes));
    Err(format!("expected message {sequence} of {size} bytes, got {head:?} of {len}").into())
}

/// Reads all of a message.
pub fn check_whole(bytes: &[u8], size: usize, sequence: u64) -> Result {
    check(bytes, size, sequence)?;
    match bytes[8..].iter().fold(0, |wrong, byte| wrong | (byte ^ sequence as u8)) {
        0 => Ok(()),
        _ => Err(format!("message {sequence} is torn").into()),
    }
}
