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

// The MessagePack markers of a stream's frames, which are handled here. `rmp` does all others.
const FIXARRAY: u8 = 0x90;
const EMPTY_LIST: u8 = 0x90;
const NIL: u8 = 0xc0;
const FALSE: u8 = 0xc2;
const TRUE: u8 = 0xc3;
const BIN8: u8 = 0xc4;
const UINT32: u8 = 0xce;
const UINT64: u8 = 0xcf;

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
#[inline(always)]
pub(crate) fn open_frame(out: &mut Vec<u8>) -> usize {
    out.extend_from_slice(&[0; PREFIX_BYTES]);
    out.len() - PREFIX_BYTES
}

#[inline(always)]
pub(crate) fn close_frame(out: &mut [u8], start: usize) {
    let len = u32::try_from(out.len() - start - PREFIX_BYTES).unwrap_or(u32::MAX);
    out[start..start + PREFIX_BYTES].copy_from_slice(&len.to_le_bytes());
}

/// A value that can stand in a frame.
pub(crate) trait Field<'a>: Default + PartialEq {
    fn write(&self, out: &mut Vec<u8>);
    fn read(input: &mut &'a [u8]) -> Result<Self, Error>;

    /// Reads over a default value, which for a record is much cheaper than returning one.
    #[inline(always)]
    fn read_into(&mut self, input: &mut &'a [u8]) -> Result<(), Error> {
        Self::read(input).map(|value| *self = value)
    }

    #[inline(always)]
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

#[cold]
pub(crate) fn expected(what: &str) -> Error {
    error!(Protocol, "expected {what}")
}

#[inline(always)]
pub(crate) fn take<'a>(input: &mut &'a [u8], len: usize) -> Result<&'a [u8], Error> {
    input.split_off(..len).ok_or_else(|| expected("more bytes than the frame has"))
}

#[inline(always)]
pub(crate) fn write_array_len(out: &mut Vec<u8>, len: usize) {
    if len < 16 {
        return out.push(FIXARRAY | len as u8);
    }
    // Here and below: writing to a `Vec` cannot fail.
    let _ = rmp::encode::write_array_len(out, len as u32);
}

/// Reads a value's rarer forms, out of line and without making `input` leave its registers.
#[inline(always)]
fn read_rare<'a, T, E>(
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
#[inline(always)]
fn found<'a, T>(input: &mut &'a [u8], rest: &'a [u8], value: T) -> Result<T, Error> {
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

    /// Refuses fields that this version does not know, since ignoring one would ignore a wish.
    #[inline(always)]
    pub fn close(self) -> Result<&'a [u8], Error> {
        if self.left == 0 { Ok(self.input) } else { Err(unknown_fields(self.left)) }
    }

    /// The same, for the fields of a whole frame.
    #[inline(always)]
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

