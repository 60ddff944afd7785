//! A consumer's queue, from one daemon to the next.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use brokerd_client::{Client, ErrorKind, Queue, QueueInfo, Reconnecting};

use super::failure::{Failure, Result};
use super::global::Global;
use super::interrupt::Interrupt;
use super::{report, stdio};

/// The pause between two looks for the daemon and the queue.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// What a consumer does when its daemon has gone.
#[derive(Clone, Copy)]
pub enum WhenGone {
    Fail,
    /// Waits for the next daemon and for the queue, at most this long.
    Wait(Option<Duration>),
}

pub struct Consumer {
    queue: Reconnecting<Queue>,
}

/// The queue or the group that has taken the place of this one, as after a restore.
fn successor(queue: &Queue) -> Option<Queue> {
    let (old, client) = (queue.info().ok().filter(|it| it.shut_down)?, queue.client());
    let next = match (&old.name, &old.group) {
        (Some(name), _) => client.existing_queue(name),
        (None, Some(_)) => {
            let is_same = |it: &QueueInfo| (&it.topic, &it.group) == (&old.topic, &old.group);
            client.queue_by_handle(client.queues().ok()?.into_iter().find(is_same)?.handle)
        }
        (None, None) => return None,
    };
    next.ok().filter(|it| it.handle() != queue.handle())
}

impl Consumer {
    /// A consumer that `waits` may start before its producer, and so creates the queue. For any
    /// other, a new queue would be empty, and would only hide a mistyped name.
    pub fn of_queue(global: &Global, command: &str, name: &str, waits: bool) -> Result<Self> {
        let name = name.to_owned();
        // After a cold start the consumer is back first. A queue with the default settings would
        // then be in the way of the one who creates it with the right ones.
        Self::open(global, command, move |client, is_first| {
            if waits && is_first { client.queue(&name) } else { client.existing_queue(&name) }
        })
    }

    /// `open` is told whether it is called for the first time.
    pub fn open(
        global: &Global,
        command: &str,
        open: impl Fn(&Client, bool) -> brokerd_client::Result<Queue> + Send + 'static,
    ) -> Result<Self> {
        let options = global.options(command);
        let has_connected = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&has_connected);
        match options.reconnecting(move |client| open(client, !flag.swap(true, Ordering::Relaxed)))
        {
            Ok(queue) => Ok(Self { queue }),
            Err(error) if has_connected.load(Ordering::Relaxed) => Err(error.into()),
            // A failure to connect must not look like an empty queue.
            Err(error) => Err(Failure::error(error)),
        }
    }

    pub fn queue(&mut self) -> Result<&Queue> {
        self.queue.current_timeout(Duration::ZERO).map_err(Failure::error)
    }

    /// Runs `consume`, and again with each new daemon. False if a signal came while there was none.
    pub fn run(
        &mut self,
        when_gone: WhenGone,
        interrupt: &Interrupt,
        mut consume: impl FnMut(&Queue) -> Result<()>,
    ) -> Result<bool> {
        loop {
            let consumed = self.queue().and_then(|queue| {
                let mut queue = queue.clone();
                loop {
                    consume(&queue)?;
                    match successor(&queue).filter(|_| matches!(when_gone, WhenGone::Wait(_))) {
                        Some(next) if !interrupt.has_come() => queue = next,
                        _ => return Ok(()),
                    }
                    report::note("the queue has been replaced; going on with the new one");
                }
            });
            let Err(failure) = consumed else { return Ok(true) };
            let timeout = match when_gone {
                WhenGone::Wait(timeout) if !self.queue.is_connected() => timeout,
                _ => return Err(failure),
            };
            report::note("warning: the daemon has gone; waiting for the next one");
            if !self.await_queue(timeout, interrupt)? {
                return Ok(false);
            }
        }
    }

    fn await_queue(&mut self, timeout: Option<Duration>, interrupt: &Interrupt) -> Result<bool> {
        let (started, mut has_told) = (Instant::now(), false);
        while !interrupt.has_come() {
            let error = match self.queue.current_timeout(Duration::ZERO) {
                Ok(queue) => {
                    report::note(match queue.is_subscription() {
                        true => "subscribed again; messages in between may have been missed",
                        false => "connected again",
                    });
                    return Ok(true);
                }
                Err(error) => error,
            };
            match error.kind() {
                ErrorKind::NotFound if !has_told && self.queue.is_connected() => {
                    report::note("the new daemon does not have the queue; waiting until it does");
                    has_told = true;
                }
                ErrorKind::NotFound | ErrorKind::Unreachable | ErrorKind::Disconnected => {}
                _ => return Err(Failure::error(error)),
            }
            if let Some(time) = timeout.filter(|&time| started.elapsed() >= time) {
                let waited = format!("gave up after {}", report::duration(time));
                return Err(Failure::error(error).noting(waited));
            }
            stdio::await_hang_up(io::stdout(), RETRY_INTERVAL);
            stdio::check_stdout()?;
        }
        Ok(false)
    }
}
