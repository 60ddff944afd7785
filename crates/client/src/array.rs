//! Typed arrays, which Python sends and receives as NumPy arrays.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::slice;
use std::sync::LazyLock;

use brokerd_protocol::{Encoding, error};

use crate::{Envelope, Message, Outgoing, Result};

const WORD: usize = 8;
const ALIGNMENT: usize = 64;

/// NumPy's own limit.
const MAX_DIMENSIONS: usize = 64;

/// An array in row-major order: an element type, a shape and the data.
///
/// ```no_run
/// # use brokerd_client::{Array, Client};
/// # let frames = Client::connect_default()?.queue("frames")?;
/// frames.put(Array::new(&[2, 3], &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?)?;
///
/// let message = frames.get()?;
/// let array = message.array()?;
/// assert_eq!((array.dtype(), array.shape()), ("<f4", &[2, 3][..]));
/// assert_eq!(array.values::<f32>()?[5], 6.0);
/// # brokerd_client::Result::<()>::Ok(())
/// ```
///
/// # Encoding
///
/// The payload has the encoding [`Encoding::ARRAY`], and its numbers are little-endian `u64`s.
///
/// | Bytes | Hold |
/// |---|---|
/// | 8 | the [`dtype`](Self::dtype) in ASCII, filled up with zeros |
/// | 8 | the number of dimensions, at most 64 |
/// | 8 each | the dimensions |
/// | up to a multiple of 64 | zeros |
/// | the rest | the elements |
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Array<'a> {
    dtype: &'a str,
    shape: Vec<usize>,
    data: &'a [u8],
}

impl<'a> Array<'a> {
    /// An array of `values`, whose number must match `shape`.
    pub fn new<T: Element>(shape: &[usize], values: &'a [T]) -> Result<Self> {
        // SAFETY: an `Element` is a plain number, all of whose bytes are initialized.
        let data = unsafe { slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) };
        Self::from_bytes(T::DTYPE, shape, data)
    }

    /// An array of any [`dtype`](Self::dtype).
    pub fn from_bytes(dtype: &'a str, shape: &[usize], data: &'a [u8]) -> Result<Self> {
        let (needed, len) = (data_len(dtype, shape)?, data.len());
        if needed != len {
            return Err(error!(
                Encoding,
                "an array of {dtype} with the shape {shape:?} takes {needed} bytes, not {len}"
            ));
        }
        Ok(Self { dtype, shape: shape.to_vec(), data })
    }

    /// How many bytes the elements of such an array take.
    pub fn data_len(dtype: &str, shape: &[usize]) -> Result<usize> {
        data_len(dtype, shape)
    }

    /// The bytes that go before the elements, for an array that is written into a loan.
    pub fn header(dtype: &str, shape: &[usize]) -> Result<Vec<u8>> {
        data_len(dtype, shape)?;
        let mut header = vec![0; header_len(shape.len())];
        write_header(dtype, shape, &mut header);
        Ok(header)
    }

    /// Reads a payload whose encoding is [`Encoding::ARRAY`]. `None` if it is no such thing.
    pub fn decode(payload: &'a [u8]) -> Option<Self> {
        let (words, _) = payload.as_chunks::<WORD>();
        let number = |word: &[u8; WORD]| usize::try_from(u64::from_le_bytes(*word)).ok();
        // A `&str` must not point into the arena, where others can write.
        let word = *words.first()?;
        let named = str::from_utf8(&word).ok()?.trim_end_matches('\0');
        let dtype = DTYPES.into_iter().flatten().find(|dtype| *dtype == named)?;
        let dimensions = number(words.get(1)?).filter(|&count| count <= MAX_DIMENSIONS)?;
        let shape: Vec<_> =
            words.get(2..2 + dimensions)?.iter().map(number).collect::<Option<_>>()?;
        let data = payload.get(header_len(dimensions)..)?;
        (data_len(dtype, &shape).ok()? == data.len()).then_some(Self { dtype, shape, data })
    }

    /// The element type as NumPy writes it, such as `<f4`.
    ///
    /// That is the byte order (`<`, `>`, or `|` for single bytes), then the kind (`b` for boolean,
    /// `i`, `u`, `f`, or `c` for complex), then the size in bytes.
    pub fn dtype(&self) -> &'a str {
        self.dtype
    }

    /// The length of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The bytes of the elements.
    pub fn data(&self) -> &'a [u8] {
        self.data
    }

    /// The elements, if they are of type `T`. Those of a payload in the arena are not copied.
    pub fn values<T: Element>(&self) -> Result<Cow<'a, [T]>> {
        if self.dtype != T::DTYPE {
            let (found, wanted) = (self.dtype, T::DTYPE);
            return Err(error!(Encoding, "the array's elements are {found}, not {wanted}"));
        }
        // SAFETY: any bytes are a valid `Element`.
        Ok(match unsafe { self.data.align_to::<T>() } {
            ([], values, []) => Cow::Borrowed(values),
            _ => (self.data.chunks_exact(size_of::<T>()))
                // SAFETY: the same, and each chunk is as long as one.
                .map(|bytes| unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
                .collect(),
        })
    }
}

