//! How a command gets its payload: as standard input, and in the place of `{}`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::ffi::OsStringExt;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::param::page_size;

pub const PLACEHOLDER: &str = "{}";

/// Linux's limit on one argument, with the NUL that ends it.
const ARGUMENT_PAGES: usize = 32;

/// Unlike a pipe, a file lets the command seek, and stays whole if this process is killed.
pub fn as_file(payload: &[u8], needs_newline: bool) -> io::Result<File> {
    let mut file = File::from(memfd_create("brokerd-payload", MemfdFlags::CLOEXEC)?);
    file.write_all(payload)?;
    if needs_newline && !payload.ends_with(b"\n") {
        file.write_all(b"\n")?;
    }
    file.rewind()?;
    Ok(file)
}

/// The error is the reason for a dead letter.
pub fn as_argument(payload: &[u8]) -> Result<OsString, String> {
    let (len, most) = (payload.len(), ARGUMENT_PAGES * page_size() - 1);
    if len > most {
        return Err(refusal(&format!("it has {len} bytes, and an argument at most {most}")));
    }
    let argument = payload.to_vec();
    match argument.iter().position(|&byte| byte == 0) {
        Some(at) => Err(refusal(&format!("it has a NUL byte at offset {at}"))),
        None => Ok(OsString::from_vec(argument)),
    }
}

pub fn refusal(cause: &str) -> String {
    format!("the payload cannot be an argument: {cause}; read it from standard input, without {{}}")
}
