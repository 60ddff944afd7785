//! The bytes of a segment, as `docs/durability.md` describes them. Reading is a pure function.

use std::time::Duration;

use brokerd_protocol::Encoding;
use brokerd_protocol::limits::MAX_INLINE_BYTES;

use crate::change::{Definition, Metadata, Phase};

const MAGIC: &[u8; 8] = b"brokerdQ";
/// The version that is written. Every earlier one is read too.
pub const VERSION: u32 = 2;
pub const HEADER_BYTES: usize = 36;

/// A record's length and its check come before its body, and the body's checksum after.
pub const PREFIX_BYTES: usize = 12;
pub const SUFFIX_BYTES: usize = 4;

/// So much of a record gives its [`Outline`].
pub const OPENING_BYTES: usize = PREFIX_BYTES + 5;

const SEAL: u8 = 1;
const DEFINE: u8 = 2;
const FORGET: u8 = 3;
const PUT: u8 = 4;
const MOVE: u8 = 5;
const FINISH: u8 = 6;
/// Its metadata has a checksum of its own, and so can be read without its payload.
const LARGE_PUT: u8 = 7;
const TOGETHER: u8 = 8;

const PHASES: [Phase; 3] = [Phase::Open, Phase::Draining, Phase::Closed];

const SUSPECT: u8 = 1;
const DELAYED: u8 = 2;
const HAS_TTL: u8 = 4;
const HAS_OWNER: u8 = 8;

/// Larger numbers are taken for damage, so counting on from one that was read cannot overflow.
pub const MAX_NUMBER: u64 = 1 << 62;

/// A new segment has this name until it is whole.
pub const DRAFT: &str = "draft";

/// A file that only takes up room. Removing it lets a full disk take the copies that free more.
pub const BALLAST: &str = "ballast";

pub fn name_of(segment: u64) -> String {
    format!("{segment:016}.log")
}

/// The start of a segment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    pub version: u32,
    /// Mixed into each record's check, so that no payload can pass for a record.
    pub salt: u32,
    pub number: u64,
    /// The length of the segment before it.
    pub previous_len: u64,
}

#[derive(Debug, PartialEq)]
pub enum BadHeader {
    Damaged,
    /// `may_be_damage` says that the checksum fits a version which this release reads, so the
    /// version's own bytes may be what is wrong.
    Newer {
        version: u32,
        may_be_damage: bool,
    },
}

#[derive(Debug, PartialEq)]
pub enum Record<'a> {
    /// All before it had been synced when it was written.
    Seal,
    Define(Definition),
    Forget(u64),
    Put(Metadata, &'a [u8]),
    Move(Metadata),
    Finish(Vec<u64>),
    /// Definitions and deletions that share a checksum, so that a power cut keeps all or none.
    Together(Vec<Record<'a>>),
}

/// A stretch of a segment, which is a record unless it is torn, damaged or unused.
#[derive(Debug)]
pub struct Piece<'a> {
    pub offset: u64,
    pub len: u64,
    pub record: Option<Record<'a>>,
}

impl Piece<'_> {
    pub fn location(&self, segment: u64) -> Location {
        let payload_len = match self.record {
            Some(Record::Put(_, payload)) => payload.len() as u64,
            _ => 0,
        };
        Location { segment, offset: self.offset, len: self.len, payload_len }
    }
}

/// Where a record lies.
#[derive(Clone, Copy)]
pub struct Location {
    pub segment: u64,
    pub offset: u64,
    pub len: u64,
    pub payload_len: u64,
}

fn is_large(payload_len: u64) -> bool {
    payload_len > MAX_INLINE_BYTES as u64
}

impl Location {
    /// Whether it is a put whose payload the broker may leave on the disk.
    pub fn is_large(self) -> bool {
        is_large(self.payload_len)
    }

    /// How much of it comes before its payload.
    pub fn head_len(self) -> usize {
        (self.len - self.payload_len) as usize - SUFFIX_BYTES
    }
}

/// What the first bytes of a record say.
pub struct Outline {
    pub len: usize,
    /// How much of it must be read to understand it: all, unless it is a large put.
    pub head_len: usize,
    pub is_seal: bool,
}

