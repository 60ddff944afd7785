//! A client that sends any bytes it likes.

use std::fs::File;
use std::io::{self, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::unix::net::UnixStream;

use brokerd_protocol::shared::RING_VERSION;
use brokerd_protocol::wire::PREFIX_BYTES;
use brokerd_protocol::{Error, ErrorKind, Event, Handle, Hello, Request, VERSION};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use crate::kit::*;

pub fn encode(request: &Request<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    request.encode(1, &mut bytes);
    bytes
}

/// Puts the length before `body`.
pub fn frame(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes(), body].concat()
}

pub fn hello() -> Hello<'static> {
    Hello { version: VERSION, ..Hello::default() }
}

pub struct Raw(pub UnixStream);

impl Raw {
    /// Connects, and says nothing.
    pub fn dial(daemon: &Daemon) -> Self {
        let socket = UnixStream::connect(&daemon.socket).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        socket.set_write_timeout(Some(DEADLINE)).unwrap();
        Self(socket)
    }

    pub fn greet(daemon: &Daemon) -> Self {
        let mut raw = Self::dial(daemon);
        raw.call(&Request::Hello(hello())).unwrap();
        raw
    }

    /// Moves to the rings, and returns their memory too.
    pub fn greet_with_rings(daemon: &Daemon) -> (Self, File) {
        let (raw, [_, rings]) = Self::greet_with_files(daemon);
        (raw, rings)
    }

    /// The same, with the arena before the rings.
    pub fn greet_with_files(daemon: &Daemon) -> (Self, [File; 2]) {
        let mut raw = Self::dial(daemon);
        raw.send(&encode(&Request::Hello(Hello {
            map: true,
            ring_version: RING_VERSION,
            ..hello()
        })));
        let (mut space, mut welcome) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))], [0; 256]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(
            &raw.0,
            &mut [IoSliceMut::new(&mut welcome)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
        .unwrap();
        let Some(RecvAncillaryMessage::ScmRights(files)) = control.drain().next() else {
            panic!("no descriptors came");
        };
        (raw, files.map(File::from).collect::<Vec<_>>().try_into().unwrap())
    }

    /// False if the daemon has hung up.
    pub fn send(&mut self, bytes: &[u8]) -> bool {
        self.0.write_all(bytes).map_err(expect_hang_up).is_ok()
    }

    /// The body of the next frame, unless the daemon has hung up.
    pub fn receive(&mut self) -> Option<Vec<u8>> {
        let mut prefix = [0; PREFIX_BYTES];
        self.0.read_exact(&mut prefix).map_err(expect_hang_up).ok()?;
        let mut body = vec![0; u32::from_le_bytes(prefix) as usize];
        self.0.read_exact(&mut body).map_err(expect_hang_up).ok()?;
        Some(body)
    }

    /// The next frame, or the error that it carries. A hang-up is `Disconnected`.
    pub fn answer(&mut self) -> Result<Vec<u8>, Error> {
        let body = self.receive().ok_or_else(|| Error::new(Disconnected, "hung up"))?;
        match Event::decode(&body).unwrap().1 {
            Event::Failed { code, message, .. } => {
                Err(Error::new(ErrorKind::from_code(code), message))
            }
            _ => Ok(body),
        }
    }

    pub fn call(&mut self, request: &Request<'_>) -> Result<Vec<u8>, Error> {
        self.send(&encode(request));
        self.answer()
    }

    /// The handle of the queue or block with which the daemon answers.
    pub fn acquire(&mut self, request: &Request<'_>) -> Handle {
        match Event::decode(&self.call(request).unwrap()).unwrap().1 {
            Event::Opened { handle, .. } => handle,
            Event::Blocks { blocks } => blocks[0].handle,
            other => panic!("{other:?}"),
        }
    }

    pub fn open(&mut self, name: &str) -> Handle {
        self.acquire(&Request::Open { name: Some(name), settings: Box::default(), existing: false })
    }

    pub fn loan(&mut self, len: usize) -> Handle {
        self.acquire(&Request::Loan { sizes: vec![len as u64], queue: None, timeout: None })
    }

    pub fn await_hang_up(&mut self) {
        let _ = io::copy(&mut self.0, &mut io::sink()).map_err(expect_hang_up);
    }
}

fn expect_hang_up(error: io::Error) {
    assert_ne!(error.kind(), io::ErrorKind::WouldBlock, "the daemon neither answers nor hangs up");
}
