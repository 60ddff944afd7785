//! One pair of `SOCK_SEQPACKET` sockets, which every process inherits from the harness. It keeps
//! messages whole at sizes where a pipe does not, so readers can compete.

use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::net::UnixDatagram;

use bench_common::{Job, Result, Transport, payload};

pub struct Seqpacket<'a>(pub &'a Job);

impl Seqpacket<'_> {
    /// The address is the descriptors of the sending end and the receiving end.
    fn end(&self, channel: &str, index: usize) -> Result<UnixDatagram> {
        if channel != "out" {
            return Err("a socket pair is measured in one direction only".into());
        }
        let number: RawFd = self.0.address.split(',').nth(index).ok_or("no such end")?.parse()?;
        // SAFETY: the harness left this descriptor open, and nothing here closes it.
        Ok(unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned()?.into())
    }
}

impl Transport for Seqpacket<'_> {
    fn sender(&self, channel: &str) -> Result<impl FnMut(u64) -> Result> {
        let (socket, job) = (self.end(channel, 0)?, self.0);
        let mut buffer = vec![0; job.size];
        Ok(move |sequence| {
            let message = &mut buffer[..job.size_of(sequence)];
            payload::write(message, sequence);
            socket.send(message)?;
            Ok(())
        })
    }

    fn receiver(&self, channel: &str) -> Result<impl FnMut() -> Result<u64>> {
        let (socket, job) = (self.end(channel, 1)?, self.0);
        let mut buffer = vec![0; job.size];
        Ok(move || {
            let len = socket.recv(&mut buffer)?;
            payload::read(&buffer[..len], job)
        })
    }
}
