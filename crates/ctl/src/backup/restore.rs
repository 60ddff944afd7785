//! `restore`. The messages go to drafts, which get their names only once the whole file has been read.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, SystemTime};
use std::{mem, thread};

use brokerd_client::{Client, Encoding, Envelope, ErrorKind, Placement, Queue, Wrapped};
use clap::Args;

use super::format::{MessageRecord, QueueRecord, Reader, Record};
use super::{Summary, micros_since_1970};
use crate::failure::{Context, Failure, Result};
use crate::global::Global;
use crate::progress::{Goal, Progress};
use crate::report::{count, note};

/// A batch shares one sync. A payload that is larger goes straight into the arena.
const BATCH_BYTES: usize = 8 << 20;
const BATCH_MESSAGES: usize = 16_384;

#[derive(Args)]
pub struct Restore {
    /// The backup, or - for standard input
    file: PathBuf,
    /// Delete the queues that have the same names, with their messages
    #[arg(long)]
    replace: bool,
}

/// A step that waits for the daemon, and is made while the next is being read.
type Put = Box<dyn FnOnce() -> brokerd_client::Result<()> + Send>;

struct Draft {
    queue: Queue,
    record: QueueRecord,
}

struct Loader<'a, R> {
    client: &'a Client,
    reader: Reader<R>,
    replace: bool,
    drafts: Vec<Draft>,
    puts: SyncSender<Put>,
    /// For the draft that has had the last message.
    batch: Vec<Wrapped<Vec<u8>>>,
    batch_bytes: usize,
    current: usize,
    summary: Summary,
    expired: u64,
}

impl Restore {
    pub fn run(self, global: &Global) -> Result<()> {
        let client = global.connect("restore")?;
        let loaded = if self.file == Path::new("-") {
            Reader::new(io::stdin().lock(), "standard input".into())
                .and_then(|it| self.load(&client, it, Goal::Unknown))
        } else {
            let name = format!("{:?}", self.file);
            let file = File::open(&self.file).cannot(format_args!("read {name}"))?;
            let goal = file
                .metadata()
                .ok()
                .filter(|it| it.is_file())
                .map_or(Goal::Unknown, |it| Goal::Bytes(it.len()));
            Reader::new(file, name).and_then(|it| self.load(&client, it, goal))
        };
        let (drafts, summary) = loaded.map_err(|failure| failure.noting("nothing was restored"))?;
        self.install(&client, &drafts)?;
        global.report(&summary, || format!("restored {}\n", summary.text()))
    }

    fn load(
        &self,
        client: &Client,
        reader: Reader<impl Read>,
        goal: Goal,
    ) -> Result<(Vec<Draft>, Summary)> {
        let (puts, to_make) = mpsc::sync_channel::<Put>(0);
        let sender = thread::spawn(move || to_make.into_iter().try_for_each(|put| put()));
        let (drafts, batch, batch_bytes, current, summary, expired) = Default::default();
        let loader = Loader {
            client,
            reader,
            replace: self.replace,
            drafts,
            puts,
            batch,
            batch_bytes,
            current,
            summary,
            expired,
        };
        let loaded = loader.load(Progress::new(goal, false));
        sender.join().map_err(|_| Failure::error("a thread has crashed"))??;
        loaded
    }

    fn install(&self, client: &Client, drafts: &[Draft]) -> Result<()> {
        let (mut topics, mut placements) = (Vec::new(), Vec::new());
        for Draft { queue, record: QueueRecord { name, topic, settings, shut_down } } in drafts {
            let topic = topic.as_ref().map(|it| client.topic(it)).transpose()?;
            let handle = topic.as_ref().map(|it| it.info()).transpose()?.map(|it| it.handle);
            topics.push(topic);
            let (draft, settings) = (queue.handle(), settings.clone().into());
            placements.push(Placement {
                draft,
                name,
                topic: handle,
                settings,
                shut_down: *shut_down,
            });
        }
        Ok(client.install(placements, self.replace)?)
    }
}

