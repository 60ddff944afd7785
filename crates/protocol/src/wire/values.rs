//! Numbers, text, bytes, options and lists as fields.

use std::time::Duration;

use super::field::{FIXARRAY, Field, NIL, expected, found, read_rare, take, write_array_len};
use crate::limits::MAX_BATCH;
use crate::{Error, error};

const FALSE: u8 = 0xc2;
const TRUE: u8 = 0xc3;
const BIN8: u8 = 0xc4;
const UINT32: u8 = 0xce;
const UINT64: u8 = 0xcf;

impl Field<'_> for u64 {
    /// It uses only three of the five unsigned forms, so that a counter seldom changes branch.
    #[inline(always)]
    fn write(&self, out: &mut Vec<u8>) {
        let [a, b, c, d, e, f, g, h] = self.to_be_bytes();
        match self {
            0..0x80 => out.push(h),
            0x80..=0xffff_ffff => out.extend_from_slice(&[UINT32, e, f, g, h]),
            _ => out.extend_from_slice(&[UINT64, a, b, c, d, e, f, g, h]),
        }
    }

    #[inline(always)]
    fn read(input: &mut &[u8]) -> Result<Self, Error> {
        match **input {
            [small @ 0..0x80, ref rest @ ..] => found(input, rest, small.into()),
            [UINT32, e, f, g, h, ref rest @ ..] => {
                found(input, rest, u32::from_be_bytes([e, f, g, h]).into())
            }
            [UINT64, a, b, c, d, e, f, g, h, ref rest @ ..] => {
                found(input, rest, Self::from_be_bytes([a, b, c, d, e, f, g, h]))
            }
            _ => read_rare(input, "an integer that is not negative", rmp::decode::read_int),
        }
    }
}

macro_rules! narrow_fields {
    ($($type:ty),*) => {$(
        impl Field<'_> for $type {
            #[inline(always)]
            fn write(&self, out: &mut Vec<u8>) {
                u64::from(*self).write(out);
            }

            #[inline(always)]
            fn read(input: &mut &[u8]) -> Result<Self, Error> {
                Self::try_from(u64::read(input)?)
                    .map_err(|_| expected(concat!("an integer that fits ", stringify!($type))))
            }
        }
    )*};
}

narrow_fields!(u8, u32);

impl Field<'_> for i64 {
    fn write(&self, out: &mut Vec<u8>) {
        let _ = rmp::encode::write_sint(out, *self);
    }

    #[inline(always)]
    fn read(input: &mut &[u8]) -> Result<Self, Error> {
        match **input {
            [small @ 0..0x80, ref rest @ ..] => found(input, rest, small.into()),
            _ => read_rare(input, "an integer that fits i64", rmp::decode::read_int),
        }
    }
}

impl Field<'_> for bool {
    #[inline]
    fn write(&self, out: &mut Vec<u8>) {
        out.push(if *self { TRUE } else { FALSE });
    }

    #[inline(always)]
    fn read(input: &mut &[u8]) -> Result<Self, Error> {
        match **input {
            [marker @ (FALSE | TRUE), ref rest @ ..] => found(input, rest, marker == TRUE),
            _ => Err(expected("a boolean")),
        }
    }
}

/// A duration in whole microseconds, the protocol's one unit of time. Rounds up.
pub fn micros(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos().div_ceil(1000)).unwrap_or(u64::MAX)
}

impl Field<'_> for Duration {
    fn write(&self, out: &mut Vec<u8>) {
        micros(*self).write(out);
    }

    #[inline(always)]
    fn read(input: &mut &[u8]) -> Result<Self, Error> {
        u64::read(input).map(Duration::from_micros)
    }
}

impl<'a> Field<'a> for &'a [u8] {
    #[inline(always)]
    fn write(&self, out: &mut Vec<u8>) {
        match u8::try_from(self.len()) {
            Ok(len) => out.extend_from_slice(&[BIN8, len]),
            Err(_) => drop(rmp::encode::write_bin_len(out, self.len() as u32)),
        }
        out.extend_from_slice(self);
    }

    #[inline(always)]
    fn read(input: &mut &'a [u8]) -> Result<Self, Error> {
        let len = match **input {
            [BIN8, len, ref rest @ ..] => found(input, rest, len.into()),
            _ => read_rare(input, "binary data", rmp::decode::read_bin_len),
        }?;
        take(input, len as usize)
    }
}

impl<'a> Field<'a> for &'a str {
    fn write(&self, out: &mut Vec<u8>) {
        let _ = rmp::encode::write_str(out, self);
    }

    fn read(input: &mut &'a [u8]) -> Result<Self, Error> {
        let len = rmp::decode::read_str_len(input).map_err(|_| expected("a string"))?;
        str::from_utf8(take(input, len as usize)?).map_err(|_| expected("UTF-8 text"))
    }
}

impl<'a, T: Field<'a>> Field<'a> for Option<T> {
    #[inline(always)]
    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Some(value) => value.write(out),
            None => out.push(NIL),
        }
    }

    #[inline(always)]
    fn read(input: &mut &'a [u8]) -> Result<Self, Error> {
        T::read(input).map(Some)
    }

    #[inline]
    fn is_default(&self) -> bool {
        self.is_none()
    }
}

impl<'a, T: Field<'a>> Field<'a> for Vec<T> {
    #[inline(always)]
    fn write(&self, out: &mut Vec<u8>) {
        write_array_len(out, self.len());
        self.iter().for_each(|item| item.write(out));
    }

    fn read(input: &mut &'a [u8]) -> Result<Self, Error> {
        let len = rmp::decode::read_array_len(input).map_err(|_| expected("a list"))? as usize;
        if len > MAX_BATCH {
            return Err(error!(Protocol, "a list of {len} items is over the limit of {MAX_BATCH}"));
        }
        (0..len).map(|_| T::read(input)).collect()
    }

    #[inline(always)]
    fn read_into(&mut self, input: &mut &'a [u8]) -> Result<(), Error> {
        match **input {
            [FIXARRAY, ref rest @ ..] if self.is_empty() => found(input, rest, ()),
            _ => Self::read(input).map(|items| *self = items),
        }
    }

    #[inline]
    fn is_default(&self) -> bool {
        self.is_empty()
    }
}
