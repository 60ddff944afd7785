//! The bytes of a backup, as `docs/backup.md` describes them.

use std::io::{self, BufReader, BufWriter, Read, Write};

use brokerd_client::Settings;
use serde::{Deserialize, Serialize};

use crate::failure::{Context, Failure, Result};

const MAGIC: &[u8; 8] = b"brokerdB";
const VERSION: u32 = 1;

/// Far more than a message's headers take.
const MAX_FIELDS_BYTES: u32 = 1 << 20;

const BUFFER_BYTES: usize = 256 << 10;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Queue(Box<QueueRecord>),
    Message(MessageRecord),
    /// How many messages there were.
    End(u64),
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct QueueRecord {
    /// The queue's, or with a `topic` the group's.
    pub name: String,
    pub topic: Option<String>,
    pub settings: Settings,
    pub shut_down: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Times are in microseconds since 1970.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MessageRecord {
    /// Which of the backup's queues, from 0.
    #[serde(skip_serializing_if = "is_default")]
    pub queue: usize,
    #[serde(skip_serializing_if = "is_default")]
    pub encoding: u8,
    #[serde(skip_serializing_if = "is_default")]
    pub headers: Vec<(String, String)>,
    #[serde(skip_serializing_if = "is_default")]
    pub priority: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub failures: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub due_us: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub expires_us: Option<u64>,
}

/// It takes in the offset, so that a record which has been moved does not pass.
fn check_of_lengths(offset: u64, fields: u32, payload: u64) -> u32 {
    let mut check = crc32fast::Hasher::new();
    [&offset.to_le_bytes()[..], &fields.to_le_bytes(), &payload.to_le_bytes()]
        .iter()
        .for_each(|it| check.update(it));
    check.finalize()
}

pub struct Writer<W: Write> {
    out: BufWriter<W>,
    offset: u64,
    fields: Vec<u8>,
}

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> io::Result<Self> {
        let out = BufWriter::with_capacity(BUFFER_BYTES, out);
        let mut writer = Self { out, offset: 0, fields: Vec::new() };
        writer.write(MAGIC)?;
        writer.write(&VERSION.to_le_bytes()).map(|()| writer)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.offset += bytes.len() as u64;
        self.out.write_all(bytes)
    }

    pub fn add(&mut self, record: &Record, payload: &[u8]) -> io::Result<()> {
        let (mut fields, mut checksum) =
            (std::mem::take(&mut self.fields), crc32fast::Hasher::new());
        fields.clear();
        rmp_serde::encode::write_named(&mut fields, record).map_err(io::Error::other)?;
        let (fields_len, payload_len) = (fields.len() as u32, payload.len() as u64);
        let check = check_of_lengths(self.offset, fields_len, payload_len);
        [&fields_len.to_le_bytes()[..], &payload_len.to_le_bytes(), &check.to_le_bytes()]
            .iter()
            .try_for_each(|it| self.write(it))?;
        // Each part is written while the checksum has left it in the cache.
        for part in [&fields[..]].into_iter().chain(payload.chunks(BUFFER_BYTES)) {
            checksum.update(part);
            self.write(part)?;
        }
        self.fields = fields;
        self.write(&checksum.finalize().to_le_bytes())
    }

    pub fn finish(mut self, messages: u64) -> io::Result<()> {
        self.add(&Record::End(messages), &[])?;
        self.out.flush()
    }
}

pub struct Reader<R> {
    input: BufReader<R>,
    /// What errors call it.
    name: String,
    offset: u64,
    /// Where the present record begins.
    start: u64,
    fields: Vec<u8>,
}

impl<R: Read> Reader<R> {
    pub fn new(input: R, name: String) -> Result<Self> {
        let input = BufReader::with_capacity(BUFFER_BYTES, input);
        let mut reader = Self { input, name, offset: 0, start: 0, fields: Vec::new() };
        if reader.array()? != *MAGIC {
            return Err(Failure::error(format!(
                "{} is no backup, as offset 0 shows; make one with `brokerctl backup`",
                reader.name
            )));
        }
        match u32::from_le_bytes(reader.array()?) {
            VERSION => Ok(reader),
            other => Err(Failure::error(format!(
                "{} says at offset 8 that it has format {other}, and this brokerctl reads {VERSION}; use the release that wrote it",
                reader.name
            ))),
        }
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn damaged(&self) -> Failure {
        let Self { name, start, .. } = self;
        Failure::error(format!(
            "{name} is damaged in the record at offset {start}; use another copy"
        ))
    }

    fn fill(&mut self, mut bytes: &mut [u8]) -> Result<()> {
        while !bytes.is_empty() {
            let len = self.input.read(bytes).cannot(format_args!("read {}", self.name))?;
            if len == 0 {
                let Self { name, offset, .. } = self;
                return Err(Failure::error(format!(
                    "{name} is cut short at offset {offset}; use another copy"
                )));
            }
            (bytes, self.offset) = (&mut bytes[len..], self.offset + len as u64);
        }
        Ok(())
    }

    fn array<const LEN: usize>(&mut self) -> Result<[u8; LEN]> {
        let mut bytes = [0; LEN];
        self.fill(&mut bytes).map(|()| bytes)
    }

    /// Begins the next record, and says how long its payload is.
    pub fn begin(&mut self) -> Result<usize> {
        self.start = self.offset;
        let (fields_len, payload_len) =
            (u32::from_le_bytes(self.array()?), u64::from_le_bytes(self.array()?));
        let check = u32::from_le_bytes(self.array()?);
        if check != check_of_lengths(self.start, fields_len, payload_len)
            || fields_len > MAX_FIELDS_BYTES
        {
            return Err(self.damaged());
        }
        let mut fields = std::mem::take(&mut self.fields);
        fields.resize(fields_len as usize, 0);
        self.fill(&mut fields)?;
        self.fields = fields;
        Ok(payload_len as usize)
    }

    /// Reads the payload of the record that has been begun, and returns that record if it is whole.
    pub fn finish(&mut self, payload: &mut [u8]) -> Result<Record> {
        let mut checksum = crc32fast::Hasher::new();
        checksum.update(&self.fields);
        for part in payload.chunks_mut(BUFFER_BYTES) {
            self.fill(part)?;
            checksum.update(part);
        }
        match u32::from_le_bytes(self.array()?) == checksum.finalize() {
            true => self.fields(),
            false => Err(self.damaged()),
        }
    }

    /// What the record that has been begun says. That is not known to be whole before it is finished.
    pub fn fields(&self) -> Result<Record> {
        rmp_serde::from_slice(&self.fields).map_err(|_| self.damaged())
    }

    /// Nothing may follow the last record.
    pub fn check_end(&mut self) -> Result<()> {
        self.start = self.offset;
        match self.input.read(&mut [0]).cannot(format_args!("read {}", self.name))? {
            0 => Ok(()),
            _ => Err(self.damaged()),
        }
    }
}