/// Takes fields off the front of some bytes.
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn u8(&mut self) -> Option<u8> {
        self.array().map(u8::from_le_bytes)
    }

    fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn number(&mut self) -> Option<u64> {
        self.u64().filter(|number| (1..MAX_NUMBER).contains(number))
    }

    fn counted(&mut self) -> Option<&'a [u8]> {
        let len = self.u32()? as usize;
        self.0.split_off(..len)
    }

    fn metadata(&mut self) -> Option<Metadata> {
        let (key, queue, serial) = (self.number()?, self.number()?, self.number()?);
        let (priority, since, ttl) = (self.u64()? as i64, self.u64()?, self.u64()?);
        let (failures, flags, encoding) = (self.u32()?, self.u8()?, Encoding(self.u8()?));
        Some(Metadata {
            key,
            queue,
            serial,
            priority,
            failures: failures.min(u32::MAX - 1),
            is_suspect: flags & SUSPECT != 0,
            is_delayed: flags & DELAYED != 0,
            since,
            ttl: (flags & HAS_TTL != 0).then(|| Duration::from_nanos(ttl)),
            encoding,
            headers: self.counted()?.into(),
            owner: if flags & HAS_OWNER != 0 { Some(self.u32()?) } else { None },
        })
    }

    fn record(mut self) -> Option<Record<'a>> {
        let body = self.0;
        let record = match self.u8()? {
            SEAL => Record::Seal,
            DEFINE => Record::Define(Definition {
                number: self.number()?,
                phase: *PHASES.get(usize::from(self.u8()?))?,
                name: str::from_utf8(self.counted()?).ok()?.into(),
                settings: self.counted()?.into(),
                owner: self.u32(),
            }),
            FORGET => Record::Forget(self.number()?),
            PUT => Record::Put(self.metadata()?, std::mem::take(&mut self.0)),
            LARGE_PUT => {
                let metadata = Input(self.counted()?).metadata()?;
                let checksum = crc32fast::hash(&body[..body.len() - self.0.len()]);
                self.u32().filter(|&found| found == checksum)?;
                Record::Put(metadata, std::mem::take(&mut self.0))
            }
            MOVE => Record::Move(self.metadata()?),
            FINISH => Record::Finish(std::iter::from_fn(|| self.u64()).collect()),
            TOGETHER => {
                let mut parts = Vec::new();
                while !self.0.is_empty() {
                    let part = self.counted().filter(|it| matches!(it, [DEFINE | FORGET, ..]))?;
                    parts.push(Input(part).record()?);
                }
                Record::Together(parts)
            }
            _ => return None,
        };
        self.0.is_empty().then_some(record)
    }
}

impl Header {
    pub fn encode(self, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend(MAGIC);
        out.extend(self.version.to_le_bytes());
        out.extend(self.salt.to_le_bytes());
        out.extend(self.number.to_le_bytes());
        out.extend(self.previous_len.to_le_bytes());
        out.extend(crc32fast::hash(&out[start..]).to_le_bytes());
    }

    pub fn decode(segment: &[u8]) -> Result<Self, BadHeader> {
        let mut input = Input(segment);
        let mut fields = || {
            input.array().filter(|magic| magic == MAGIC)?;
            let (version, salt) = (input.u32()?, input.u32()?);
            let header = Self { version, salt, number: input.u64()?, previous_len: input.u64()? };
            Some((header, input.array::<4>()?))
        };
        let (header, checksum) = fields().ok_or(BadHeader::Damaged)?;
        let is_sound_as = |version| {
            let mut bytes = Vec::new();
            Self { version, ..header }.encode(&mut bytes);
            bytes.ends_with(&checksum)
        };
        match header.version {
            version @ 1..=VERSION if is_sound_as(version) => Ok(header),
            version if version > VERSION => {
                Err(BadHeader::Newer { version, may_be_damage: (1..=VERSION).any(is_sound_as) })
            }
            _ => Err(BadHeader::Damaged),
        }
    }

    /// What a damaged header must have said. A lost sector takes the first records with it, so this
    /// goes by the last seal, all of whose bytes are known but for its check.
    pub fn guess(segment: &[u8], number: u64) -> Self {
        let unsalted = Self { version: VERSION, salt: 0, number, previous_len: 0 };
        let checksum = crc32fast::hash(&[SEAL]);
        let salt_at = |offset: usize| {
            let mut input = Input(&segment[offset..]);
            let (len, check) = (input.u64()?, input.u32()?);
            let is_seal = len == 1 && input.u8()? == SEAL && input.u32()? == checksum;
            is_seal.then(|| check ^ unsalted.check(offset as u64, len))
        };
        let salt = (HEADER_BYTES..segment.len()).rev().find_map(salt_at);
        Self { salt: salt.unwrap_or_default(), ..unsalted }
    }

    /// The checksum of a record's length, which holds only at that offset of this segment.
    fn check(self, offset: u64, len: u64) -> u32 {
        let fields = [self.number, offset, len].map(u64::to_le_bytes);
        crc32fast::hash(fields.as_flattened()) ^ self.salt
    }

    /// What comes before a body of `len` bytes, in a record at `offset`.
    pub fn encode_prefix(self, offset: u64, len: u64, out: &mut Vec<u8>) {
        out.extend(len.to_le_bytes());
        out.extend(self.check(offset, len).to_le_bytes());
    }

    /// The body of the record at `offset`, with which `bytes` begin, and the checksum that follows.
    /// `None` if even its length is unsound.
    fn body_at(self, offset: u64, bytes: &[u8]) -> Option<(&[u8], u32)> {
        let mut input = Input(bytes);
        let len = input.u64().filter(|len| (1..bytes.len() as u64).contains(len))?;
        input.u32().filter(|&check| check == self.check(offset, len))?;
        Some((input.0.split_off(..len as usize)?, input.u32()?))
    }

