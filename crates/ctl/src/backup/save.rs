//! `backup`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::iter::successors;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use brokerd_client::{Client, Order, Queue, QueueCopy, QueueInfo, Settings, Sighting};
use clap::Args;
use tempfile::NamedTempFile;

use super::format::{MessageRecord, QueueRecord, Record, Writer};
use super::{Summary, micros_since_1970};
use crate::failure::{Context, Failure, Result};
use crate::global::Global;
use crate::interrupt::Interrupt;
use crate::progress::{Goal, Progress};
use crate::report::queue_label;
use crate::stdio;

/// As many as the kernel follows.
const MOST_LINKS: usize = 40;

const MOST_TRIES: usize = 20;

#[derive(Args)]
pub struct Backup {
    /// Where to write it, or - for standard output
    file: PathBuf,
    /// Queues and groups as `queue list` shows them, with their dead letters [default: all durable ones]
    queues: Vec<String>,
}

impl Backup {
    pub fn run(self, global: &Global) -> Result<()> {
        let client = global.connect("backup")?;
        if self.file == Path::new("-") {
            if io::stdout().is_terminal() {
                return Err(Failure::error(
                    "a backup is not for a terminal; name a file, or redirect it",
                ));
            }
            return write(self.copy(&client)?, stdio::stdout()?, "standard output", || false)
                .map(drop);
        }
        let (name, copies) = (format!("{:?}", self.file), self.copy(&client)?);
        let summary = match self.file.metadata() {
            // A pipe or a device must not be replaced.
            Ok(found) if !found.is_file() => {
                let file = File::create(&self.file).cannot(format_args!("write to {name}"))?;
                write(copies, file, &name, || false)?
            }
            _ => {
                // Dying at once would leave the unfinished file behind.
                let interrupt = Interrupt::catch()?;
                let is_stopped = || interrupt.has_come();
                let saved = self.replace_file(&name, |file| write(copies, file, &name, is_stopped));
                interrupt.pass_on();
                saved?
            }
        };
        global.report(&summary, || format!("saved {}\n", summary.text()))
    }

    /// An earlier backup stays until the new one is whole and on the disk.
    fn replace_file(
        &self,
        name: &str,
        fill: impl FnOnce(&File) -> Result<Summary>,
    ) -> Result<Summary> {
        let action = format!("write to {name}");
        // A link is followed even if it leads to no file yet.
        let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
        let start = std::path::absolute(&self.file).cannot(&action)?;
        let path = successors(Some(start), follow).take(MOST_LINKS).last().unwrap_or_default();
        let directory = path.parent().unwrap_or(&path);
        let draft = NamedTempFile::with_prefix_in(".brokerd-backup-", directory).cannot(&action)?;
        let summary = fill(draft.as_file())?;
        draft.as_file().sync_all().cannot(&action)?;
        draft.persist(&path).map_err(io::Error::from).cannot(&action)?;
        File::open(directory).and_then(|it| it.sync_all()).cannot(&action)?;
        Ok(summary)
    }

    /// Begins anew if the queues have changed meanwhile, as when one gets its first dead letter.
    fn copy(&self, client: &Client) -> Result<Vec<(QueueCopy, QueueInfo)>> {
        let outline = |chosen: &[(Queue, QueueInfo)]| -> Vec<_> {
            chosen.iter().map(|(_, info)| (info.handle, describe(info))).collect()
        };
        let mut chosen = self.choose(client)?;
        for _ in 0..MOST_TRIES {
            let copies =
                client.copy_queues(&chosen.iter().map(|it| it.0.clone()).collect::<Vec<_>>())?;
            let before = std::mem::replace(&mut chosen, self.choose(client)?);
            if outline(&before) == outline(&chosen) {
                return Ok(copies.into_iter().zip(before.into_iter().map(|it| it.1)).collect());
            }
        }
        Err(Failure::error(
            "queues keep being created or changed; name those to back up after the file",
        ))
    }

