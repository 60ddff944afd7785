//! What a field is, and how the fields of one array are read.
//!
//! The markers that a stream of messages uses are matched by hand, here and in `values`. `rmp`
//! does all others.

use crate::{Error, error};

pub(super) const FIXARRAY: u8 = 0x90;
pub(super) const NIL: u8 = 0xc0;

/// A value that can stand in a frame.
pub(crate) trait Field<'a>: Default + PartialEq {
    fn write(&self, out: &mut Vec<u8>);
    fn read(input: &mut &'a [u8]) -> Result<Self, Error>;

    /// Reads over a default value, which for a record is much cheaper than returning one.
    #[inline(always)]
    fn read_into(&mut self, input: &mut &'a [u8]) -> Result<(), Error> {
        Self::read(input).map(|value| *self = value)
    }

    #[inline]
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

#[cold]
pub(crate) fn expected(what: &str) -> Error {
    error!(Protocol, "expected {what}")
}

#[inline]
pub(crate) fn take<'a>(input: &mut &'a [u8], len: usize) -> Result<&'a [u8], Error> {
    input.split_off(..len).ok_or_else(|| expected("more bytes than the frame has"))
}

#[inline(always)]
pub(crate) fn write_array_len(out: &mut Vec<u8>, len: usize) {
    if len < 16 {
        return out.push(FIXARRAY | len as u8);
    }
    // Writing to a `Vec` cannot fail.
    let _ = rmp::encode::write_array_len(out, len as u32);
}

/// Reads a value's rarer forms out of line. `input` goes by value, so that the caller can keep it
/// in registers.
#[inline(always)]
pub(super) fn read_rare<'a, T, E>(
    input: &mut &'a [u8],
    what: &str,
    read: fn(&mut &'a [u8]) -> Result<T, E>,
) -> Result<T, Error> {
    #[cold]
    #[inline(never)]
    fn run<'a, T, E>(
        mut input: &'a [u8],
        read: fn(&mut &'a [u8]) -> Result<T, E>,
    ) -> Option<(T, &'a [u8])> {
        read(&mut input).ok().map(|value| (value, input))
    }
    let (value, rest) = run(input, read).ok_or_else(|| expected(what))?;
    *input = rest;
    Ok(value)
}

/// Returns a value whose encoding ends where `rest` begins.
#[inline]
pub(super) fn found<'a, T>(input: &mut &'a [u8], rest: &'a [u8], value: T) -> Result<T, Error> {
    *input = rest;
    Ok(value)
}

/// The fields of one array, read in order.
pub(crate) struct Fields<'a> {
    pub input: &'a [u8],
    pub left: u32,
}

impl<'a> Fields<'a> {
    #[inline(always)]
    pub fn open(mut input: &'a [u8]) -> Result<Self, Error> {
        let left = match *input {
            [marker @ FIXARRAY..=0x9f, ref rest @ ..] => {
                found(&mut input, rest, (marker - FIXARRAY).into())
            }
            _ => read_rare(&mut input, "an array", rmp::decode::read_array_len),
        }?;
        Ok(Self { input, left })
    }

    /// Reads the next field over its default.
    #[inline(always)]
    pub fn fill<T: Field<'a>>(&mut self, field: &mut T, name: &str) -> Result<(), Error> {
        if self.left == 0 {
            return Ok(());
        }
        self.left -= 1;
        if let [NIL, rest @ ..] = self.input {
            return found(&mut self.input, rest, ());
        }
        let mut input = self.input;
        field.read_into(&mut input).map_err(|cause| in_field(name, cause))?;
        found(&mut self.input, input, ())
    }

    /// Refuses fields that this version does not know, since the sender may be relying on them.
    #[inline]
    pub fn close(self) -> Result<&'a [u8], Error> {
        if self.left == 0 { Ok(self.input) } else { Err(unknown_fields(self.left)) }
    }

    /// The same, for the fields of a whole frame.
    #[inline]
    pub fn end(self) -> Result<(), Error> {
        if self.close()?.is_empty() { Ok(()) } else { Err(expected("the end of the frame")) }
    }
}

#[cold]
fn unknown_fields(extra: u32) -> Error {
    error!(Protocol, "{extra} more fields than this version knows")
}

#[cold]
fn in_field(name: &str, cause: Error) -> Error {
    error!(Protocol, "field `{name}`: {cause}")
}
