//! What travels with a payload, which may make it a typed array.

use std::borrow::Cow;
use std::ffi::{c_char, c_void};
use std::time::Duration;

use brokerd_client::{Array, Encoding, Envelope, Handle, Outgoing, Result};
use brokerd_protocol::error;

use crate::arguments::{self, list, optional_text, text};

/// Plain bytes, which Python reads as a `memoryview` or `bytes`.
pub const BROKERD_ENCODING_RAW: u64 = 0;
/// One MessagePack value, which Rust and Python decode.
pub const BROKERD_ENCODING_MSGPACK: u64 = 1;
/// A Python object.
pub const BROKERD_ENCODING_PICKLE: u64 = 2;
/// A typed array, which Python reads as a NumPy array.
pub const BROKERD_ENCODING_ARRAY: u64 = 3;

/// One header of a message.
#[repr(C)]
pub struct brokerd_header {
    /// Its name.
    pub name: *const c_char,
    /// Its value.
    pub value: *const c_char,
}

/// Everything about a message but its payload.
#[repr(C)]
pub struct brokerd_envelope {
    /// `sizeof(brokerd_envelope)`.
    pub struct_size: usize,
    /// Makes the payload the elements of a typed array, in row-major order. This is their type as
    /// NumPy writes it, such as `"<f4"` or `"|u1"`.
    pub dtype: *const c_char,
    /// The length of each of the array's dimensions.
    pub shape: *const usize,
    /// How many dimensions it has.
    pub dimensions: usize,
    /// The headers, of at most 4 KiB together.
    pub headers: *const brokerd_header,
    /// How many there are.
    pub header_count: usize,
    /// The ids of objects that the message keeps alive. This client must hold them.
    pub objects: *const u64,
    /// How many there are.
    pub object_count: usize,
    /// The place in a priority queue. The smallest goes first.
    pub priority: i64,
    /// Hides the message from consumers for so long.
    pub delay_ms: u64,
    /// Drops the message if it has not been taken so long after its delay.
    pub ttl_ms: u64,
    /// One of `BROKERD_ENCODING_*`, for a payload without a `dtype`.
    pub encoding: u64,
}

/// An envelope that has been checked against the size of its payload.
#[derive(Default)]
pub(crate) struct Wrapping {
    pub envelope: Envelope,
    /// What goes before the elements of an array.
    pub prefix: Vec<u8>,
}

impl Wrapping {
    /// # Safety
    /// The contract, for the envelope and all that it points to.
    pub unsafe fn read(envelope: *const brokerd_envelope, size: usize) -> Result<Self> {
        if envelope.is_null() {
            return Ok(Self::default());
        }
        // SAFETY: the caller's promise.
        let (given, dtype, shape, headers, objects) = unsafe {
            let given = arguments::options(envelope, "envelope")?;
            let headers = (list(given.headers, given.header_count, "headers")?.iter())
                .map(|it| Ok((text(it.name, "header.name")?, text(it.value, "header.value")?)))
                .collect::<Result<Vec<_>>>()?;
            let dtype = optional_text(given.dtype, "dtype")?;
            let shape = list(given.shape, given.dimensions, "shape")?;
            let objects = list(given.objects, given.object_count, "objects")?;
            (given, dtype, shape, headers, objects)
        };
        let (encoding, prefix) = match (dtype, u8::try_from(given.encoding)) {
            (Some(_), Ok(other))
                if ![Encoding::RAW, Encoding::ARRAY].contains(&Encoding(other)) =>
            {
                return Err(error!(
                    Invalid,
                    "a `dtype` makes an array, but `encoding` is {other}; leave one out"
                ));
            }
            (Some(dtype), _) => (Encoding::ARRAY, array_prefix(dtype, shape, size)?),
            (None, _) if !shape.is_empty() => {
                return Err(error!(Invalid, "the shape {shape:?} has no `dtype`; set that too"));
            }
            (None, Ok(encoding)) => (Encoding(encoding), Vec::new()),
            (None, Err(_)) => {
                return Err(arguments::no_choice("encoding", given.encoding, "BROKERD_ENCODING"));
            }
        };
        let mut envelope = (Envelope::new().encoding(encoding).headers(headers))
            .priority(given.priority)
            .delay(Duration::from_millis(given.delay_ms));
        if given.ttl_ms != 0 {
            envelope = envelope.ttl(Duration::from_millis(given.ttl_ms));
        }
        let envelope = objects.iter().fold(envelope, |it, &id| it.containing(Handle(id)));
        Ok(Self { envelope, prefix })
    }
}

fn array_prefix(dtype: &str, shape: &[usize], size: usize) -> Result<Vec<u8>> {
    let needed = Array::data_len(dtype, shape)?;
    if needed != size {
        return Err(error!(
            Encoding,
            "an array of {dtype} with the shape {shape:?} takes {needed} bytes, not {size}"
        ));
    }
    Array::header(dtype, shape)
}

/// A payload in its envelope.
pub(crate) struct Item<'a> {
    wrapping: Wrapping,
    data: Cow<'a, [u8]>,
}

impl Item<'_> {
    /// # Safety
    /// The contract, for the data and the envelope. The data lasts as long as the item.
    pub unsafe fn read(
        data: *const c_void,
        size: usize,
        envelope: *const brokerd_envelope,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let data = list(data.cast(), size, "data")?.into();
            Ok(Self { wrapping: Wrapping::read(envelope, size)?, data })
        }
    }

    pub fn into_owned(self) -> Item<'static> {
        Item { wrapping: self.wrapping, data: self.data.into_owned().into() }
    }
}

impl Outgoing for Item<'_> {
    fn size(&self) -> usize {
        self.wrapping.prefix.len() + self.data.len()
    }

    fn write_to(&self, out: &mut [u8]) {
        let (prefix, data) = out.split_at_mut(self.wrapping.prefix.len());
        prefix.copy_from_slice(&self.wrapping.prefix);
        data.copy_from_slice(&self.data);
    }

    fn as_slice(&self) -> Option<&[u8]> {
        self.wrapping.prefix.is_empty().then_some(&self.data)
    }

    fn envelope(&self) -> &Envelope {
        &self.wrapping.envelope
    }
}
