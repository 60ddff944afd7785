//! The loop: one thread that carries frames between the connections and the broker.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use brokerd_protocol::limits::{HANDSHAKE_TIMEOUT, MAX_CLIENTS, MAX_HELLO_BYTES};
use brokerd_protocol::shared::patience::Patience;
use brokerd_protocol::{Event, Request, error};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use slab::Slab;

use super::connection::Connection;
use super::error::Context;
use super::listener::{Arrival, Listener};
use super::namespace::Namespace;
use super::outlets::{Trouble, overflow};
use super::{Config, Error, handshake, now};
use crate::broker::{Host, Time};
use crate::units::format_size;

type Fault = brokerd_protocol::Error;

// Connection `key` has the tokens `2 * key` for its socket and `2 * key + 1` for its process.
const LISTENER: Token = Token(usize::MAX);
const STOP: Token = Token(usize::MAX - 1);
const TRIMMED: Token = Token(usize::MAX - 2);

const ACCEPTS_PER_TURN: usize = 64;

/// How long to leave the listener alone after it has failed, instead of spinning on it.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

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
    namespace: Namespace,
    connections: Slab<Connection>,
    /// The connections that each turn looks at.
    active: Vec<usize>,
    /// Those that may not have said hello yet, oldest first.
    strangers: VecDeque<(Time, usize)>,
    /// The connections with a frame that is due, by its stamp.
    due: BinaryHeap<Reverse<(Time, usize)>>,
    patience: Patience,
}

fn watch(poll: &Poll, file: impl AsFd, token: Token) -> io::Result<()> {
    poll.registry().register(&mut SourceFd(&file.as_fd().as_raw_fd()), token, Interest::READABLE)
}

