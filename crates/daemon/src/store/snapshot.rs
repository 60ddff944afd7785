//! A whole state in a file, behind a header that every build can read.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use brokerd_handover::VERSION;

use super::ring_version;

const MAGIC: u64 = u64::from_le_bytes(*b"brokerd\0");
const BUFFER_BYTES: usize = 128 << 10;

pub type Body<'a> = BufWriter<&'a File>;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// Quick to write and to read, but only for the build that wrote it.
    Private,
    /// The records of [`brokerd_handover`], for later builds.
    Handover,
}

/// Four little-endian words: the magic, the version (0 if private), the rings' version (0 if
/// any will do), the build.
pub struct Header {
    version: u64,
    ring_version: u64,
    /// The [`build`] that wrote it.
    pub build: u64,
}

const HEADER_BYTES: usize = 32;

impl Header {
    pub fn read(file: &File) -> io::Result<Self> {
        let mut words = [[0; 8]; HEADER_BYTES / 8];
        file.read_exact_at(words.as_flattened_mut(), 0)?;
        match words.map(u64::from_le_bytes) {
            [MAGIC, version, ring_version, build] => Ok(Self { version, ring_version, build }),
            _ => Err(io::Error::other("it is not a snapshot")),
        }
    }

    pub fn form(&self) -> Form {
        if self.version == 0 { Form::Private } else { Form::Handover }
    }

    fn check(&self) -> Result<(), String> {
        let (version, theirs, ours) = (self.version, self.ring_version, ring_version().into());
        if self.form() == Form::Private && self.build != build() {
            Err("its journal is another build's".into())
        } else if ![0, VERSION].contains(&version) {
            Err(format!(
                "it has version {version}, not {VERSION}; stop the daemon, and start it again"
            ))
        } else if ![0, ours].contains(&theirs) {
            Err(format!("its clients' rings have version {theirs}, not {ours}"))
        } else {
            Ok(())
        }
    }
}

/// Tells this code from any other build of it, by the file from which it was loaded.
pub fn build() -> u64 {
    static BUILD: LazyLock<u64> = LazyLock::new(|| {
        let maps = fs::read("/proc/self/maps").unwrap_or_default();
        let maps = String::from_utf8_lossy(&maps);
        let device_and_inode = maps.lines().find_map(|line| {
            let mut fields = line.split_whitespace();
            let (start, end) = fields.next()?.split_once('-')?;
            let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
            let is_this_code = (start?..end?).contains(&(build as fn() -> u64 as usize));
            is_this_code.then(|| (fields.nth(2), fields.next()))
        });
        let mut hasher = DefaultHasher::new();
        (env!("CARGO_PKG_VERSION"), device_and_inode).hash(&mut hasher);
        hasher.finish()
    });
    *BUILD
}

/// Replaces what `file` has, and returns its new length.
///
/// With `uses_rings`, only a build with the same version of the rings will read it.
pub fn write(
    mut file: &File,
    form: Form,
    uses_rings: bool,
    body: impl FnOnce(&mut Body) -> io::Result<()>,
) -> io::Result<usize> {
    file.rewind()?;
    let mut out = BufWriter::with_capacity(BUFFER_BYTES, file);
    let version = if form == Form::Private { 0 } else { VERSION };
    let rings = if uses_rings { ring_version() } else { 0 };
    let header = [MAGIC, version, rings.into(), build()].map(u64::to_le_bytes);
    out.write_all(header.as_flattened())?;
    body(&mut out)?;
    let len = out.stream_position()?;
    file.set_len(len)?;
    Ok(len as usize)
}

/// What follows the header, if this build can read that.
pub fn read(mut file: &File) -> io::Result<(Form, Vec<u8>)> {
    let (header, mut body) = (Header::read(file)?, Vec::new());
    header.check().map_err(io::Error::other)?;
    file.seek(io::SeekFrom::Start(HEADER_BYTES as u64))?;
    file.read_to_end(&mut body)?;
    Ok((header.form(), body))
}
