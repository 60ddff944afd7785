//! Reading a segment without its large payloads, which are checked when they are needed.

use std::io;

use crate::folder::Folder;
use crate::format::{HEADER_BYTES, Header, OPENING_BYTES};

/// How much is read at once: little behind a payload that was skipped, and then more and more.
const LEAST_READ: usize = 256;
const MOST_READ: usize = 1 << 20;

/// How much of a segment is read.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    Whole,
    /// What follows the last seal may be torn, so that is read whole.
    Unsealed,
    Heads,
}

pub struct Skimmed {
    pub bytes: Vec<u8>,
    /// Before this offset, zeros may stand for large payloads.
    pub whole_from: usize,
}

struct Reader<'a, F> {
    folder: &'a mut F,
    name: &'a str,
    bytes: Vec<u8>,
    /// All before this has been read or skipped.
    done: usize,
    next_read: usize,
}

impl<F: Folder> Reader<'_, F> {
    fn read_to(&mut self, end: usize) -> io::Result<()> {
        if self.done < end.min(self.bytes.len()) {
            let end = end.max(self.done + self.next_read).min(self.bytes.len());
            self.folder.read_at(self.name, self.done as u64, &mut self.bytes[self.done..end])?;
            (self.done, self.next_read) = (end, MOST_READ.min(2 * self.next_read));
        }
        Ok(())
    }

    /// Goes from record to record. Says where that has ended, and where the last seal was.
    fn walk(&mut self) -> io::Result<(usize, usize)> {
        self.read_to(HEADER_BYTES)?;
        let Ok(header) = Header::decode(&self.bytes) else { return Ok((0, 0)) };
        let (mut at, mut sealed) = (HEADER_BYTES, HEADER_BYTES);
        loop {
            self.read_to(at + OPENING_BYTES)?;
            let Some(outline) = header.outline(at as u64, &self.bytes[at..]) else {
                return Ok((at, sealed));
            };
            self.read_to(at + outline.head_len)?;
            sealed = if outline.is_seal { at } else { sealed };
            at += outline.len;
            if self.done < at {
                (self.done, self.next_read) = (at, LEAST_READ);
            }
        }
    }
}

pub fn skim(folder: &mut impl Folder, name: &str, depth: Depth) -> io::Result<Skimmed> {
    let len = folder.len(name)? as usize;
    let mut reader = Reader { folder, name, bytes: vec![0; len], done: 0, next_read: LEAST_READ };
    let whole_from = match depth {
        Depth::Whole => 0,
        Depth::Unsealed => reader.walk()?.1,
        Depth::Heads => reader.walk()?.0,
    };
    reader.done = whole_from;
    reader.read_to(len)?;
    Ok(Skimmed { bytes: reader.bytes, whole_from })
}
