//! One encoder and one decoder for all frames that are not marked `hot`.
//!
//! A call for each field costs such a frame nanoseconds. Inlining the fields into each of some
//! ninety frames would cost most of this crate's time to compile.

use super::field::{Field, Fields, write_array_len};
use crate::Error;

/// A [`Field`] of any type.
pub(crate) trait AnyField<'a> {
    fn is_omissible(&self) -> bool;
    fn write_to(&self, out: &mut Vec<u8>);
    fn fill_from(&mut self, fields: &mut Fields<'a>, name: &str) -> Result<(), Error>;
}

impl<'a, T: Field<'a>> AnyField<'a> for T {
    fn is_omissible(&self) -> bool {
        self.is_default()
    }

    fn write_to(&self, out: &mut Vec<u8>) {
        self.write(out);
    }

    fn fill_from(&mut self, fields: &mut Fields<'a>, name: &str) -> Result<(), Error> {
        fields.fill(self, name)
    }
}

#[inline(never)]
pub(crate) fn encode_outlined(
    out: &mut Vec<u8>,
    opcode: u64,
    id: u64,
    fields: &[&dyn AnyField<'_>],
) {
    let len = fields.iter().rposition(|field| !field.is_omissible()).map_or(0, |last| last + 1);
    write_array_len(out, 2 + len);
    opcode.write(out);
    id.write(out);
    fields[..len].iter().for_each(|field| field.write_to(out));
}

#[inline(never)]
pub(crate) fn decode_outlined<'a>(
    input: &mut Fields<'a>,
    fields: &mut [(&mut dyn AnyField<'a>, &str)],
) -> Result<(), Error> {
    fields.iter_mut().try_for_each(|(field, name)| field.fill_from(input, name))
}
