//! Writes claims out, and acknowledges each once the reader has taken all of it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Write};

use brokerd_client::Claim;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::failure::{Failure, Result};
use crate::interrupt::{CHECK_INTERVAL, Interrupt};
use crate::progress::{Progress, STEP_BYTES};
use crate::reader::{Kind, Reader};
use crate::report::{self, MessageReport};
use crate::stdio;

/// The most messages that are claimed at once, and so kept from other consumers.
const MAX_BATCH: u64 = 512;

/// A reader such as `head` takes all that a pipe holds, and throws away what it does not want. So
/// it is offered one message at a time at first, and then one for each this many that it has taken.
const TAKEN_PER_OFFER: u64 = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Raw,
    Lines,
    Json,
}

/// A claim, and where its bytes lie among those of its batch.
struct Record {
    claim: Claim,
    /// What to write in place of the payload.
    json: Option<String>,
    ending: &'static [u8],
    start: u64,
}

impl Record {
    fn new(claim: Claim, format: Format, start: u64) -> Self {
        let json = (format == Format::Json).then(|| {
            report::json(&MessageReport::from(claim.message()).known_as(claim.id(), claim.put_at()))
        });
        Self { claim, json, ending: if format == Format::Raw { b"" } else { b"\n" }, start }
    }

    fn body(&self) -> &[u8] {
        self.json.as_ref().map_or(&*self.claim, |json| json.as_bytes())
    }

    fn end(&self) -> u64 {
        self.start + (self.body().len() + self.ending.len()) as u64
    }

    /// What is left of it once this much of the batch has been written.
    fn after(&self, written: u64) -> [&[u8]; 2] {
        let done = (written.clamp(self.start, self.end()) - self.start) as usize;
        let in_body = done.min(self.body().len());
        [&self.body()[in_body..], &self.ending[done - in_body..]]
    }
}

pub struct Output {
    file: File,
    kind: Kind,
    format: Format,
}

impl Output {
    pub fn stdout(format: Format) -> Result<Self> {
        let file = stdio::stdout()?;
        Ok(Self { kind: Kind::of(&file), file, format })
    }

    /// For messages that have no queue to return to, so that nothing is gained by waiting.
    pub fn ignoring_the_reader(self) -> Self {
        Self { kind: Kind::Sink, ..self }
    }

    pub fn is_pipe(&self) -> bool {
        Kind::of(&self.file) == Kind::Pipe
    }

    /// How many messages to deliver next, when `taken` have been.
    pub fn batch_size(&self, taken: u64) -> u64 {
        match self.kind {
            Kind::Sink => MAX_BATCH,
            Kind::Pipe | Kind::Socket => (taken / TAKEN_PER_OFFER).clamp(1, MAX_BATCH),
        }
    }

    /// Acknowledges each claim once all of it is taken, and releases those that were not.
    pub fn deliver(
        &self,
        claims: Vec<Claim>,
        progress: &mut Progress,
        interrupt: &Interrupt,
    ) -> Result<()> {
        let mut records = VecDeque::<Record>::with_capacity(claims.len());
        for claim in claims {
            records.push_back(Record::new(claim, self.format, end_of(&records)));
        }
        let delivered = self.hand_over(&mut records, progress, interrupt);
        let released = records.into_iter().try_for_each(|record| record.claim.release());
        delivered.and(released.map_err(Into::into))
    }

    fn hand_over(
        &self,
        records: &mut VecDeque<Record>,
        progress: &mut Progress,
        interrupt: &Interrupt,
    ) -> Result<()> {
        let mut reader = Reader::new(&self.file, self.kind, end_of(records));
        // The batch goes out even if its daemon has gone, or the next one's would follow half a
        // message.
        let mut acked = Ok(());
        loop {
            let step = if reader.written < reader.total && !interrupt.has_come() {
                self.write_some(records, reader.written)
            } else if reader.taken < reader.written {
                reader.pause().map(|()| 0)
            } else {
                Ok(0)
            };
            // Even a reader that has gone may have taken more before it went.
            let bytes = *step.as_ref().unwrap_or(&0);
            let outcome = reader.update(bytes as u64).and(step);

            let taken = records.partition_point(|record| record.end() <= reader.taken);
            acked = acked.and(Claim::ack_many(records.drain(..taken).map(|record| record.claim)));
            progress.advance(taken, bytes);
            if records.is_empty() {
                return Ok(acked?);
            }
            outcome.map_err(|cause| {
                Failure::error(format!(
                    "cannot write to standard output: {cause}; what was not taken stays queued"
                ))
            })?;
            if interrupt.has_come() && (records[0].end() > reader.written || !reader.is_in_grace())
            {
                return Ok(acked?);
            }
        }
    }

    /// Returns how many bytes went out, which is none if the reader is slow or a signal has come.
    fn write_some(&self, records: &VecDeque<Record>, written: u64) -> io::Result<usize> {
        let mut room = STEP_BYTES;
        let pieces: Vec<_> = (records.iter().flat_map(|record| record.after(written)))
            .map(|piece| {
                let piece = &piece[..piece.len().min(room)];
                room -= piece.len();
                IoSlice::new(piece)
            })
            .filter(|piece| !piece.is_empty())
            .collect();
        if !self.await_room() {
            return Ok(0);
        }
        match (&self.file).write_vectored(&pieces) {
            Ok(0) => Err(ErrorKind::WriteZero.into()),
            Err(cause)
                if matches!(cause.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) =>
            {
                Ok(0)
            }
            written => written,
        }
    }

    /// Waits in `poll`, which a signal interrupts. The kernel would restart a blocked write.
    fn await_room(&self) -> bool {
        let timeout = Timespec::try_from(CHECK_INTERVAL).ok();
        poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], timeout.as_ref()) == Ok(1)
    }
}

fn end_of(records: &VecDeque<Record>) -> u64 {
    records.back().map_or(0, Record::end)
}
