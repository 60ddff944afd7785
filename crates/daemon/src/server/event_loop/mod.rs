//! The loop: one thread that carries frames between the connections and the brokers.

mod admission;
mod reload;
mod restart;
mod spilling;
mod state_dir;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use brokerd_protocol::error;
use brokerd_protocol::limits::HANDSHAKE_TIMEOUT;
use brokerd_protocol::shared::spin::{Contention, SpinPolicy};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use rustix::thread::sched_getcpu;
use slab::Slab;

use self::reload::Reload;
use super::connection::{Connection, Member};
use super::disk::StateDir;
use super::error::Context;
use super::inherited::{self, Inherited};
use super::link::hang_up;
use super::listener::Listener;
use super::manager::Manager;
use super::namespace::Namespace;
use super::outbox::SendError;
use super::program::{self, Choice};
use super::{Config, Error, handshake, now};
use brokerd_core::Time;
use brokerd_units::format_size;

type Fault = brokerd_protocol::Error;

// Connection `key` has the tokens `2 * key` for its socket and `2 * key + 1` for its process.
const LISTENER: Token = Token(usize::MAX);
const STOP: Token = Token(usize::MAX - 1);
/// Another thread has finished something.
const WOKEN: Token = Token(usize::MAX - 2);

/// A ring that has been empty for this long is no longer looked at, and its client wakes us.
const QUIET_AFTER: Duration = Duration::from_millis(1);

/// How long a private daemon waits for its first client.
const FIRST_CLIENT_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Stop,
    /// To the program that is installed now, whose rings have this version.
    HandOver(u32),
}

pub(super) struct EventLoop {
    poll: Poll,
    events: Events,
    listener: Listener,
    /// When to accept next, if anyone may be waiting.
    accept_at: Option<Time>,
    /// Readable when the daemon is to stop.
    _stop: UnixStream,
    ending: Option<Ending>,
    /// For a private daemon: from when it ends as soon as it has no client.
    exit_if_unused_from: Option<Time>,
    /// None is ever removed, so members know theirs by its index.
    namespaces: Vec<Namespace>,
    /// After the namespaces, so that it stays locked until they have written their last.
    state_dir: Option<StateDir>,
    connections: Slab<Connection>,
    /// The connections that each turn reads. The others are quiet, and wake us when they send.
    active: Vec<usize>,
    /// Those that may not have said hello yet, oldest first.
    awaiting_hello: VecDeque<(Time, usize)>,
    /// The connections with a frame that is due, by its stamp.
    due: BinaryHeap<Reverse<(Time, usize)>>,
    spin_policy: SpinPolicy,
    /// When a refusal may next be logged.
    quiet_until: Time,
    /// What the daemon started with.
    config: Config,
    manager: Manager,
    waker: Arc<Waker>,
    is_woken: bool,
    reloads: Option<mpsc::Receiver<Reload>>,
    /// Says whether the installed program could take over, and the version of its rings.
    rehearsal: Option<mpsc::Receiver<Result<u32, String>>>,
    /// Where in the manager's store the next new namespace goes.
    next_part: usize,
}

fn watch(poll: &Poll, file: impl AsFd, token: Token) -> io::Result<()> {
    poll.registry().register(&mut SourceFd(&file.as_fd().as_raw_fd()), token, Interest::READABLE)
}

impl EventLoop {
    pub fn new(config: Config, stop: UnixStream, mut manager: Manager) -> Result<Self, Error> {
        let poll = Poll::new().cannot("create a poll")?;
        let waker = Arc::new(Waker::new(poll.registry(), WOKEN).cannot("create a waker")?);
        let mut inherited = Inherited::claim(&mut manager, &waker)?;
        inherited.namespaces.iter_mut().for_each(Namespace::count_takeover);
        let of_manager = manager.take_socket()?;
        let is_inherited = of_manager.is_none() && inherited.listener.is_some();
        let passed = of_manager.or(inherited.listener);
        let fd_store = manager.fd_store().filter(|_| passed.is_none());
        let listener = Listener::open(&config, passed)?;
        if let Some(fd_store) = fd_store {
            fd_store
                .keep(inherited::LISTENER, &[listener.as_fd()])
                .cannot("have the socket kept")?;
        }
        watch(&poll, &listener, LISTENER)
            .and_then(|()| watch(&poll, &stop, STOP))
            .cannot("poll")?;
        let mut this = Self {
            poll,
            events: Events::with_capacity(256),
            listener,
            accept_at: None,
            _stop: stop,
            ending: None,
            exit_if_unused_from: config.private.then(|| now() + FIRST_CLIENT_WAIT),
            namespaces: inherited.namespaces,
            state_dir: None,
            connections: Slab::new(),
            active: Vec::new(),
            awaiting_hello: VecDeque::new(),
            due: BinaryHeap::new(),
            spin_policy: SpinPolicy::default(),
            quiet_until: Time(0),
            config: config.clone(),
            manager,
            waker,
            is_woken: false,
            reloads: None,
            rehearsal: None,
            next_part: inherited.next_part,
        };
        let _progress = config.state_dir.as_ref().and_then(|_| this.manager.extend_start());
        this.take_state_dir(inherited.state_lock)?;
        this.open(&config, inherited.is_handover)?;
        if is_inherited {
            // Only now, since the daemon after a failed start gets the same listener.
            this.listener.take_over_file();
        }
        Ok(this)
    }

