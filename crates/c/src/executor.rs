//! Runs one client's futures behind one descriptor.
//!
//! The client's own descriptor is not enough: any other call on the client may read the news that a
//! future waits for. So wakers make an eventfd readable, and an epoll joins the two.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::{mem, process};

use brokerd_client::{Client, Handle, Result};
use brokerd_protocol::error;
use rustix::event::{EventfdFlags, epoll, eventfd};

struct Task<T> {
    future: Pin<Box<dyn Future<Output = T> + Send>>,
    waker: Waker,
    line: Option<Handle>,
}

pub(crate) struct Executor<T> {
    tasks: HashMap<u64, Task<T>>,
    /// The tags of the tasks that run one after the other. Only the first of a line is polled.
    lines: HashMap<Handle, VecDeque<u64>>,
    /// The tags that are left of this round. Taking turns by rounds keeps a busy queue from starving
    /// those whose news must first be read.
    round: VecDeque<u64>,
    signal: Arc<Signal>,
    epoll: OwnedFd,
    client: Client,
    process: u32,
}

struct Signal {
    eventfd: OwnedFd,
    woken: Mutex<Woken>,
}

#[derive(Default)]
struct Woken {
    tags: VecDeque<u64>,
    is_readable: bool,
}

impl Signal {
    fn woken(&self) -> MutexGuard<'_, Woken> {
        self.woken.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The eventfd stays readable until this has found nothing.
    fn take(&self) -> VecDeque<u64> {
        let mut woken = self.woken();
        if woken.tags.is_empty() && mem::take(&mut woken.is_readable) {
            let _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
        }
        mem::take(&mut woken.tags)
    }
}

struct TagWaker(u64, Arc<Signal>);

impl Wake for TagWaker {
    fn wake(self: Arc<Self>) {
        let mut woken = self.1.woken();
        woken.tags.push_back(self.0);
        if !mem::replace(&mut woken.is_readable, true) {
            let _ = rustix::io::write(&self.1.eventfd, &1u64.to_ne_bytes());
        }
    }
}

impl<T> Executor<T> {
    pub fn new(client: Client) -> Result<Self> {
        if !client.is_connected() {
            return Err(error!(Disconnected, "the client is closed or inherited; connect anew"));
        }
        let descriptors = || -> rustix::io::Result<_> {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            for source in [client.as_fd(), eventfd.as_fd()] {
                epoll::add(&epoll, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
            }
            Ok((epoll, eventfd))
        };
        let (epoll, eventfd) = descriptors().map_err(|cause| {
            error!(Limit, "cannot make a poller's descriptors: {cause}; raise `ulimit -n`")
        })?;
        let signal = Arc::new(Signal { eventfd, woken: Mutex::default() });
        let (tasks, lines, round) = Default::default();
        Ok(Self { tasks, lines, round, signal, epoll, client, process: process::id() })
    }

    pub fn descriptor(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    /// A forked child shares the descriptors, and would take its parent's wake-ups.
    fn check_process(&self) -> Result<()> {
        if self.process == process::id() {
            return Ok(());
        }
        Err(error!(Disconnected, "this poller belongs to the parent; connect anew after a fork"))
    }

    /// `client` is the one that the future waits for. It starts after the earlier ones of its `line`.
    pub fn spawn(
        &mut self,
        tag: u64,
        client: &Client,
        line: Option<Handle>,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Result<()> {
        self.check_process()?;
        if !client.is_same(&self.client) {
            return Err(error!(
                Invalid,
                "the handle is another client's; open a poller for that one"
            ));
        }
        if self.tasks.contains_key(&tag) {
            return Err(error!(Invalid, "the tag {tag} is in use; await its event, or cancel it"));
        }
        let waker = Waker::from(Arc::new(TagWaker(tag, Arc::clone(&self.signal))));
        waker.wake_by_ref();
        self.tasks.insert(tag, Task { future: Box::pin(future), waker, line });
        if let Some(line) = line {
            self.lines.entry(line).or_default().push_back(tag);
        }
        Ok(())
    }

    pub fn remove(&mut self, tag: u64) -> Result<()> {
        let task = self.tasks.remove(&tag);
        let task = task.ok_or_else(|| error!(NotFound, "no operation has the tag {tag}"))?;
        if let Some(Entry::Occupied(mut line)) = task.line.map(|it| self.lines.entry(it)) {
            let tags = line.get_mut();
            tags.iter().position(|&it| it == tag).and_then(|index| tags.remove(index));
            match tags.front() {
                Some(next) => self.tasks[next].waker.wake_by_ref(),
                None => drop(line.remove()),
            }
        }
        Ok(())
    }

    /// The output of a future that can finish now. Only this polls them, so none has taken a message
    /// that a cancellation would lose.
    pub fn next(&mut self) -> Result<Option<(u64, T)>> {
        self.check_process()?;
        loop {
            if self.round.is_empty() {
                self.client.dispatch();
                self.round = self.signal.take();
            }
            let Some(tag) = self.round.pop_front() else { break };
            let Some(Task { future, waker, line }) = self.tasks.get_mut(&tag) else { continue };
            if line.is_some_and(|it| self.lines[&it][0] != tag) {
                continue;
            }
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(waker)) {
                self.remove(tag)?;
                return Ok(Some((tag, output)));
            }
        }
        // A socket that has ended stays readable, so a loop that went on would spin.
        if self.tasks.is_empty() && !self.client.is_connected() {
            return Err(error!(Disconnected, "the connection has ended; free the poller"));
        }
        Ok(None)
    }
}
