//! Cuts input into batches of lines, which end with a newline or with a NUL.

use std::io::{self, Read};

use crate::input::read_some;

/// How much is read at once, and so about the most in one batch.
const READ_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Separator {
    /// LF or CRLF.
    Newline,
    Nul,
}

impl Separator {
    fn last_byte(self) -> u8 {
        match self {
            Self::Newline => b'\n',
            Self::Nul => 0,
        }
    }

    /// The lines of a batch, without their endings.
    pub fn split(self, batch: &[u8]) -> impl Iterator<Item = &[u8]> {
        let last = self.last_byte();
        batch
            .split_inclusive(move |&byte| byte == last)
            .map(move |line| line.strip_suffix(&[last]).map_or(line, |line| self.without_cr(line)))
    }

    fn without_cr(self, line: &[u8]) -> &[u8] {
        line.strip_suffix(b"\r").filter(|_| self == Self::Newline).unwrap_or(line)
    }
}

pub struct Lines<R> {
    input: R,
    separator: Separator,
    buffer: Vec<u8>,
    /// How much of the buffer the last batch had.
    given: usize,
    at_end: bool,
}

impl<R: Read> Lines<R> {
    pub fn new(input: R, separator: Separator) -> Self {
        Self { input, separator, buffer: Vec::new(), given: 0, at_end: false }
    }

    /// The lines that one more read completes, with their endings, so that none waits for a later
    /// one. There may be none. Returns `None` after the last.
    pub fn read(&mut self) -> io::Result<Option<&[u8]>> {
        if self.at_end {
            return Ok(None);
        }
        self.buffer.drain(..self.given);
        let old = self.buffer.len();
        self.buffer.resize(old + READ_BYTES, 0);
        let len = read_some(&mut self.input, &mut self.buffer[old..])?;
        self.buffer.truncate(old + len);
        self.at_end = len == 0;
        let ending = self.separator.last_byte();
        self.given = match self.buffer[old..].iter().rposition(|&byte| byte == ending) {
            Some(last) => old + last + 1,
            None if self.at_end => old,
            None => 0,
        };
        Ok(Some(&self.buffer[..self.given]))
    }

    /// The length so far of the line that has not ended yet.
    pub fn unfinished(&self) -> usize {
        self.separator.without_cr(&self.buffer[self.given..]).len()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::text;
    use super::*;

    /// Gives its bytes a few at a time, as a pipe may.
    struct Trickle<'a>(&'a [u8], usize);

    impl Read for Trickle<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let len = self.1.min(buffer.len());
            self.0.read(&mut buffer[..len])
        }
    }

    fn lines_of(bytes: &[u8], step: usize) -> Vec<String> {
        let mut lines = Lines::new(text::decode(Trickle(bytes, step)).unwrap(), Separator::Newline);
        let mut found = Vec::new();
        while let Some(batch) = lines.read().unwrap() {
            found.extend(
                Separator::Newline
                    .split(batch)
                    .map(|line| str::from_utf8(line).unwrap().to_owned()),
            );
        }
        found
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(48))]

        #[test]
        fn any_encoding_cut_anywhere_gives_the_same_lines(
            chars in prop::collection::vec(prop::sample::select(&['a', 'é', '😀', '\r', '\n']), 0..16),
            step in 1..8usize,
        ) {
            let text = String::from_iter(chars);
            let expected: Vec<_> = text.lines().collect();
            let marked = format!("\u{feff}{text}");
            let little: Vec<_> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big: Vec<_> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [text.as_bytes(), marked.as_bytes(), &little, &big] {
                prop_assert_eq!(&lines_of(bytes, step), &expected);
            }
        }
    }
}
