//! How frames become bytes: a four-byte length, then a flat MessagePack array.
//!
//! A field that is nil, or missing from the end of its array, takes its default, and writers leave
//! such trailing fields out. So frames are short, and a later version can add fields. Decoding
//! follows the frame's type and not the input, so no input makes it recurse.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::limits::MAX_BATCH;
use crate::{Error, error};

/// The size of the little-endian length before each frame.
pub const PREFIX_BYTES: usize = 4;

const NIL: u8 = 0xc0;

/// The body of the first frame of `bytes`, once all of it is there.
#[inline]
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

/// Appends whatever `body` writes, behind its length.
#[inline]
pub(crate) fn write_frame(out: &mut Vec<u8>, body: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend_from_slice(&[0; PREFIX_BYTES]);
    body(out);
    let len = u32::try_from(out.len() - start - PREFIX_BYTES).unwrap_or(u32::MAX);
    out[start..start + PREFIX_BYTES].copy_from_slice(&len.to_le_bytes());
}

/// A value that can stand in a frame.
pub(crate) trait Field<'a>: Default + PartialEq {
    fn write(&self, out: &mut Vec<u8>);
    fn read(input: &mut &'a [u8]) -> Result<Self, Error>;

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

#[inline]
pub(crate) fn write_array_len(out: &mut Vec<u8>, len: usize) {
    // Here and below: writing to a `Vec` cannot fail.
    let _ = rmp::encode::write_array_len(out, len as u32);
}

/// The fields of one array, read in order.
pub(crate) struct Fields<'i, 'a> {
    input: &'i mut &'a [u8],
    left: u32,
}

impl<'i, 'a> Fields<'i, 'a> {
    #[inline]
    pub fn open(input: &'i mut &'a [u8]) -> Result<Self, Error> {
        let left = rmp::decode::read_array_len(input).map_err(|_| expected("an array"))?;
        Ok(Self { input, left })
    }

    #[inline]
    pub fn next<T: Field<'a>>(&mut self, name: &str) -> Result<T, Error> {
        if self.left == 0 {
            return Ok(T::default());
        }
        self.left -= 1;
        if let [NIL, rest @ ..] = *self.input {
            *self.input = rest;
            return Ok(T::default());
        }
        T::read(self.input).map_err(|cause| in_field(name, &cause))
    }

    /// Refuses fields that this version does not know, since ignoring one would ignore a wish.
    #[inline]
    pub fn close(self) -> Result<(), Error> {
        match self.left {
            0 => Ok(()),
            extra => Err(error!(Protocol, "{extra} more fields than this version knows")),
        }
    }
}

#[cold]
fn in_field(name: &str, cause: &Error) -> Error {
    error!(Protocol, "field `{name}`: {cause}")
}

/// Writes `[head..., fields...]` without the trailing fields that have their defaults.
macro_rules! write_fields {
    ($out:ident, [$($head:expr),*], [$($field:expr),*]) => {{
        let used: &[bool] = &[$(!$crate::wire::Field::is_default($field)),*];
        let mut _left = used.iter().rposition(|&used| used).map_or(0, |last| last + 1);
        let head: &[u64] = &[$($head),*];
        $crate::wire::write_array_len($out, head.len() + _left);
        head.iter().for_each(|number| $crate::wire::Field::write(number, $out));
        $(if _left > 0 {
            _left -= 1;
            $crate::wire::Field::write($field, $out);
        })*
    }};
}