    /// Goes on with the namespaces that it has inherited, and makes the others.
    fn open(&mut self, config: &Config, is_handover: bool) -> Result<(), Error> {
        let has_inherited = !self.namespaces.is_empty();
        self.rejoin().cannot("take up the clients")?;
        if !(config.is_stand_in && has_inherited) {
            match self.reconfigure(config) {
                Err(cause) if has_inherited => tracing::error!("keeping the old config: {cause}"),
                configured => configured.map_err(Error::new)?,
            }
        }
        if is_handover && self.manager.choice != Choice::Installed {
            let cause = "the installed program failed to start; see the daemon's log";
            self.answer_restarts(Err(&restart::not_replaced(cause)));
        } else if is_handover {
            self.answer_restarts(Ok(()));
        }
        let (path, clients) = (&self.listener.path, self.connections.len());
        if has_inherited {
            self.exit_if_unused_from = self.exit_if_unused_from.and(Some(Time(0)));
            tracing::info!("carrying on at {path:?}, with {clients} clients");
        } else {
            let budget = format_size(self.namespaces.iter().map(Namespace::budget).sum());
            tracing::info!("listening at {path:?}, with a budget of {budget}");
            self.manager.check_linger();
        }
        Ok(())
    }

    /// Returns the process's exit status.
    pub fn run(mut self) -> Result<u8, Error> {
        self.manager.ready("running");
        while self.ending.is_none() {
            self.turn().and_then(|()| self.wait()).cannot("poll")?;
        }
        self.manager.stopping();
        let is_handover = matches!(self.ending, Some(Ending::HandOver(_)));
        if !is_handover {
            // Acknowledgements that are still in the rings must reach the disk.
            self.turn().cannot("poll")?;
        }
        if is_handover || self.manager.may_restart() {
            if !is_handover {
                let fate = "unless the daemon is started again now, the stop drops";
                self.namespaces.iter_mut().for_each(|namespace| namespace.warn_of_losses(fate));
            }
            self.hand_over()?;
        } else {
            let farewell = error!(Disconnected, "it was stopped");
            self.namespaces.iter_mut().for_each(|namespace| namespace.disconnect_all(&farewell));
            self.connections.iter().for_each(|(_, connection)| hang_up(&connection.socket.file));
            self.manager.forget_all();
        }
        tracing::info!("{}", if is_handover { "handing over" } else { "stopped" });
        Ok(if is_handover { program::HANDED_OVER } else { 0 })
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
        self.drop_late_hellos(now);
        if std::mem::take(&mut self.is_woken) {
            self.namespaces.iter_mut().for_each(Namespace::collect_trimmed);
            self.namespaces.iter_mut().for_each(Namespace::collect_stored);
            self.namespaces.iter_mut().for_each(Namespace::collect_transferred);
            self.apply_reloads();
        }
        self.flush(now);
        if self.attend_to_restarts() {
            self.flush(now);
        }
        self.manager.feed_watchdog(now);
        self.rest_connections(|connection| now - connection.last_input > QUIET_AFTER);

        let is_unused = self.connections.is_empty()
            && self.accept_at.is_none()
            && !self.namespaces.iter().any(Namespace::has_lingering_clients);
        if is_unused && self.exit_if_unused_from.is_some_and(|from| from <= now) {
            self.ending = Some(Ending::Stop);
        }
        Ok(())
    }

