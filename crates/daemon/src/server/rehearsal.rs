//! Finding out whether the installed program could take over, before anything depends on it.
//!
//! It is run with the daemon's own arguments and [`FLAG`], and a snapshot as its standard input. It
//! answers with the version of its rings. Every later release must go on answering as [`perform`]
//! does.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsFd;
use std::process::{Child, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};

use super::{namespace, program, sys};
use crate::store::ring_version;

const FLAG: &str = "--rehearse";

/// What the program must print. A status of 0 is not enough, since any program can have that.
const READY: &str = "ready to take over, with ring version ";

/// How long the program has to start, on top of a second for each of so many bytes of the snapshot.
const START_TIMEOUT: Duration = Duration::from_secs(10);
const BYTES_PER_SECOND: u64 = 2 << 20;

/// How much of what the program says is passed on.
const QUOTED_BYTES: u64 = 1024;

/// The new program's part.
pub fn perform() -> Result<(), String> {
    let check = || {
        namespace::can_read(&io::stdin().as_fd().try_clone_to_owned()?.into())?;
        writeln!(io::stdout(), "{READY}{}", ring_version())
    };
    check().map_err(|cause| format!("cannot read the snapshot: {cause}"))
}

/// How long a program may take to start and to read `snapshot`.
pub(super) fn start_timeout(snapshot: &File) -> io::Result<Duration> {
    Ok(START_TIMEOUT + Duration::from_secs(snapshot.metadata()?.len() / BYTES_PER_SECOND))
}

/// The running daemon's part. Returns the version of the program's rings.
pub(super) fn run(snapshot: File) -> Result<u32, String> {
    let mut command = program::command(None).map_err(|cause| cause.to_string())?;
    let name = command.get_program().to_owned();
    sys::tie_to_thread(&mut command);
    let rehearse = || {
        let start_timeout = start_timeout(&snapshot)?;
        let mut output = File::from(memfd_create("brokerd-output", MemfdFlags::CLOEXEC)?);
        command.arg(FLAG).stdin(snapshot).stdout(Stdio::from(output.try_clone()?));
        let mut child = command.stderr(output.try_clone()?).spawn()?;
        let has_ended = ends_within(&mut child, start_timeout);
        let _ = child.kill();
        let (status, mut said) = (child.wait()?, Vec::new());
        output.rewind()?;
        output.take(QUOTED_BYTES).read_to_end(&mut said)?;
        let said = String::from_utf8_lossy(&said);
        let version = said.lines().find_map(|line| line.split_once(READY)?.1.parse().ok());
        match (has_ended?, version) {
            (true, Some(version)) if status.success() => Ok(version),
            (true, _) => {
                Err(io::Error::other(format!("it ended ({status}), saying {:?}", said.trim())))
            }
            (false, _) => {
                Err(io::Error::other(format!("it did not answer within {start_timeout:?}")))
            }
        }
    };
    rehearse().map_err(|cause| format!("{name:?} cannot take over: {cause}"))
}

/// It polls, since some sandboxes have no descriptors for processes.
fn ends_within(child: &mut Child, start_timeout: Duration) -> io::Result<bool> {
    let started = Instant::now();
    while child.try_wait()?.is_none() {
        if started.elapsed() > start_timeout {
            return Ok(false);
        }
        thread::sleep(Duration::from_millis(2));
    }
    Ok(true)
}
