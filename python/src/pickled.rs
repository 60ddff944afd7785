//! The layout of a pickled item.
//!
//! First come little-endian `u64`s: the number of buffers, the length of the pickle, and the length
//! of each buffer. The pickle follows, and then each out-of-band buffer at a multiple of 64.

use std::ops::Range;

const WORD: usize = 8;
const ALIGNMENT: usize = 64;

/// The bytes that go before the pickle, with room for `spare` more.
pub fn header(
    pickle: usize,
    buffers: impl ExactSizeIterator<Item = usize>,
    spare: usize,
) -> Vec<u8> {
    let mut header = Vec::with_capacity((2 + buffers.len()) * WORD + spare);
    for number in [buffers.len(), pickle].into_iter().chain(buffers) {
        header.extend_from_slice(&(number as u64).to_le_bytes());
    }
    header
}

/// Where a buffer starts, given where the part before it ends.
pub fn buffer_start(end: usize) -> usize {
    end.next_multiple_of(ALIGNMENT)
}

/// Where the pickle and the buffers are, unless `payload` is something else.
pub fn parts(payload: &[u8]) -> Option<(Range<usize>, Vec<Range<usize>>)> {
    let mut numbers = payload.as_chunks::<WORD>().0.iter().map(|word| {
        usize::try_from(u64::from_le_bytes(*word)).ok().filter(|&number| number <= payload.len())
    });
    let count = numbers.next()??;
    let start = (2 + count) * WORD;
    let pickle = start..start + numbers.next()??;
    let (mut buffers, mut end) = (Vec::new(), pickle.end);
    for _ in 0..count {
        let start = buffer_start(end);
        end = start.checked_add(numbers.next()??).filter(|&end| end <= payload.len())?;
        buffers.push(start..end);
    }
    (end == payload.len()).then_some((pickle, buffers))
}

/// The pickle, if that is all of the item.
pub fn without_buffers(payload: &[u8]) -> Option<&[u8]> {
    let (pickle, buffers) = parts(payload)?;
    buffers.is_empty().then(|| &payload[pickle])
}