    pub fn outline(self, offset: u64, bytes: &[u8]) -> Option<Outline> {
        let mut body = Input(self.body_at(offset, bytes)?.0);
        let (len, kind) = (PREFIX_BYTES + body.0.len() + SUFFIX_BYTES, body.u8()?);
        let head_len = match body.u32().filter(|_| kind == LARGE_PUT) {
            Some(metadata_len) => len.min(OPENING_BYTES + metadata_len as usize + size_of::<u32>()),
            None => len,
        };
        Some(Outline { len, head_len, is_seal: kind == SEAL })
    }

    /// Unless `bytes` have the record `whole`, a large put's payload is not checked.
    pub fn piece_at(self, offset: u64, bytes: &[u8], whole: bool) -> Option<Piece<'_>> {
        let (body, checksum) = self.body_at(offset, bytes)?;
        let is_sound = (!whole && body[0] == LARGE_PUT) || checksum == crc32fast::hash(body);
        let record = is_sound.then(|| Record::decode(body)).flatten();
        Some(Piece { offset, len: (PREFIX_BYTES + body.len() + SUFFIX_BYTES) as u64, record })
    }

    /// Cuts all of a segment after its header into pieces, in time linear in its length.
    /// Large payloads are checked from the offset `whole_from` on.
    pub fn pieces(self, segment: &[u8], whole_from: usize) -> impl Iterator<Item = Piece<'_>> {
        let mut next = HEADER_BYTES;
        let piece_at = move |offset: usize| {
            self.piece_at(offset as u64, &segment[offset..], offset >= whole_from)
        };
        std::iter::from_fn(move || {
            let offset = Some(next).filter(|&next| next < segment.len())?;
            let piece = piece_at(offset).unwrap_or_else(|| {
                let end = (offset + 1..segment.len()).find(|&end| piece_at(end).is_some());
                let len = end.unwrap_or(segment.len()) - offset;
                Piece { offset: offset as u64, len: len as u64, record: None }
            });
            next += piece.len as usize;
            Some(piece)
        })
    }
}

impl<'a> Record<'a> {
    pub fn decode(body: &'a [u8]) -> Option<Self> {
        Input(body).record()
    }

    /// The numbers of the queues that it defines.
    pub fn defined(&self) -> Vec<u64> {
        match self {
            Self::Define(definition) => vec![definition.number],
            Self::Together(parts) => parts.iter().flat_map(Self::defined).collect(),
            _ => Vec::new(),
        }
    }

    /// Writes its body, but for the payload that ends a put's.
    pub fn encode_fields(&self, payload_len: u64, out: &mut Vec<u8>) {
        match self {
            Self::Seal => out.push(SEAL),
            Self::Define(Definition { number, name, phase, settings, owner }) => {
                out.push(DEFINE);
                out.extend(number.to_le_bytes());
                out.push(PHASES.iter().take_while(|other| *other != phase).count() as u8);
                encode_counted(name.as_bytes(), out);
                encode_counted(settings, out);
                out.extend(owner.iter().flat_map(|uid| uid.to_le_bytes()));
            }
            Self::Forget(number) => {
                out.push(FORGET);
                out.extend(number.to_le_bytes());
            }
            Self::Put(metadata, _) if is_large(payload_len) => {
                let (start, mut fields) = (out.len(), Vec::new());
                encode_metadata(metadata, &mut fields);
                out.push(LARGE_PUT);
                encode_counted(&fields, out);
                out.extend(crc32fast::hash(&out[start..]).to_le_bytes());
            }
            Self::Put(metadata, _) => {
                out.push(PUT);
                encode_metadata(metadata, out);
            }
            Self::Move(metadata) => {
                out.push(MOVE);
                encode_metadata(metadata, out);
            }
            Self::Finish(keys) => {
                out.push(FINISH);
                out.extend(keys.iter().flat_map(|key| key.to_le_bytes()));
            }
            Self::Together(parts) => {
                out.push(TOGETHER);
                for part in parts {
                    let mut body = Vec::new();
                    part.encode_fields(0, &mut body);
                    encode_counted(&body, out);
                }
            }
        }
    }
}

fn encode_counted(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend((bytes.len() as u32).to_le_bytes());
    out.extend(bytes);
}

fn encode_metadata(metadata: &Metadata, out: &mut Vec<u8>) {
    let &Metadata { key, queue, serial, priority, since, ttl, owner, .. } = metadata;
    let nanos = ttl.map_or(0, |ttl| ttl.as_nanos().try_into().unwrap_or(u64::MAX));
    let flags = (u8::from(metadata.is_suspect) * SUSPECT)
        | (u8::from(metadata.is_delayed) * DELAYED)
        | (u8::from(ttl.is_some()) * HAS_TTL)
        | (u8::from(owner.is_some()) * HAS_OWNER);
    let words = [key, queue, serial, priority as u64, since, nanos];
    out.extend(words.map(u64::to_le_bytes).as_flattened());
    out.extend(metadata.failures.to_le_bytes());
    out.extend([flags, metadata.encoding.0]);
    encode_counted(&metadata.headers, out);
    out.extend(owner.iter().flat_map(|uid| uid.to_le_bytes()));
}
