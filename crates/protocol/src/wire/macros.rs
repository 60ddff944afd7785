//! Declaring records and frames, from which their encoders and decoders follow.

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

            #[inline]
            fn is_default(&self) -> bool {
                $($crate::wire::Field::is_default(&self.$field))&&*
            }
        }
    };
}

/// Writes one frame: a record, fields that are inlined, or fields that are not.
macro_rules! encode_fields {
    ($out:ident, $opcode:literal, $id:ident, [], [$body:ident], []) => {
        $body.write_frame($opcode, $id, $out)
    };
    ($out:ident, $opcode:literal, $id:ident, [hot], [], [$($field:ident),*]) => {
        $crate::wire::write_fields!($out, [$opcode, $id], [$($field),*])
    };
    ($out:ident, $opcode:literal, $id:ident, [], [], [$($field:ident),*]) => {
        $crate::wire::encode_outlined($out, $opcode, $id, &[$($field),*])
    };
}

/// Reads what [`encode_fields!`] wrote.
macro_rules! decode_fields {
    ($input:ident, [], [$body:ident], []) => {
        $body.fill(&mut $input)?
    };
    ($input:ident, [hot], [], [$($field:ident),*]) => {
        $($input.fill($field, stringify!($field))?;)*
    };
    ($input:ident, [], [], [$($field:ident),*]) => {
        $crate::wire::decode_outlined(&mut $input, &mut [$(($field, stringify!($field))),*])?
    };
}

/// Declares the frames of one direction, each of which travels as `[opcode, id, fields...]`.
///
/// A variant lists its fields, or takes them from a [`record!`]. `hot` marks a list that is
/// sent for each message of a stream, and has its fields inlined. A `strict` direction refuses
/// fields that it does not know.
macro_rules! frames {
    (strict: $is_strict:literal; $(#[$meta:meta])* pub enum $name:ident<$life:lifetime> {
        $($(#[$doc:meta])* $opcode:literal $($hot:ident)? => $variant:ident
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
                                $crate::wire::encode_fields!(
                                    out, $opcode, id, [$($hot)?], [$($body)?], [$($($field),*)?]
                                );
                                $crate::wire::close_frame(out, start);
                            }
                        }
                        encode(self, id, out)
                    }
                )*}
            }

            /// Becomes the frame with this opcode, since frames are too large to move cheaply. The
            /// old value is not dropped, so it must own no memory.
            #[inline(always)]
            fn fill(
                &mut self,
                opcode: u64,
                fields: $crate::wire::Fields<$life>,
            ) -> Result<(), $crate::Error> {
                match opcode {
                    $($opcode => {
                        #[inline(never)]
                        fn fill<$life>(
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
                                $crate::wire::decode_fields!(
                                    fields, [$($hot)?], [$($body)?], [$($($field),*)?]
                                );
                            }
                            if $is_strict { fields.end() } else { Ok(()) }
                        }
                        fill(self, fields.input, fields.left)
                    })*
                    _ => Err($crate::error!(Protocol, "unknown opcode {opcode}")),
                }
            }
        }
    };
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

pub(crate) use {decode_fields, encode_fields, frames, number_field, record, write_fields};
