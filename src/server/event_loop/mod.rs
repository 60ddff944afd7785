//! The loop: one thread that carries frames between the connections and the brokers.

mod admission;
mod reload;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use brokerd_protocol::limits::HANDSHAKE_TIMEOUT;
use brokerd_protocol::shared::patience::Patience;
use brokerd_protocol::{Event, Request, error};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use slab::Slab;

use self::reload::Reload;
use super::connection::Connection;
use super::error::Context;
use super::listener::Listener;
use super::manager::Manager;
use super::namespace::Namespace;
use super::outlets::{FollowUp, overflow};
use super::{Config, Error, handshake, now};
use crate::broker::{Host, Time};
use crate::units::format_size;

type Fault = brokerd_protocol::Error;

// Connection `key` has the tokens `2 * key` for its socket and `2 * key + 1` for its process.
const LISTENER: Token = Token(usize::MAX);
const STOP: Token = Token(usize::MAX - 1);
/// Another thread has trimmed an arena, or read the config.
const WOKEN: Token = Token(usize::MAX - 2);

/// A ring that has been empty for this long is no longer looked at, and its client wakes us.
const QUIET_AFTER: Duration = Duration::from_millis(1);

/// How long a private daemon waits for its first client.
const FIRST_CLIENT_WAIT: Duration = Duration::from_secs(10);

pub(super) struct EventLoop {
    poll: Poll,
    events: Events,
    listener: Listener,
    /// When to accept next, if anyone may be waiting.
    accept_at: Option<Time>,
    /// Readable when the daemon is to stop.
    _stop: UnixStream,
    is_stopping: bool,
    /// For a private daemon: from when it ends as soon as it has no client.
    lonely_from: Option<Time>,
    /// None is ever removed, so members know theirs by its index.
    namespaces: Vec<Namespace>,
    connections: Slab<Connection>,
    /// The connections that each turn looks at.
    active: Vec<usize>,
    /// Those that may not have said hello yet, oldest first.
    strangers: VecDeque<(Time, usize)>,
    /// The connections with a frame that is due, by its stamp.
    due: BinaryHeap<Reverse<(Time, usize)>>,
    patience: Patience,
    /// When a refusal may next be logged.
    quiet_until: Time,
    /// What the daemon started with.
    config: Config,
    manager: Manager,
    waker: Arc<Waker>,
    is_woken: bool,
    reloads: Option<mpsc::Receiver<Reload>>,
}

fn watch(poll: &Poll, file: impl AsFd, token: Token) -> io::Result<()> {
    poll.registry().register(&mut SourceFd(&file.as_fd().as_raw_fd()), token, Interest::READABLE)
}

impl EventLoop {
    pub fn new(config: Config, stop: UnixStream, mut manager: Manager) -> Result<Self, Error> {
        let poll = Poll::new().cannot("create a poll")?;
        let waker = Arc::new(Waker::new(poll.registry(), WOKEN).cannot("create a waker")?);
        let mut namespaces = Vec::new();
        for plan in config.plans().map_err(Error::new)? {
            let namespace = Namespace::new(plan.name, plan.budget, Arc::clone(&waker));
            let mut namespace = namespace.cannot("create the arena")?;
            namespace.configure(plan.config);
            namespaces.push(namespace);
        }
        let listener = match manager.socket.take() {
            Some(socket) => Listener::adopt(socket, config.audience())?,
            None => Listener::bind(&config.socket, config.audience())?,
        };
        watch(&poll, &listener, LISTENER)
            .and_then(|()| watch(&poll, &stop, STOP))
            .cannot("poll")?;
        let budget = namespaces.iter().map(|namespace| namespace.broker.budget()).sum();
        tracing::info!(
            "listening at {:?}, with a budget of {}",
            listener.path,
            format_size(budget)
        );
        Ok(Self {
            poll,
            events: Events::with_capacity(256),
            listener,
            accept_at: None,
            _stop: stop,
            is_stopping: false,
            lonely_from: config.private.then(|| now() + FIRST_CLIENT_WAIT),
            namespaces,
            connections: Slab::new(),
            active: Vec::new(),
            strangers: VecDeque::new(),
            due: BinaryHeap::new(),
            patience: Patience::default(),
            quiet_until: Time(0),
            config,
            manager,
            waker,
            is_woken: false,
            reloads: None,
        })
    }