impl EventLoop {
    pub fn new(config: &Config, stop: UnixStream) -> Result<Self, Error> {
        let budget = config.budget()?;
        let poll = Poll::new().cannot("create a poll")?;
        let waker = Arc::new(Waker::new(poll.registry(), TRIMMED).cannot("create a waker")?);
        let namespace = Namespace::new(budget, waker).cannot("create the arena")?;
        let listener = Listener::bind(&config.socket)?;
        watch(&poll, &listener, LISTENER)
            .and_then(|()| watch(&poll, &stop, STOP))
            .cannot("poll")?;
        tracing::info!(
            "listening at {:?}, with a budget of {}",
            config.socket,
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
            namespace,
            connections: Slab::new(),
            active: Vec::new(),
            strangers: VecDeque::new(),
            due: BinaryHeap::new(),
            patience: Patience::default(),
        })
    }

    pub fn run(mut self) -> Result<(), Error> {
        while !self.is_stopping {
            self.turn().and_then(|()| self.wait()).cannot("poll")?;
        }
        let farewell = error!(Disconnected, "it was stopped");
        for connection in self.connections.drain() {
            if let Some(member) = &connection.member {
                self.namespace.broker.host.send(member.client, 0, &Event::failure(&farewell));
                self.namespace.broker.host.shut(member.client);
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
        self.namespace.flush(now);
        while let Some((key, trouble)) = self.namespace.broker.host.flush() {
            match trouble {
                Trouble::Blocked => self.await_room(key),
                Trouble::Broken(fault) => self.close(key, Some(&fault)),
            }
            self.namespace.flush(now);
        }
        self.rest_connections(|connection| now - connection.last_input > QUIET_AFTER);

        let is_lonely =
            self.connections.is_empty() && self.accept_at.is_none() && !self.namespace.has_ghosts();
        self.is_stopping |= is_lonely && self.lonely_from.is_some_and(|from| from <= now);
        Ok(())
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
        [self.namespace.next_deadline(), self.accept_at, handshake, first_client]
            .into_iter()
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
                    TRIMMED => self.namespace.collect_trimmed(),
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

    fn accept(&mut self, now: Time) {
        for _ in 0..ACCEPTS_PER_TURN {
            if self.accept_at.is_none_or(|due| due > now) {
                return;
            }
            match self.listener.accept() {
                Ok(Arrival::Client(socket)) => self.add(socket, now),
                Ok(Arrival::Surplus(socket)) => {
                    handshake::refuse(
                        socket,
                        0,
                        &handshake::out_of_resources(rustix::io::Errno::MFILE.into()),
                    );
                }
                Ok(Arrival::Nobody) => self.accept_at = None,
                Err(_) => self.accept_at = Some(now + ACCEPT_PAUSE),
            }
        }
    }

    fn add(&mut self, socket: OwnedFd, now: Time) {
        if self.connections.len() >= MAX_CLIENTS {
            let error = error!(
                Limit,
                "the daemon has {MAX_CLIENTS} clients, which is its limit; close some"
            );
            return handshake::refuse(socket, 0, &error);
        }
        let key = self.connections.vacant_key();
        match watch(&self.poll, &socket, Token(2 * key)) {
            Ok(()) => {
                self.connections.insert(Connection::new(socket, now));
                self.strangers.push_back((now, key));
            }
            Err(cause) => handshake::refuse(socket, 0, &handshake::out_of_resources(cause)),
        }
    }

    /// Reads a connection, and enters it in the merge.
    fn take_in(&mut self, key: usize, now: Time) {
        let connection = &mut self.connections[key];
        if let Some(member) = connection.member.as_ref().filter(|_| connection.is_readable) {
            self.namespace.broker.host.retry(member.client);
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
        let (connection, broker) = (&mut self.connections[key], &mut self.namespace.broker);
        let Some(client) = connection.member.as_ref().map(|member| member.client) else {
            return Ok(None);
        };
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

    fn apply_hello(&mut self, key: usize) -> Result<Option<Time>, Fault> {
        let connection = &mut self.connections[key];
        let (id, applicant) = match connection.inbox.peek(MAX_HELLO_BYTES) {
            Ok(None) => return Ok(None),
            Ok(Some(frame)) => {
                let examined = handshake::examine(&connection.socket, frame.body);
                connection.inbox.consume(frame.body.len());
                examined
            }
            Err(fault) => (0, Err(fault)),
        };
        let admitted = applicant.and_then(|applicant| {
            if applicant.peer.rings && !connection.inbox.is_empty() {
                return Err(error!(
                    Protocol,
                    "a client that asks for rings must wait for the welcome"
                ));
            }
            connection.inbox.is_stamped = applicant.peer.rings;
            self.namespace
                .admit(key, &connection.socket, id, applicant)
                .map_err(handshake::out_of_resources)
        });
        let member = connection.member.insert(
            admitted.inspect_err(|fault| handshake::refuse(&connection.socket, id, fault))?,
        );
        if let Some(process) = &member.process {
            watch(&self.poll, process, Token(2 * key + 1)).map_err(handshake::out_of_resources)?;
        }
        self.lonely_from = self.lonely_from.and(Some(Time(0)));
        Ok(None)
    }

    fn drop_slow_strangers(&mut self, now: Time) {
        while let Some(&(accepted_at, key)) = self.strangers.front() {
            let is_stranger = |connection: &&Connection| {
                connection.member.is_none() && connection.accepted_at == accepted_at
            };
            if let Some(connection) = self.connections.get(key).filter(is_stranger) {
                if now < accepted_at + HANDSHAKE_TIMEOUT {
                    return;
                }
                let fault = error!(Protocol, "no hello came within {HANDSHAKE_TIMEOUT:?}");
                handshake::refuse(&connection.socket, 0, &fault);
                self.close(key, None);
            }
            self.strangers.pop_front();
        }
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
            self.namespace.dismiss(member, fault);
        }
        let _ = rustix::net::shutdown(&connection.socket, rustix::net::Shutdown::Both);
    }
}