/// Writes `[head..., fields...]` without the trailing fields that have their defaults.
macro_rules! write_fields {
    ($out:ident, [$($head:expr),*], [$($field:expr),*]) => {{
        let (mut _left, mut _position) = (0, 0);
        $(
            _position += 1;
            if !$crate::wire::Field::is_default($field) {
                _left = _position;
            }
        )*
        $crate::wire::write_array_len($out, <[u64]>::len(&[$($head),*]) + _left);
        $(<u64 as $crate::wire::Field>::write(&$head, $out);)*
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
            #[inline(always)]
            pub(crate) fn write_frame(&self, opcode: u64, id: u64, out: &mut Vec<u8>) {
                $crate::wire::write_fields!(out, [opcode, id], [$(&self.$field),*]);
            }

            #[inline(always)]
            pub(crate) fn fill(
                &mut self,
                fields: &mut $crate::wire::Fields<'a>,
            ) -> Result<(), $crate::Error> {
                $(fields.fill(&mut self.$field, stringify!($field))?;)*
                Ok(())
            }
        }

        impl<'a> $crate::wire::Field<'a> for $name $(<$life>)? {
            #[inline(always)]
            fn write(&self, out: &mut Vec<u8>) {
                $crate::wire::write_fields!(out, [], [$(&self.$field),*]);
            }

            #[inline(always)]
            fn read(input: &mut &'a [u8]) -> Result<Self, $crate::Error> {
                let mut record = Self::default();
                record.read_into(input).map(|()| record)
            }

            #[inline(always)]
            fn read_into(&mut self, input: &mut &'a [u8]) -> Result<(), $crate::Error> {
                let mut fields = $crate::wire::Fields::open(input)?;
                self.fill(&mut fields)?;
                fields.close().map(|rest| *input = rest)
            }

            #[inline(always)]
            fn is_default(&self) -> bool {
                $($crate::wire::Field::is_default(&self.$field))&&*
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
                match self {$(
                    Self::$variant { .. } => {
                        // A function for each kind is small enough to stay in registers.
                        #[inline(never)]
                        fn encode(frame: &$name<'_>, id: u64, out: &mut Vec<u8>) {
                            if let $name::$variant $(($body))? $({ $($field),* })? = frame {
                                let start = $crate::wire::open_frame(out);
                                $($body.write_frame($opcode, id, out);)?
                                $($crate::wire::write_fields!(out, [$opcode, id], [$($field),*]);)?
                                $crate::wire::close_frame(out, start);
                            }
                        }
                        encode(self, id, out)
                    }
                )*}
            }

            /// Becomes the frame with this opcode, since frames are too large to move cheaply. It
            /// must own no memory. With `IS_STRICT`, there must be nothing beyond the known fields.
            #[inline(always)]
            fn fill<const IS_STRICT: bool>(
                &mut self,
                opcode: u64,
                fields: $crate::wire::Fields<$life>,
            ) -> Result<(), $crate::Error> {
                match opcode {
                    $($opcode => {
                        #[inline(never)]
                        #[allow(unused_mut)]
                        fn fill<$life, const IS_STRICT: bool>(
                            frame: &mut $name<$life>,
                            input: &$life [u8],
                            left: u32,
                        ) -> Result<(), $crate::Error> {
                            let mut fields = $crate::wire::Fields { input, left };
                            let blank = $name::$variant
                                $((<$record>::default()))?
                                $({ $($field: Default::default()),* })?;
                            std::mem::forget(std::mem::replace(frame, blank));
                            if let $name::$variant $(($body))? $({ $($field),* })? = frame {
                                $($body.fill(&mut fields)?;)?
                                $($(fields.fill($field, stringify!($field))?;)*)?
                            }
                            if IS_STRICT { fields.end() } else { Ok(()) }
                        }
                        fill::<IS_STRICT>(self, fields.input, fields.left)
                    })*
                    _ => Err($crate::error!(Protocol, "unknown opcode {opcode}")),
                }
            }
        }
    };
}

pub(crate) use {frames, record, write_fields};

impl Field<'_> for u64 {
    /// Of the unsigned forms, this uses only three, so that a growing number keeps its branch.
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

/// Lets a newtype travel as the number inside it.
macro_rules! number_field {
    ($name:ident) => {
        impl $crate::wire::Field<'_> for $name {
            #[inline(always)]
            fn write(&self, out: &mut Vec<u8>) {
                $crate::wire::Field::write(&self.0, out);
            }

            #[inline(always)]
            fn read(input: &mut &[u8]) -> Result<Self, $crate::Error> {
                $crate::wire::Field::read(input).map(Self)
            }
        }
    };
}

pub(crate) use number_field;

impl Field<'_> for bool {
    #[inline(always)]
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

    #[inline(always)]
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
            [EMPTY_LIST, ref rest @ ..] if self.is_empty() => found(input, rest, ()),
            _ => Self::read(input).map(|items| *self = items),
        }
    }

    #[inline(always)]
    fn is_default(&self) -> bool {
        self.is_empty()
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
