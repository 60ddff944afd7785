//! A named pipe, which the harness makes. Small writes are atomic, so readers can compete.

use std::fs::File;
use std::io::{BufReader, Read, Write};

use bench_common::{Job, Result, Transport, payload};

pub struct Pipe<'a>(pub &'a Job);

impl Pipe<'_> {
    /// For both directions, so that opening does not wait for the other end.
    fn open(&self, channel: &str) -> Result<File> {
        Ok(File::options().read(true).write(true).open(self.0.directory.join(channel))?)
    }
}

impl Transport for Pipe<'_> {
    fn sender(&self, channel: &str) -> Result<impl FnMut(u64) -> Result> {
        let (mut pipe, mut buffer) = (self.open(channel)?, vec![0; self.0.size]);
        Ok(move |sequence| {
            payload::write(&mut buffer, sequence);
            Ok(pipe.write_all(&buffer)?)
        })
    }

    fn receiver(&self, channel: &str) -> Result<impl FnMut() -> Result<u64>> {
        let job = self.0;
        let read_ahead = if job.consumers == 1 { job.depth as usize } else { 1 };
        let mut pipe = BufReader::with_capacity(read_ahead * job.size, self.open(channel)?);
        let mut buffer = vec![0; job.size];
        Ok(move || {
            pipe.read_exact(&mut buffer)?;
            payload::read(&buffer, job)
        })
    }
}
