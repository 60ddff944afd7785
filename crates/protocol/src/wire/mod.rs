//! How frames become bytes: a four-byte length, then a flat MessagePack array.
//!
//! A field that is nil, or missing from the end of its array, takes its default, and writers leave
//! such trailing fields out. So frames are short, and a later version can add fields. Decoding
//! follows the frame's type and not the input, so no input makes it recurse.

mod field;
mod frame;
mod macros;
mod map;
mod outlined;
mod values;

pub(crate) use self::field::{Field, Fields, expected, take, write_array_len};
pub use self::frame::{PREFIX_BYTES, split_frame};
pub(crate) use self::frame::{close_frame, open_frame};
pub(crate) use self::macros::{
    decode_fields, encode_fields, frames, number_field, record, write_fields,
};
pub use self::map::{read_map, write_map};
pub(crate) use self::outlined::{decode_outlined, encode_outlined};
pub use self::values::micros;
