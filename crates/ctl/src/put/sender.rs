//! Moves sources into a queue or a topic.

use std::fs::File;
use std::io::Read;
use std::pin::pin;
use std::time::{Duration, Instant};

use brokerd_client::{Client, Envelope, Error, Loan, Outgoing, Queue, Topic};
use brokerd_protocol::limits::MAX_INLINE_BYTES;

use super::envelope::EnvelopeFlags;
use super::lines::{Lines, Separator};
use super::{json, text};
use crate::failure::{Failure, Result};
use crate::input::{Limit, Source, read_some};
use crate::progress::{Progress, STEP_BYTES};
use crate::report;

pub enum Destination {
    Queue(Queue),
    Topic(Client, Topic),
}

impl Destination {
    fn block_on<F: Future>(&self, future: F) -> F::Output {
        let client = match self {
            Self::Queue(queue) => &queue.client(),
            Self::Topic(client, _) => client,
        };
        let mut future = pin!(future);
        loop {
            if let Some(output) = client.block_on_timeout(future.as_mut(), Duration::MAX) {
                return output;
            }
        }
    }

    fn ignores_priority(&self) -> bool {
        matches!(self, Self::Queue(queue) if queue.ignores_priority())
    }

    fn loan(&self, len: usize, timeout: Option<Duration>) -> Result<Loan> {
        Ok(match self {
            Self::Queue(queue) => self.block_on(queue.loan_async(len, timeout)),
            Self::Topic(_, topic) => self.block_on(topic.loan_async(len, timeout)),
        }?)
    }

    fn put(&self, item: Item<'_>, timeout: Option<Duration>) -> Result<()> {
        Ok(match self {
            Self::Queue(queue) => self.block_on(queue.put_async(item, timeout)),
            Self::Topic(_, topic) => self.block_on(topic.publish_async(item, timeout)),
        }?)
    }

    fn put_many(
        &self,
        items: &[Item<'_>],
        timeout: Option<Duration>,
    ) -> brokerd_client::Result<usize> {
        match self {
            Self::Queue(queue) => self.block_on(queue.put_many_async(items, timeout)),
            Self::Topic(_, topic) => self.block_on(topic.publish_many_async(items, timeout)),
        }
    }
}

/// A payload in an envelope that it may share with others.
#[derive(Clone, Copy)]
struct Item<'a>(&'a [u8], &'a Envelope);

impl Outgoing for Item<'_> {
    fn size(&self) -> usize {
        self.0.len()
    }

    fn write_to(&self, out: &mut [u8]) {
        out.copy_from_slice(self.0);
    }

    fn as_slice(&self) -> Option<&[u8]> {
        Some(self.0)
    }

    fn envelope(&self) -> &Envelope {
        self.1
    }
}

pub struct Sender<'a> {
    pub destination: Destination,
    pub flags: &'a EnvelopeFlags,
    pub timeout: Option<Duration>,
    pub progress: Progress,
}

