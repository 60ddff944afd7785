//! Just enough HTTP for a scraper: one request on each connection, and no call that waits for one.

use std::collections::VecDeque;
use std::io::ErrorKind::{ConnectionAborted, Interrupted, UnexpectedEof, WouldBlock};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::exposition::CONTENT_TYPE;

/// Bounds the answers that lie unread. One more visitor takes the place of the oldest.
const MAX_VISITORS: usize = 32;
const MAX_VISIT: Duration = Duration::from_secs(30);
const MAX_REQUEST_BYTES: usize = 8192;

/// How long to leave the listener alone after it has failed, instead of spinning on it.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

type Body = Rc<String>;

enum Stage {
    Asking(Vec<u8>),
    /// The whole request is there, or more than is allowed.
    Asked(Vec<u8>),
    Receiving {
        head: String,
        body: Body,
        sent: usize,
    },
    /// Closing with input unread would reset the connection, and lose the answer's end.
    Leaving,
}

struct Visitor {
    stream: TcpStream,
    deadline: Instant,
    stage: Stage,
}

/// Answers `GET /metrics` with what `scrape` returns, for ever.
pub fn serve(listener: &TcpListener, mut scrape: impl FnMut() -> String) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let mut visitors = VecDeque::new();
    loop {
        wait(listener, &visitors)?;
        accept(listener, &mut visitors);
        visitors.retain_mut(|visitor| Instant::now() < visitor.deadline && visitor.advance());
        // Those who ask at the same time share one reading, taken after the last of them asked.
        let mut shared = None;
        for visitor in &mut visitors {
            if let Stage::Asked(request) = &visitor.stage {
                let metrics = || Rc::clone(shared.get_or_insert_with(|| Rc::new(scrape())));
                visitor.stage = answer(request, metrics);
            }
        }
    }
}

fn wait(listener: &TcpListener, visitors: &VecDeque<Visitor>) -> io::Result<()> {
    let mut files = vec![PollFd::new(listener, PollFlags::IN)];
    files.extend(visitors.iter().map(|visitor| match visitor.stage {
        Stage::Receiving { .. } => PollFd::new(&visitor.stream, PollFlags::OUT),
        _ => PollFd::new(&visitor.stream, PollFlags::IN),
    }));
    let left = visitors.front().map(|oldest| oldest.deadline - Instant::now());
    match poll(&mut files, left.and_then(|left| Timespec::try_from(left).ok()).as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(cause) => Err(cause.into()),
    }
}

/// Takes in few at a time, so that each is served before a crowd can push it out.
fn accept(listener: &TcpListener, visitors: &mut VecDeque<Visitor>) {
    for _ in 0..MAX_VISITORS / 4 {
        let accepted = listener.accept().map(|(stream, _)| stream);
        match accepted.and_then(|stream| stream.set_nonblocking(true).map(|()| stream)) {
            Ok(stream) => {
                if visitors.len() == MAX_VISITORS {
                    // Someone who is being answered goes last.
                    let is_idle = |other: &Visitor| !matches!(other.stage, Stage::Receiving { .. });
                    let mut older = visitors.iter().take(MAX_VISITORS / 2);
                    visitors.remove(older.position(is_idle).unwrap_or(0));
                }
                let deadline = Instant::now() + MAX_VISIT;
                visitors.push_back(Visitor { stream, deadline, stage: Stage::Asking(Vec::new()) });
            }
            Err(cause) if matches!(cause.kind(), WouldBlock | ConnectionAborted) => return,
            Err(_) => return thread::sleep(ACCEPT_PAUSE),
        }
    }
}

impl Visitor {
    /// Reads or writes what it can without waiting, and says whether the visit goes on.
    fn advance(&mut self) -> bool {
        self.transfer().err().is_none_or(|cause| matches!(cause.kind(), WouldBlock | Interrupted))
    }

    fn transfer(&mut self) -> io::Result<()> {
        let mut buffer = [0; MAX_REQUEST_BYTES];
        let mut read = || match (&self.stream).read(&mut buffer)? {
            0 => Err(io::Error::from(UnexpectedEof)),
            len => Ok(len),
        };
        match &mut self.stage {
            Stage::Asking(request) => {
                let len = read()?;
                request.extend(buffer[..len].iter().filter(|&&byte| byte != b'\r'));
                if request.len() > MAX_REQUEST_BYTES || request.windows(2).any(|end| end == b"\n\n")
                {
                    self.stage = Stage::Asked(std::mem::take(request));
                }
            }
            Stage::Asked(_) => {}
            Stage::Receiving { head, body, sent } => {
                while *sent < head.len() + body.len() {
                    *sent += (&self.stream).write(match sent.checked_sub(head.len()) {
                        None => &head.as_bytes()[*sent..],
                        Some(offset) => &body.as_bytes()[offset..],
                    })?;
                }
                self.stream.shutdown(Shutdown::Write)?;
                self.stage = Stage::Leaving;
            }
            Stage::Leaving => drop(read()?),
        }
        Ok(())
    }
}

fn answer(request: &[u8], metrics: impl FnOnce() -> Body) -> Stage {
    let text = String::from_utf8_lossy(request);
    let words: Vec<_> = text.lines().next().unwrap_or_default().split(' ').collect();
    let refuse = |status| (status, Rc::new("The metrics are at GET /metrics.\n".to_owned()));
    let (status, body) = match words[..] {
        _ if request.len() > MAX_REQUEST_BYTES => refuse("431 Request Header Fields Too Large"),
        ["GET" | "HEAD", target, "HTTP/1.0" | "HTTP/1.1"] => match target.split('?').next() {
            Some("/metrics") => ("200 OK", metrics()),
            _ => refuse("404 Not Found"),
        },
        [_, _, "HTTP/1.0" | "HTTP/1.1"] => refuse("405 Method Not Allowed"),
        _ => refuse("400 Bad Request"),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {CONTENT_TYPE}\r\nContent-Length: {}\r\n\
         Allow: GET, HEAD\r\nConnection: close\r\n\r\n",
        body.len()
    );
    Stage::Receiving {
        head,
        body: if words[0] == "HEAD" { Body::default() } else { body },
        sent: 0,
    }
}
