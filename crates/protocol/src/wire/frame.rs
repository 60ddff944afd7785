//! The length before each frame.

use crate::{Error, error};

/// The size of the little-endian length before each frame.
pub const PREFIX_BYTES: usize = 4;

/// The body of the first frame of `bytes`, once all of it is there.
#[inline(always)]
pub fn split_frame(bytes: &[u8], limit: usize) -> Result<Option<&[u8]>, Error> {
    let Some((prefix, rest)) = bytes.split_first_chunk::<PREFIX_BYTES>() else {
        return Ok(None);
    };
    let len = u32::from_le_bytes(*prefix) as usize;
    if len > limit {
        return Err(error!(Protocol, "a frame of {len} bytes is over the limit of {limit}"));
    }
    Ok(rest.get(..len))
}

/// Leaves room for a frame's length, and says where.
#[inline]
pub(crate) fn open_frame(out: &mut Vec<u8>) -> usize {
    out.extend_from_slice(&[0; PREFIX_BYTES]);
    out.len() - PREFIX_BYTES
}

#[inline]
pub(crate) fn close_frame(out: &mut [u8], start: usize) {
    let len = u32::try_from(out.len() - start - PREFIX_BYTES).unwrap_or(u32::MAX);
    out[start..start + PREFIX_BYTES].copy_from_slice(&len.to_le_bytes());
}
