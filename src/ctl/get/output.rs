//! Writes claims out. Nothing is buffered, so what is acknowledged has left this process.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;

use brokerd_client::Claim;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::ctl::failure::{Context, Failure, Result};
use crate::ctl::interrupt::{CHECK_INTERVAL, Interrupt};
use crate::ctl::progress::{Progress, STEP_BYTES};
use crate::ctl::report::{self, MessageReport};

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Raw,
    Lines,
    Json,
}

/// A claim, and how much of it has been written.
struct Record {
    claim: Claim,
    /// What to write in place of the payload.
    json: Option<String>,
    ending: &'static [u8],
    written: usize,
}

impl Record {
    fn new(claim: Claim, format: Format) -> Self {
        let json =
            (format == Format::Json).then(|| report::json(&MessageReport::from(claim.message())));
        Self { claim, json, ending: if format == Format::Raw { b"" } else { b"\n" }, written: 0 }
    }

    fn unwritten(&self) -> [&[u8]; 2] {
        let body = self.json.as_ref().map_or(&*self.claim, |json| json.as_bytes());
        let in_body = self.written.min(body.len());
        [&body[in_body..], &self.ending[self.written - in_body..]]
    }

    fn unwritten_len(&self) -> usize {
        self.unwritten().iter().map(|piece| piece.len()).sum()
    }
}

pub struct Output {
    file: File,
    format: Format,
}

impl Output {
    pub fn stdout(format: Format) -> Result<Self> {
        let file = io::stdout().as_fd().try_clone_to_owned().cannot("write to standard output")?;
        Ok(Self { file: file.into(), format })
    }

    pub fn is_pipe(&self) -> bool {
        self.file.metadata().is_ok_and(|metadata| metadata.file_type().is_fifo())
    }

    /// Acknowledges each claim once all of it is written, and releases those that were not.
    pub fn deliver(
        &mut self,
        claims: Vec<Claim>,
        progress: &mut Progress,
        interrupt: &Interrupt,
    ) -> Result<()> {
        let mut records = claims.into_iter().map(|claim| Record::new(claim, self.format)).collect();
        let written = self.write_all(&mut records, progress, interrupt);
        let released = records.into_iter().try_for_each(|record| record.claim.release());
        written.and(released.map_err(Into::into))
    }

    fn write_all(
        &mut self,
        records: &mut VecDeque<Record>,
        progress: &mut Progress,
        interrupt: &Interrupt,
    ) -> Result<()> {
        while !records.is_empty() && !interrupt.has_come() {
            let bytes = self.write_some(records).map_err(|cause| {
                Failure::error(format!(
                    "cannot write to standard output: {cause}; what was not written stays queued"
                ))
            })?;
            let (before, mut left) = (records.len(), bytes);
            while let Some(record) = records.pop_front() {
                let len = record.unwritten_len();
                if len > left {
                    records.push_front(Record { written: record.written + left, ..record });
                    break;
                }
                left -= len;
                record.claim.ack()?;
            }
            progress.advance(before - records.len(), bytes);
        }
        Ok(())
    }

    /// Returns how many bytes went out, which is none if the reader is slow or a signal has come.
    fn write_some(&mut self, records: &VecDeque<Record>) -> io::Result<usize> {
        let mut room = STEP_BYTES;
        let pieces: Vec<_> = (records.iter().flat_map(Record::unwritten))
            .map(|piece| {
                let piece = &piece[..piece.len().min(room)];
                room -= piece.len();
                IoSlice::new(piece)
            })
            .filter(|piece| !piece.is_empty())
            .collect();
        if pieces.is_empty() || !self.await_room() {
            return Ok(0);
        }
        match self.file.write_vectored(&pieces) {
            Ok(0) => Err(ErrorKind::WriteZero.into()),
            Err(cause)
                if matches!(cause.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) =>
            {
                Ok(0)
            }
            written => written,
        }
    }

    /// A write that has moved nothing yet would be restarted after a signal, but `poll` is not.
    fn await_room(&self) -> bool {
        let timeout = Timespec::try_from(CHECK_INTERVAL).ok();
        poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], timeout.as_ref()) == Ok(1)
    }
}