    /// Has each namespace do all that is due, and sends what comes of it.
    fn flush(&mut self, now: Time) {
        for namespace in 0..self.namespaces.len() {
            while let Some((key, trouble)) = self.namespaces[namespace].flush(now) {
                match trouble {
                    SendError::Blocked => self.await_room(key),
                    SendError::Broken(fault) => self.close(key, Some(&fault)),
                }
            }
            self.namespaces[namespace].tidy(now);
        }
    }

    fn any_active(&self, test: impl Fn(&Connection, &[Namespace]) -> bool) -> bool {
        self.active.iter().any(|&key| test(&self.connections[key], &self.namespaces))
    }

    /// Returns when there may be something to do: at once, after yielding a little, or after sleep.
    fn wait(&mut self) -> io::Result<()> {
        let reached = self.namespaces.iter_mut().fold(0, |all, one| all | one.take_reached());
        if self.ending.is_some() || self.any_active(Connection::has_work) {
            return Ok(());
        }
        // If we have sent only to clients on other processors, their next requests may come sooner
        // than a yield would return.
        let is_elsewhere = reached != 0 && reached & 1 << (sched_getcpu() % 64) == 0;
        if is_elsewhere
            && self.spin_policy.busy_wait(|| self.any_active(Connection::ring_has_bytes))
        {
            return Ok(());
        }
        let mut spin_policy = self.spin_policy;
        let mut ready = || {
            self.any_active(Connection::ring_has_bytes)
                || !matches!(self.poll_events(Some(Duration::ZERO)), Ok(false))
        };
        let is_ready = spin_policy.spin(Contention::AROUND_THE_DAEMON, &mut ready);
        self.spin_policy = spin_policy;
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
            self.awaiting_hello.front().map(|&(accepted_at, _)| accepted_at + HANDSHAKE_TIMEOUT);
        let first_client = self.exit_if_unused_from.filter(|&from| from > now());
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
                    STOP => self.ending = Some(Ending::Stop),
                    WOKEN => self.is_woken = true,
                    Token(token) => {
                        let Some(connection) = self.connections.get_mut(token / 2) else {
                            continue;
                        };
                        connection.socket.is_readable = true;
                        connection.socket.has_hung_up |= token % 2 == 1 || event.is_read_closed();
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

    /// Reads a connection, and enters it in `due` under the stamp of its first frame.
    fn take_in(&mut self, key: usize, now: Time) {
        let connection = &mut self.connections[key];
        let stamp = match connection.fill(&mut self.namespaces) {
            Ok(has_input) => {
                if has_input {
                    connection.last_input = now;
                }
                // What has no frame due may still have a hello, a fault or a hang-up to deal with.
                connection.inbox(&self.namespaces).due(now).ok().flatten().map(|frame| frame.stamp)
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
            Some(member) => self.apply_requests(key, member, now),
            None => self.apply_hello(key),
        };
        match outcome {
            Ok(Some(stamp)) => self.due.push(Reverse((stamp, key))),
            Ok(None) if self.connections[key].is_spent(&self.namespaces) => self.close(key, None),
            Ok(None) => {}
            Err(fault) => self.close(key, Some(&fault)),
        }
    }

    /// Returns the stamp of a frame that is due but has to wait for others.
    fn apply_requests(
        &mut self,
        key: usize,
        member: Member,
        now: Time,
    ) -> Result<Option<Time>, Fault> {
        let others_from = self.due.peek().map_or(now, |&Reverse((stamp, _))| stamp);
        match self.namespaces[member.namespace].apply(member.client, now, others_from)? {
            None => self.connections[key].fault.take().map_or(Ok(None), Err),
            later => Ok(later),
        }
    }

    fn await_room(&mut self, key: usize) {
        let socket = self.connections[key].socket.file.as_raw_fd();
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
            connection.is_active = !is_quiet(connection)
                || connection.has_work(&self.namespaces)
                || !connection.rest(&mut self.namespaces);
            connection.is_active
        });
    }

    fn close(&mut self, key: usize, fault: Option<&Fault>) {
        let connection = self.connections.remove(key);
        self.active.retain(|&other| other != key);
        // The manager's or a fork's copies would keep the descriptors' events alive.
        for file in [&*connection.socket.file].into_iter().chain(&connection.process) {
            let _ = self.poll.registry().deregister(&mut SourceFd(&file.as_raw_fd()));
        }
        match connection.member {
            Some(member) => self.namespaces[member.namespace].dismiss(member.client, fault),
            None => hang_up(&connection.socket.file),
        }
    }
}
