//! Byte order marks: a file that starts with one is read as the UTF-8 that it stands for.

use std::collections::VecDeque;
use std::io::{self, Cursor, Read};
use std::ops::Range;

const UTF8: &[u8] = b"\xef\xbb\xbf";
const UTF16_LITTLE: &[u8] = b"\xff\xfe";
const UTF16_BIG: &[u8] = b"\xfe\xff";
const UTF32_LITTLE: &[u8] = b"\xff\xfe\0\0";
const UTF32_BIG: &[u8] = b"\0\0\xfe\xff";
const MARKS: [&[u8]; 5] = [UTF8, UTF32_LITTLE, UTF32_BIG, UTF16_LITTLE, UTF16_BIG];

const LEADING_SURROGATES: Range<u16> = 0xd800..0xdc00;

/// `input` without its mark. If it has none, its bytes pass unchanged.
pub fn decode<'a>(mut input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    // Byte by byte, and only while it could be a mark: a short first line must not wait for more.
    let mut start = Vec::new();
    while MARKS.iter().any(|mark| mark.len() > start.len() && mark.starts_with(&start))
        && input.by_ref().take(1).read_to_end(&mut start)? > 0
    {}
    let mark = MARKS.into_iter().find(|mark| start.starts_with(mark)).unwrap_or_default();
    let rest = Cursor::new(start.split_off(mark.len())).chain(input);
    Ok(match mark {
        UTF16_LITTLE => Box::new(Utf16::new(rest, u16::from_le_bytes)),
        UTF16_BIG => Box::new(Utf16::new(rest, u16::from_be_bytes)),
        UTF32_LITTLE | UTF32_BIG => {
            return Err(io::Error::other(
                "it is UTF-32; convert it with `iconv -f utf-32 -t utf-8`",
            ));
        }
        _ => Box::new(rest),
    })
}

struct Utf16<R> {
    input: R,
    to_unit: fn([u8; 2]) -> u16,
    /// The start of a character whose rest has not come yet.
    undecoded: Vec<u8>,
    decoded: VecDeque<u8>,
}

impl<R: Read> Utf16<R> {
    fn new(input: R, to_unit: fn([u8; 2]) -> u16) -> Self {
        Self { input, to_unit, undecoded: Vec::new(), decoded: VecDeque::new() }
    }

    fn decode(&mut self, bytes: &[u8]) -> Option<()> {
        self.undecoded.extend(bytes);
        let mut units: Vec<_> =
            self.undecoded.as_chunks().0.iter().copied().map(self.to_unit).collect();
        units.pop_if(|unit| LEADING_SURROGATES.contains(unit));
        self.undecoded.drain(..2 * units.len());
        self.decoded.extend(String::from_utf16(&units).ok()?.bytes());
        Some(())
    }
}

impl<R: Read> Read for Utf16<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.decoded.is_empty() {
            let len = self.input.read(buffer)?;
            if len == 0 && self.undecoded.is_empty() {
                break;
            }
            if len == 0 || self.decode(&buffer[..len]).is_none() {
                return Err(io::Error::other("it starts as UTF-16, but is not; save it as UTF-8"));
            }
        }
        self.decoded.read(buffer)
    }
}
