//! Headers stay encoded from producer to consumer: most messages have none, and few are read.

use crate::Error;
use crate::wire::{Field, expected};

/// Why a message has become a dead letter.
pub const REASON_HEADER: &str = "brokerd-reason";
/// How many attempts a dead letter has had.
pub const ATTEMPTS_HEADER: &str = "brokerd-attempts";

/// A checked MessagePack map from strings to strings, or no bytes for no headers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Headers<'a>(&'a [u8]);

impl<'a> Headers<'a> {
    /// Encodes `pairs`, for [`Headers::from_encoded`].
    pub fn encode<'p>(pairs: impl IntoIterator<Item = (&'p str, &'p str)>) -> Vec<u8> {
        let pairs: Vec<_> = pairs.into_iter().collect();
        let mut out = Vec::new();
        if !pairs.is_empty() {
            let _ = rmp::encode::write_map_len(&mut out, pairs.len() as u32);
        }
        for (name, value) in pairs {
            name.write(&mut out);
            value.write(&mut out);
        }
        out
    }

    /// Wraps what [`Headers::encode`] or [`Headers::encoded`] returned.
    #[inline]
    pub fn from_encoded(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// The map's bytes.
    #[inline]
    pub fn encoded(self) -> &'a [u8] {
        self.0
    }

    /// The names and values, in the order they were given.
    pub fn iter(self) -> impl Iterator<Item = (&'a str, &'a str)> {
        let mut input = self.0;
        let len = rmp::decode::read_map_len(&mut input).unwrap_or(0);
        (0..len).map_while(move |_| {
            Some((Field::read(&mut input).ok()?, Field::read(&mut input).ok()?))
        })
    }
}

impl<'a> Field<'a> for Headers<'a> {
    #[inline(always)]
    fn write(&self, out: &mut Vec<u8>) {
        const EMPTY_MAP: &[u8] = &[0x80];
        out.extend_from_slice(if self.0.is_empty() { EMPTY_MAP } else { self.0 });
    }

    #[inline(always)]
    fn read(input: &mut &'a [u8]) -> Result<Self, Error> {
        let start = *input;
        let len = rmp::decode::read_map_len(input).map_err(|_| expected("a map of strings"))?;
        if len == 0 {
            return Ok(Self::default());
        }
        for _ in 0..2 * u64::from(len) {
            <&str>::read(input)?;
        }
        Ok(Self(&start[..start.len() - input.len()]))
    }

    #[inline]
    fn is_default(&self) -> bool {
        self.0.is_empty()
    }
}