    fn choose(&self, client: &Client) -> Result<Vec<(Queue, QueueInfo)>> {
        let mut named = BTreeMap::new();
        for info in client.queues()? {
            if info.group.is_some() || (info.kind == "queue" && info.name.is_some()) {
                named.insert(queue_label(&info), info);
            }
        }
        if let Some(name) = self.queues.iter().find(|&it| !named.contains_key(it)) {
            let advice = "`brokerctl queue list` shows those there are";
            return Err(Failure::nothing(format!("there is no queue or group {name:?}; {advice}")));
        }
        named.retain(|label, info| match self.queues.as_slice() {
            [] => info.durable,
            names => names.iter().any(|it| label == it || label.strip_suffix(".dead") == Some(it)),
        });
        let mut chosen = Vec::new();
        for info in named.into_values() {
            // One that has been deleted is listed for as long as anyone holds it.
            let opened = match &info.name {
                Some(name) => client.existing_queue(name),
                None => client.queue_by_handle(info.handle),
            };
            match opened {
                Err(error)
                    if self.queues.is_empty()
                        && error.kind() == brokerd_client::ErrorKind::NotFound => {}
                opened => chosen.push(opened.and_then(|it| it.info().map(|info| (it, info)))?),
            }
        }
        match chosen.is_empty() {
            true => Err(Failure::nothing(
                "no queue is durable; name the queues to back up after the file",
            )),
            false => Ok(chosen),
        }
    }
}

fn write(
    chosen: Vec<(QueueCopy, QueueInfo)>,
    out: impl Write,
    name: &str,
    is_stopped: impl Fn() -> bool,
) -> Result<Summary> {
    let action = format!("write to {name}");
    let queues = chosen.len() as u64;
    let mut writer = Writer::new(out).cannot(&action)?;
    for (_, info) in &chosen {
        writer.add(&Record::Queue(describe(info).into()), &[]).cannot(&action)?;
    }
    let expected = chosen.iter().map(|(_, it)| it.ready + it.delayed + it.in_flight).sum();
    let mut progress = Progress::new(Goal::Messages(expected), false);
    for (queue, (copy, info)) in chosen.into_iter().enumerate() {
        while let (batch @ [_, ..], now) = (&copy.read()?[..], SystemTime::now()) {
            if is_stopped() {
                return Err(Failure::error("the backup was interrupted"));
            }
            for sighting in batch {
                writer
                    .add(
                        &Record::Message(record_of(sighting, queue, &info, now)?),
                        &sighting.message,
                    )
                    .cannot(&action)?;
            }
            progress.advance(batch.len(), batch.iter().map(|it| it.message.len()).sum());
        }
    }
    let (messages, bytes) = (progress.tally.messages, progress.tally.bytes);
    writer.finish(messages).cannot(&action)?;
    Ok(Summary { queues, messages, bytes })
}

fn describe(info: &QueueInfo) -> QueueRecord {
    let mut settings = Settings::new()
        .order(info.order)
        .when_full(info.when_full)
        .min_after_dequeue(info.min_after_dequeue)
        .producers(info.expected_producers)
        .durable(info.durable)
        .paused(info.paused);
    (settings.max_items, settings.max_bytes, settings.ttl_us) =
        (info.max_items, info.max_bytes, info.ttl_us);
    (settings.max_attempts, settings.seed) = (info.max_attempts, info.seed);
    let name = info.name.clone().or(info.group.clone()).unwrap_or_default();
    QueueRecord { name, topic: info.topic.clone(), settings, shut_down: info.shut_down }
}

fn record_of(
    sighting: &Sighting,
    queue: usize,
    info: &QueueInfo,
    now: SystemTime,
) -> Result<MessageRecord> {
    let Sighting { message, put_at, .. } = sighting;
    if !message.contained().is_empty() {
        return Err(Failure::error(format!(
            "a message of {:?} holds references to objects or queues, which no file can keep; leave that queue out",
            queue_label(info)
        )));
    }
    Ok(MessageRecord {
        queue,
        encoding: message.encoding().0,
        headers: message.headers().map(|(name, value)| (name.into(), value.into())).collect(),
        priority: if info.order == Order::Shuffle { 0 } else { message.priority() },
        failures: message.attempt() - 1,
        due_us: (*put_at > now).then(|| micros_since_1970(*put_at)),
        expires_us: message.ttl().map(|ttl| micros_since_1970(now + ttl)),
    })
}