/// Declares a struct that travels as the array of its fields.
macro_rules! record {
    ($(#[$meta:meta])* pub struct $name:ident $(<$life:lifetime>)? {
        $($(#[$doc:meta])* pub $field:ident: $type:ty,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct $name $(<$life>)? {
            $($(#[$doc])* pub $field: $type,)*
        }

        #[allow(dead_code, reason = "a record is either a whole frame or a field of one")]
        impl<'a> $name $(<$life>)? {
            #[inline]
            fn write_frame(&self, opcode: u64, id: u64, out: &mut Vec<u8>) {
                $crate::wire::write_fields!(out, [opcode, id], [$(&self.$field),*]);
            }

            #[inline]
            fn read_fields(fields: &mut $crate::wire::Fields<'_, 'a>) -> Result<Self, $crate::Error> {
                Ok(Self { $($field: fields.next(stringify!($field))?,)* })
            }
        }

        impl<'a> $crate::wire::Field<'a> for $name $(<$life>)? {
            #[inline]
            fn write(&self, out: &mut Vec<u8>) {
                $crate::wire::write_fields!(out, [], [$(&self.$field),*]);
            }

            #[inline]
            fn read(input: &mut &'a [u8]) -> Result<Self, $crate::Error> {
                let mut fields = $crate::wire::Fields::open(input)?;
                let record = Self::read_fields(&mut fields)?;
                fields.close().map(|()| record)
            }
        }
    };
}

/// Declares the frames of one direction, each of which travels as `[opcode, id, fields...]`.
///
/// A variant lists its fields, or takes them from a [`record!`].
macro_rules! frames {
    ($(#[$meta:meta])* pub enum $name:ident<$life:lifetime> {
        $($(#[$doc:meta])* $opcode:literal => $variant:ident
            $(($body:ident: $record:ty))?
            $({ $($field:ident: $type:ty),* $(,)? })?,
        )*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        #[allow(missing_docs, reason = "each variant's comment covers its fields")]
        pub enum $name<$life> {
            $($(#[$doc])* $variant $(($record))? $({ $($field: $type),* })?,)*
        }

        impl<$life> $name<$life> {
            /// Appends the frame, behind its length.
            #[inline]
            pub fn encode(&self, id: u64, out: &mut Vec<u8>) {
                $crate::wire::write_frame(out, |out| match self {
                    $(Self::$variant $(($body))? $({ $($field),* })? => {
                        $($body.write_frame($opcode, id, out))?
                        $($crate::wire::write_fields!(out, [$opcode, id], [$($field),*]))?
                    })*
                });
            }

            #[inline]
            fn read_fields(
                opcode: u64,
                fields: &mut $crate::wire::Fields<'_, $life>,
            ) -> Result<Self, $crate::Error> {
                Ok(match opcode {
                    $($opcode => Self::$variant
                        $((<$record>::read_fields(fields)?))?
                        $({ $($field: fields.next(stringify!($field))?),* })?,
                    )*
                    _ => return Err($crate::error!(Protocol, "unknown opcode {opcode}")),
                })
            }
        }
    };
}

pub(crate) use {frames, record, write_fields};

macro_rules! integer_fields {
    ($($type:ty => $write:ident,)*) => {$(
        impl Field<'_> for $type {
            #[inline]
            fn write(&self, out: &mut Vec<u8>) {
                let _ = rmp::encode::$write(out, (*self).into());
            }

            #[inline]
            fn read(input: &mut &[u8]) -> Result<Self, Error> {
                rmp::decode::read_int(input)
                    .map_err(|_| expected(concat!("an integer that fits ", stringify!($type))))
            }
        }
    )*};
}

integer_fields! {
    u8 => write_uint,
    u32 => write_uint,
    u64 => write_uint,
    i64 => write_sint,
}

/// Lets a newtype travel as the number inside it.
macro_rules! number_field {
    ($name:ident) => {
        impl $crate::wire::Field<'_> for $name {
            #[inline]
            fn write(&self, out: &mut Vec<u8>) {
                $crate::wire::Field::write(&self.0, out);
            }

            #[inline]
            fn read(input: &mut &[u8]) -> Result<Self, $crate::Error> {
                $crate::wire::Field::read(input).map(Self)
            }
        }
    };
}

pub(crate) use number_field;

impl Field<'_> for bool {
    #[inline]
    fn write(&self, out: &mut Vec<u8>) {
        let _ = rmp::encode::write_bool(out, *self);
    }

    #[inline]
    fn read(input: &mut &[u8]) -> Result<Self, Error> {
        rmp::decode::read_bool(input).map_err(|_| expected("a boolean"))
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

    fn read(input: &mut &[u8]) -> Result<Self, Error> {
        u64::read(input).map(Duration::from_micros)
    }
}

impl<'a> Field<'a> for &'a [u8] {
    #[inline]
    fn write(&self, out: &mut Vec<u8>) {
        let _ = rmp::encode::write_bin(out, self);
    }

    #[inline]
    fn read(input: &mut &'a [u8]) -> Result<Self, Error> {
        let len = rmp::decode::read_bin_len(input).map_err(|_| expected("binary data"))?;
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
    #[inline]
    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Some(value) => value.write(out),
            None => out.push(NIL),
        }
    }

    #[inline]
    fn read(input: &mut &'a [u8]) -> Result<Self, Error> {
        T::read(input).map(Some)
    }
}

impl<'a, T: Field<'a>> Field<'a> for Vec<T> {
    #[inline]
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
}

/// Appends `value` with its structs as maps, so that other languages see the fields' names.
pub fn write_map(value: &impl Serialize, out: &mut Vec<u8>) {
    rmp_serde::encode::write_named(out, value).expect("the protocol's structs always serialize");
}

/// Reads what [`write_map`] wrote.
pub fn read_map<T: DeserializeOwned>(input: &mut &[u8]) -> Result<T, Error> {
    let mut deserializer = rmp_serde::Deserializer::new(input);
    deserializer.set_max_depth(8);
    T::deserialize(&mut deserializer).map_err(|cause| error!(Protocol, "{cause}"))
}