impl<R: Read> Loader<'_, R> {
    fn load(mut self, mut progress: Progress) -> Result<(Vec<Draft>, Summary)> {
        let most = BATCH_BYTES.min(self.client.budget() as usize / 16);
        loop {
            let (start, len) = (self.reader.offset(), self.reader.begin()?);
            if len > most {
                self.load_large(len)?;
            } else {
                let mut payload = vec![0; len];
                match self.reader.finish(&mut payload)? {
                    Record::Queue(record) if self.summary.messages + self.expired == 0 => {
                        self.add_draft(*record)?
                    }
                    Record::Message(record) => {
                        if let Some(envelope) = self.accept(&record, len)? {
                            self.batch.push(envelope.wrap(payload));
                            self.batch_bytes += len
                                + record
                                    .headers
                                    .iter()
                                    .map(|it| it.0.len() + it.1.len())
                                    .sum::<usize>();
                        }
                    }
                    Record::End(messages) if messages == self.summary.messages + self.expired => {
                        break;
                    }
                    Record::Queue(_) | Record::End(_) => return Err(self.reader.damaged()),
                }
            }
            if self.batch_bytes >= most || self.batch.len() >= BATCH_MESSAGES {
                self.flush()?;
            }
            progress.advance(1, (self.reader.offset() - start) as usize);
        }
        self.reader.check_end()?;
        self.flush()?;
        drop(progress);
        if self.expired > 0 {
            note(format!(
                "left out {} whose time to live has ended",
                count(self.expired, "message")
            ));
        }
        Ok((self.drafts, self.summary))
    }

    fn load_large(&mut self, len: usize) -> Result<()> {
        let Record::Message(record) = self.reader.fields()? else {
            return Err(self.reader.damaged());
        };
        let envelope = self.accept(&record, len)?;
        self.flush()?;
        let mut loan = self.drafts[self.current].queue.loan(len)?;
        self.reader.finish(&mut loan)?;
        let Some(envelope) = envelope else { return Ok(()) };
        loan.set_envelope(envelope);
        self.send(Box::new(move || loan.send()))
    }

    fn add_draft(&mut self, record: QueueRecord) -> Result<()> {
        let QueueRecord { name, topic, .. } = &record;
        // The daemon checks again at the end. This spares the wait.
        let exists = match topic {
            _ if self.replace => false,
            Some(_) => self
                .client
                .queues()?
                .iter()
                .any(|it| it.topic == *topic && it.group.as_ref() == Some(name)),
            None => self.client.existing_queue(name).is_ok(),
        };
        if exists {
            let kind = if topic.is_some() { "group" } else { "queue" };
            return Err(Failure::error(format!(
                "{kind} {name:?} exists; delete it first, or give --replace"
            )));
        }
        // These come last: with its claims back, a queue may have more than its bounds allow.
        let mut settings = record.settings.clone();
        (settings.max_items, settings.max_bytes, settings.ttl_us) = (None, None, None);
        let queue = self.client.draft(&settings).map_err(|error| match error.kind() {
            ErrorKind::Invalid => Failure::error(format!("cannot restore {name:?}: {error}")),
            _ => error.into(),
        })?;
        self.drafts.push(Draft { queue, record });
        self.summary.queues += 1;
        Ok(())
    }

    /// The envelope of a message, unless it has expired.
    fn accept(&mut self, record: &MessageRecord, len: usize) -> Result<Option<Envelope>> {
        if record.queue >= self.drafts.len() {
            return Err(self.reader.damaged());
        }
        if record.queue != self.current {
            self.flush()?;
            self.current = record.queue;
        }
        let mut envelope = Envelope::new()
            .encoding(Encoding(record.encoding))
            .priority(record.priority)
            .failures(record.failures);
        if !record.headers.is_empty() {
            envelope =
                envelope.headers(record.headers.iter().map(|(name, value)| (&**name, &**value)));
        }
        if record.due_us.or(record.expires_us).is_some() {
            let now = micros_since_1970(SystemTime::now());
            let due = record.due_us.unwrap_or(now).max(now);
            envelope = envelope.delay(Duration::from_micros(due - now));
            match record.expires_us.map(|it| it.saturating_sub(due)) {
                Some(0) => {
                    self.expired += 1;
                    return Ok(None);
                }
                Some(ttl) => envelope = envelope.ttl(Duration::from_micros(ttl)),
                None => {}
            }
        }
        self.summary.messages += 1;
        self.summary.bytes += len as u64;
        Ok(Some(envelope))
    }

    fn flush(&mut self) -> Result<()> {
        if self.batch.is_empty() {
            return Ok(());
        }
        let (queue, batch) = (self.drafts[self.current].queue.clone(), mem::take(&mut self.batch));
        self.batch_bytes = 0;
        self.send(Box::new(move || queue.put_many(batch)))
    }

    /// If this fails, the thread has the reason.
    fn send(&self, put: Put) -> Result<()> {
        self.puts.send(put).map_err(|_| Failure::error("a put has failed"))
    }
}