/// In an [`Envelope`] of your own, set the encoding to [`Encoding::ARRAY`].
impl Outgoing for Array<'_> {
    fn size(&self) -> usize {
        header_len(self.shape.len()) + self.data.len()
    }

    fn write_to(&self, out: &mut [u8]) {
        let (header, data) = out.split_at_mut(header_len(self.shape.len()));
        write_header(self.dtype, &self.shape, header);
        data.copy_from_slice(self.data);
    }

    fn envelope(&self) -> &Envelope {
        static TYPED: LazyLock<Envelope> =
            LazyLock::new(|| Envelope::new().encoding(Encoding::ARRAY));
        &TYPED
    }
}

impl Message {
    /// Reads the payload as an [`Array`], in place.
    pub fn array(&self) -> Result<Array<'_>> {
        let typed = self.encoding() == Encoding::ARRAY;
        typed.then(|| Array::decode(self)).flatten().ok_or_else(|| {
            error!(
                Encoding,
                "the payload of {} bytes is not a typed array; send an `Array`, or a NumPy array \
                 of numbers in C order",
                self.len()
            )
        })
    }
}

macro_rules! in_each_byte_order {
    ($($code:literal),*) => { [$([concat!("<", $code), concat!("|", $code), concat!(">", $code)]),*] };
}

const DTYPES: [[&str; 3]; 14] = in_each_byte_order![
    "u1", "f4", "i8", "f8", "i4", "b1", "i1", "i2", "u2", "f2", "u4", "u8", "c8", "c16"
];

fn header_len(dimensions: usize) -> usize {
    ((2 + dimensions) * WORD).next_multiple_of(ALIGNMENT)
}

fn write_header(dtype: &str, shape: &[usize], out: &mut [u8]) {
    out.fill(0);
    out[..dtype.len()].copy_from_slice(dtype.as_bytes());
    let numbers = std::iter::once(shape.len()).chain(shape.iter().copied());
    for (word, number) in out[WORD..].chunks_exact_mut(WORD).zip(numbers) {
        word.copy_from_slice(&(number as u64).to_le_bytes());
    }
}

/// Checks the type and the shape, and returns how many bytes the elements take.
fn data_len(dtype: &str, shape: &[usize]) -> Result<usize> {
    let known = DTYPES.as_flattened().contains(&dtype);
    let Some(element) = known.then(|| dtype[2..].parse::<usize>().ok()).flatten() else {
        return Err(error!(Encoding, "{dtype:?} is not an element type, such as \"<f4\""));
    };
    let len = shape.iter().try_fold(element, |len, &dimension| len.checked_mul(dimension));
    len.filter(|_| shape.len() <= MAX_DIMENSIONS)
        .ok_or_else(|| error!(Encoding, "the shape {shape:?} is too large for an array"))
}

/// A number that can be the element of an [`Array`].
pub trait Element: Copy + sealed::Number {
    /// Its [`Array::dtype`] on this machine.
    const DTYPE: &'static str;
}

mod sealed {
    pub trait Number {}
}

macro_rules! elements {
    ($($type:ty = $code:literal),*) => {$(
        impl sealed::Number for $type {}

        impl Element for $type {
            const DTYPE: &'static str = match size_of::<$type>() {
                1 => concat!("|", $code),
                _ if cfg!(target_endian = "big") => concat!(">", $code),
                _ => concat!("<", $code),
            };
        }
    )*};
}

elements!(u8 = "u1", u16 = "u2", u32 = "u4", u64 = "u8", f32 = "f4");
elements!(i8 = "i1", i16 = "i2", i32 = "i4", i64 = "i8", f64 = "f8");

#[cfg(test)]
mod tests {
    use super::*;

    fn encode(array: &Array<'_>) -> Vec<u8> {
        let mut payload = vec![0xff; array.size()];
        array.write_to(&mut payload);
        payload
    }

    #[test]
    fn the_layout_is_the_documented_one() {
        let mut expected = b"|u1\0\0\0\0\0\x02\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x03".to_vec();
        expected.resize(64, 0);
        assert_eq!(Array::header("|u1", &[1, 3]).unwrap(), expected);
        expected.extend([7, 8, 9]);
        assert_eq!(encode(&Array::new(&[1, 3], &[7u8, 8, 9]).unwrap()), expected);
    }

    #[test]
    fn values_are_read_at_any_alignment_and_only_as_their_own_type() {
        let payload = encode(&Array::new(&[2], &[1.5f64, -2.0]).unwrap());
        for shift in 0..8 {
            let shifted = [&vec![0; shift][..], &payload].concat();
            let array = Array::decode(&shifted[shift..]).unwrap();
            assert_eq!(*array.values::<f64>().unwrap(), [1.5, -2.0]);
            assert!(array.values::<i64>().is_err());
        }
    }

    #[test]
    fn what_does_not_add_up_is_refused() {
        assert!(Array::new(&[2, 2], &[1i32, 2, 3]).is_err());
        assert!(Array::header("|O8", &[1]).is_err());
        assert!(Array::header("<f4", &[usize::MAX, 2]).is_err());
        let payload = encode(&Array::new(&[2], &[1i32, 2]).unwrap());
        assert!((0..payload.len()).all(|len| Array::decode(&payload[..len]).is_none()));
    }
}