impl Sender<'_> {
    /// Sends all of `source` as one message.
    pub fn send(&mut self, source: &Source<'_>, limit: Limit) -> Result<()> {
        let file = source.open()?;
        match source.size.map(|size| size as usize) {
            Some(size) if size > MAX_INLINE_BYTES => self.send_in_place(source, file, size)?,
            // That includes the files in /proc, which claim to be empty.
            _ => self.send_buffered(source, &file, limit)?,
        }
        self.progress.advance(1, 0);
        Ok(())
    }

    fn send_in_place(&mut self, source: &Source<'_>, mut file: File, size: usize) -> Result<()> {
        let asked = Instant::now();
        let mut loan = self.destination.loan(size, self.timeout)?;
        let timeout = self.timeout.map(|timeout| timeout.saturating_sub(asked.elapsed()));
        let mut filled = 0;
        while filled < size {
            let step = &mut loan[filled..size.min(filled + STEP_BYTES)];
            let len @ 1.. = source.reading(read_some(&mut file, step))? else { break };
            filled += len;
            self.progress.advance(0, len);
        }
        source.check_end(&file, size as u64, "send")?;
        loan.truncate(filled);
        loan.set_envelope(self.flags.of_file(source));
        Ok(self.destination.block_on(loan.send_async(timeout)).map_err(Error::from)?)
    }

    /// A pipe's size is known only at its end, and a slow one should hold no arena until then.
    fn send_buffered(&mut self, source: &Source<'_>, file: &File, limit: Limit) -> Result<()> {
        let payload = source.read_rest(file, limit, |len| self.progress.advance(0, len))?;
        self.destination.put(Item(&payload, &self.flags.of_file(source)), self.timeout)
    }

    /// Sends each line of `source` as a message.
    pub fn send_lines(
        &mut self,
        source: &Source<'_>,
        separator: Separator,
        limit: Limit,
    ) -> Result<()> {
        let (file, envelope) = (source.open()?, self.flags.plain());
        let (input, noun): (Box<dyn Read>, _) = match separator {
            Separator::Newline => (source.reading(text::decode(file))?, "line"),
            Separator::Nul => (Box::new(file), "item"),
        };
        let mut input = Lines::new(input, separator);
        let before = self.progress.tally.messages;
        let next_line = |sender: &Self| {
            format!("{noun} {} of {source}", sender.progress.tally.messages - before + 1)
        };
        while let Some(batch) = source.reading(input.read())? {
            let lines: Vec<_> = separator.split(batch).map(|line| Item(line, &envelope)).collect();
            if separator == Separator::Newline
                && self.progress.tally.messages == before
                && ends_lines_with_cr(batch)
            {
                report::note(format_args!(
                    "warning: {source} has CR but no LF, so it is one line; to split it at each \
                     CR, pipe it through `tr '\\r' '\\n'`"
                ));
            }
            let fitting = lines.iter().take_while(|line| line.size() as u64 <= limit.bytes).count();
            self.send_batch(&lines[..fitting])?;
            if let Some(line) = lines.get(fitting) {
                return Err(limit.refuse(next_line(self), line.size() as u64, true));
            }
            self.progress.advance(0, batch.len());
            if input.unfinished() as u64 > limit.bytes {
                return Err(limit.refuse(next_line(self), input.unfinished() as u64, false));
            }
        }
        Ok(())
    }

    /// Sends the message that each line of `source` describes.
    pub fn send_json(&mut self, source: &Source<'_>, limit: Limit) -> Result<()> {
        let input = source.reading(text::decode(source.open()?))?;
        let mut input = Lines::new(input, Separator::Newline);
        let (mut number, mut may_warn) = (0u64, self.destination.ignores_priority());
        while let Some(batch) = source.reading(input.read())? {
            let mut messages = Vec::new();
            let parsed = Separator::Newline.split(batch).try_for_each(|line| {
                number += 1;
                if line.trim_ascii().is_empty() {
                    return Ok(());
                }
                let record =
                    json::parse(line).map_err(|cause| no_record(source, number, &cause))?;
                limit.admit(
                    format_args!("line {number} of {source}"),
                    record.payload.len() as u64,
                )?;
                if may_warn && self.flags.keeps_priority_of(&record) {
                    may_warn = false;
                    report::note(format_args!(
                        "warning: the queue ignores the priorities in {source}; use one that was \
                         created with --order priority"
                    ));
                }
                messages.push((self.flags.of_record(&record), record.payload));
                Ok::<_, Failure>(())
            });
            // All that comes before a bad line goes in, wherever the reads happen to end.
            let items = messages.iter().map(|(envelope, payload)| Item(payload, envelope));
            self.send_batch(&items.collect::<Vec<_>>())?;
            parsed?;
            self.progress.advance(0, batch.len());
            if input.unfinished() as u64 > json::max_line_bytes(limit.bytes) {
                let cause = "it is longer than that of any message that would fit";
                return Err(no_record(source, number + 1, cause));
            }
        }
        Ok(())
    }

    fn send_batch(&mut self, mut rest: &[Item<'_>]) -> Result<()> {
        while let Some(&first) = rest.first() {
            let batch = self.destination.put_many(rest, self.timeout);
            let sent = match batch.inspect_err(|error| self.progress.advance(error.count(), 0))? {
                // A batch only says how many went in. A single put says why not.
                0 => self.destination.put(first, Some(Duration::ZERO)).map(|()| 1)?,
                sent => sent,
            };
            self.progress.advance(sent, 0);
            rest = &rest[sent..];
        }
        Ok(())
    }
}

fn no_record(source: &Source<'_>, line: u64, cause: &str) -> Failure {
    Failure::error(format!(
        "line {line} of {source} is not a message: {cause}; write one object on each line, such as \
         {{\"text\":\"hello\"}}"
    ))
}

fn ends_lines_with_cr(batch: &[u8]) -> bool {
    !batch.contains(&b'\n') && batch.contains(&b'\r')
}