    pub fn run(mut self) -> Result<(), Error> {
        self.manager.ready("running");
        while !self.is_stopping {
            self.turn().and_then(|()| self.wait()).cannot("poll")?;
        }
        self.manager.stopping();
        let farewell = error!(Disconnected, "it was stopped");
        for connection in self.connections.drain() {
            if let Some(member) = &connection.member {
                let outlets = &mut self.namespaces[member.namespace].broker.host;
                outlets.send(member.client, 0, &Event::failure(&farewell));
                outlets.shut(member.client);
            }
            let _ = rustix::net::shutdown(&connection.socket, rustix::net::Shutdown::Both);
        }
        tracing::info!("stopped");
        Ok(())
    }

    /// The order here is what keeps operations in real-time order: see [`inbox`](super::inbox).
    fn turn(&mut self) -> io::Result<()> {
        let now = now();
        self.poll_events(Some(Duration::ZERO))?;
        self.accept(now);
        for position in 0..self.active.len() {
            self.take_in(self.active[position], now);
        }
        while let Some(Reverse((_, key))) = self.due.pop() {
            self.apply_frames(key, now);
        }
        self.drop_slow_strangers(now);
        if std::mem::take(&mut self.is_woken) {
            self.namespaces.iter_mut().for_each(Namespace::collect_trimmed);
            self.apply_reloads();
        }
        for namespace in 0..self.namespaces.len() {
            self.flush(namespace, now);
        }
        self.manager.feed_watchdog(now);
        self.rest_connections(|connection| now - connection.last_input > QUIET_AFTER);

        let is_lonely = self.connections.is_empty()
            && self.accept_at.is_none()
            && !self.namespaces.iter().any(Namespace::has_ghosts);
        self.is_stopping |= is_lonely && self.lonely_from.is_some_and(|from| from <= now);
        Ok(())
    }

    /// Has a namespace do all that is due, and sends what comes of it.
    fn flush(&mut self, namespace: usize, now: Time) {
        self.namespaces[namespace].flush(now);
        while let Some((key, follow_up)) = self.namespaces[namespace].broker.host.flush() {
            match follow_up {
                FollowUp::CaughtUp(client) => self.namespaces[namespace].broker.relieve(client),
                FollowUp::Blocked => self.await_room(key),
                FollowUp::Broken(fault) => self.close(key, Some(&fault)),
            }
            self.namespaces[namespace].flush(now);
        }
    }

    /// Returns when there may be something to do: at once, after yielding a little, or after sleep.
    fn wait(&mut self) -> io::Result<()> {
        if self.is_stopping || self.active.iter().any(|&key| self.connections[key].has_work()) {
            return Ok(());
        }
        let mut patience = self.patience;
        let has_input =
            |this: &Self| this.active.iter().any(|&key| this.connections[key].ring_has_bytes());
        let mut ready =
            || has_input(self) || !matches!(self.poll_events(Some(Duration::ZERO)), Ok(false));
        let is_ready = patience.spin(&mut ready);
        self.patience = patience;
        if !is_ready {
            self.rest_connections(|_| true);
            if self.active.is_empty() {
                self.poll_events(self.next_deadline().map(|deadline| deadline - now()))?;
            }
        }
        Ok(())
    }

    fn next_deadline(&self) -> Option<Time> {
        let handshake =
            self.strangers.front().map(|&(accepted_at, _)| accepted_at + HANDSHAKE_TIMEOUT);
        let first_client = self.lonely_from.filter(|&from| from > now());
        [self.manager.next_deadline(), self.accept_at, handshake, first_client]
            .into_iter()
            .chain(self.namespaces.iter().map(Namespace::next_deadline))
            .flatten()
            .min()
    }

    /// Notes every event that there is, and says whether there was one.
    fn poll_events(&mut self, mut timeout: Option<Duration>) -> io::Result<bool> {
        let mut any = false;
        loop {
            match self.poll.poll(&mut self.events, timeout) {
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => return Ok(true),
                polled => polled?,
            }
            for event in &self.events {
                any = true;
                match event.token() {
                    LISTENER => self.accept_at = self.accept_at.or(Some(Time(0))),
                    STOP => self.is_stopping = true,
                    WOKEN => self.is_woken = true,
                    Token(token) => {
                        let Some(connection) = self.connections.get_mut(token / 2) else {
                            continue;
                        };
                        connection.is_readable = true;
                        connection.has_hung_up |= token % 2 == 1 || event.is_read_closed();
                        if !std::mem::replace(&mut connection.is_active, true) {
                            self.active.push(token / 2);
                        }
                    }
                }
            }
            if self.events.iter().count() < self.events.capacity() {
                return Ok(any);
            }
            timeout = Some(Duration::ZERO);
        }
    }

