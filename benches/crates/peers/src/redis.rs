//! A Redis list, through a Unix socket. Each push waits for its answer.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use bench_common::{Job, Result, Transport, payload};

pub struct Redis<'a>(pub &'a Job);

impl Transport for Redis<'_> {
    fn sender(&self, channel: &str) -> Result<impl FnMut(u64) -> Result> {
        let (mut socket, size) =
            (BufReader::new(UnixStream::connect(&self.0.address)?), self.0.size);
        let head = format!("*3\r\n$5\r\nRPUSH\r\n${}\r\n{channel}\r\n${size}\r\n", channel.len());
        let mut command = [head.as_bytes(), &vec![0; size], b"\r\n"].concat();
        let mut answer = String::new();
        Ok(move |sequence| {
            payload::write(&mut command[head.len()..][..size], sequence);
            socket.get_mut().write_all(&command)?;
            answer.clear();
            socket.read_line(&mut answer)?;
            if answer.starts_with(':') {
                Ok(())
            } else {
                Err(format!("Redis said {answer:?}").into())
            }
        })
    }

    fn receiver(&self, _: &str) -> Result<impl FnMut() -> Result<u64>> {
        Err::<fn() -> Result<u64>, _>("only pushes are measured with Redis".into())
    }
}