    /// Reads a connection, and enters it in the merge.
    fn take_in(&mut self, key: usize, now: Time) {
        let connection = &mut self.connections[key];
        if let Some(member) = connection.member.as_ref().filter(|_| connection.is_readable) {
            self.namespaces[member.namespace].broker.host.retry(member.client);
        }
        let stamp = match connection.fill() {
            Ok(has_input) => {
                if has_input {
                    connection.last_input = now;
                }
                // What has no frame due may still have a hello, a fault or a hang-up to deal with.
                connection.inbox.due(now).ok().flatten().map(|frame| frame.stamp)
            }
            Err(fault) => {
                connection.fault = Some(fault);
                None
            }
        };
        self.due.push(Reverse((stamp.unwrap_or_default(), key)));
    }

    /// Applies a connection's frames until another connection has an earlier one.
    fn apply_frames(&mut self, key: usize, now: Time) {
        let outcome = match self.connections[key].member {
            Some(_) => self.apply_requests(key, now),
            None => self.apply_hello(key),
        };
        match outcome {
            Ok(Some(stamp)) => self.due.push(Reverse((stamp, key))),
            Ok(None) if self.connections[key].is_spent() => self.close(key, None),
            Ok(None) => {}
            Err(fault) => self.close(key, Some(&fault)),
        }
    }

    /// Returns the stamp of a frame that is due but has to wait for others.
    fn apply_requests(&mut self, key: usize, now: Time) -> Result<Option<Time>, Fault> {
        let connection = &mut self.connections[key];
        let Some(member) = &connection.member else { return Ok(None) };
        let (client, broker) = (member.client, &mut self.namespaces[member.namespace].broker);
        let others_from = self.due.peek().map_or(now, |&Reverse((stamp, _))| stamp);
        while let Some(frame) = connection.inbox.due(now)? {
            if frame.stamp > others_from {
                return Ok(Some(frame.stamp));
            }
            let (mut id, mut request) = (0, Request::Status {});
            match request.decode_in_place(&mut id, frame.body) {
                Ok(()) => broker.handle(client, id, request, frame.stamp),
                Err(fault) if id == 0 => return Err(fault),
                Err(fault) => broker.host.send(client, id, &Event::failure(&fault)),
            }
            connection.inbox.consume(frame.body.len());
            if broker.host.has_overflowed(client) {
                return Err(overflow());
            }
        }
        connection.fault.take().map_or(Ok(None), Err)
    }

    fn await_room(&mut self, key: usize) {
        let socket = self.connections[key].socket.as_raw_fd();
        if let Err(cause) = self.poll.registry().reregister(
            &mut SourceFd(&socket),
            Token(2 * key),
            Interest::READABLE | Interest::WRITABLE,
        ) {
            self.close(key, Some(&handshake::out_of_resources(cause)));
        }
    }

    /// Stops looking at the connections that `is_quiet` picks, unless they have more for us.
    fn rest_connections(&mut self, is_quiet: impl Fn(&Connection) -> bool) {
        self.active.retain(|&key| {
            let connection = &mut self.connections[key];
            connection.is_active =
                !is_quiet(connection) || connection.has_work() || !connection.rest();
            connection.is_active
        });
    }

    fn close(&mut self, key: usize, fault: Option<&Fault>) {
        let connection = self.connections.remove(key);
        self.active.retain(|&other| other != key);
        // A fork of the program that runs us could keep the descriptors, and so their events, alive.
        let process = connection.member.as_ref().and_then(|member| member.process.as_ref());
        for file in [&*connection.socket].into_iter().chain(process) {
            let _ = self.poll.registry().deregister(&mut SourceFd(&file.as_raw_fd()));
        }
        if let Some(member) = connection.member {
            self.namespaces[member.namespace].dismiss(member, fault);
        }
        let _ = rustix::net::shutdown(&connection.socket, rustix::net::Shutdown::Both);
    }
}
