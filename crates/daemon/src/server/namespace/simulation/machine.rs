//! One namespace's daemon, and the descriptor store that outlives it.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use brokerd_protocol::limits::MAX_DIRECT_RINGS;
use mio::{Poll, Token, Waker};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

use crate::server::arena::Arena;
use crate::server::host::{NamespaceHost, PendingWork};
use crate::server::inherited::Inherited;
use crate::server::manager::{Manager, SUPERVISOR};
use crate::server::namespace::{Attributes, Namespace};
use crate::server::program::{Choice, Files};
use crate::store::{Journal, fuse};
use brokerd_core::simulation::{Dice, Tape};
use brokerd_core::{Broker, ClientId, arena_len};

pub struct Machine {
    /// `None` if the last recovery has given it up.
    pub namespace: Option<Namespace>,
    store: Files,
    /// How many more crash points the daemon passes.
    pub fuse: Option<usize>,
    pub deaths: usize,
    pub deaths_in_recovery: usize,
    news: UnixDatagram,
    waker: Arc<Waker>,
    dice: Dice,
    /// How many of the trims that the namespace waits for are done.
    trims_done: usize,
}

/// What has come through a socket, with its descriptors. No bytes mean that it has hung up.
pub fn receive(socket: impl AsFd) -> Option<(Vec<u8>, Vec<OwnedFd>)> {
    let mut bytes = vec![0; 16 << 10];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received = net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags);
    bytes.truncate(received.ok()?.bytes);
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            files.extend(received);
        }
    }
    Some((bytes, files))
}

#[track_caller]
fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(20), "timed out waiting until {what}");
        thread::sleep(Duration::from_micros(20));
    }
}

impl Machine {
    /// With a namespace whose broker begins as that of `tape` did.
    pub fn new(tape: &Tape) -> Self {
        let mut machine = Self::empty(tape.seed);
        let len = arena_len(tape.budget);
        let arena = Arena::create(len, Arc::clone(&machine.waker)).unwrap();
        let host = NamespaceHost::new(
            arena,
            Journal::default(),
            PendingWork::default(),
            Arc::clone(&machine.waker),
        );
        let (name, members, lingering, state_dir) = Default::default();
        let attributes = Attributes {
            name,
            members,
            identity: 1,
            admissions: 0,
            takeovers: 0,
            max_budget: tape.budget,
            lingering,
            state_dir,
        };
        let broker = Broker::new(tape.budget, MAX_DIRECT_RINGS, tape.seed, tape.start);
        let mut namespace = Namespace::of(attributes, broker, host);
        namespace.keep(machine.manager().fd_store().unwrap().part(0)).unwrap();
        machine.namespace = Some(namespace);
        machine.hear();
        machine
    }

    fn empty(seed: u64) -> Self {
        let (news, line) = UnixDatagram::pair().unwrap();
        Self {
            namespace: None,
            store: [(SUPERVISOR.into(), vec![line.into()])].into(),
            fuse: None,
            deaths: 0,
            deaths_in_recovery: 0,
            news,
            waker: Arc::new(Waker::new(Poll::new().unwrap().registry(), Token(0)).unwrap()),
            dice: Dice::new(seed),
            trims_done: 0,
        }
    }

    /// What a daemon that starts now is given.
    pub fn manager(&self) -> Manager {
        let copies = |files: &[OwnedFd]| files.iter().map(|it| it.try_clone().unwrap()).collect();
        let files = self.store.iter().map(|(name, files)| (name.clone(), copies(files)));
        Manager::with(files.collect(), Choice::Installed).unwrap()
    }

    /// Does what the daemon has asked of its store.
    pub fn hear(&mut self) {
        while let Some((news, mut files)) = receive(&self.news) {
            let news = String::from_utf8(news).unwrap();
            let name = news.lines().find_map(|line| line.strip_prefix("FDNAME=")).unwrap();
            if news.starts_with("FDSTOREREMOVE=1") {
                self.store.remove(name);
            } else {
                self.store.entry(name.into()).or_default().append(&mut files);
            }
        }
    }

    pub fn namespace(&mut self) -> &mut Namespace {
        self.namespace.as_mut().expect("the namespace has been recovered")
    }

    pub fn has_session(&mut self, client: ClientId) -> bool {
        self.namespace().clients().contains(&client)
    }

    /// The result of `work`. If the daemon dies in it, there is none, and a new one takes over.
    pub fn attempt<T>(&mut self, work: impl FnOnce(&mut Namespace) -> T) -> Option<T> {
        self.attempt_with_gap(work, || {})
    }

    /// The same, with something that happens while there is no daemon.
    pub fn attempt_with_gap<T>(
        &mut self,
        work: impl FnOnce(&mut Namespace) -> T,
        in_the_gap: impl FnOnce(),
    ) -> Option<T> {
        let namespace = self.namespace.as_mut().expect("the namespace has been recovered");
        let outcome = fuse::run(&mut self.fuse, || work(namespace));
        if outcome.is_none() {
            self.deaths += 1;
            in_the_gap();
            // A third of the successors die too.
            let fuses = [0; 2].map(|_| self.dice.one_in(3).then(|| self.dice.of(&[0, 0, 1, 2, 4])));
            self.succeed(fuses.into_iter().map_while(|fuse| fuse));
        }
        outcome
    }

    /// Does `work` until a daemon lives through it.
    pub fn insist<T>(&mut self, mut work: impl FnMut(&mut Namespace) -> T) -> T {
        loop {
            if let Some(outcome) = self.attempt(&mut work) {
                return outcome;
            }
        }
    }

    /// The end of `brokerctl restart`. A death in a snapshot is the same as in any other.
    pub fn hand_over(&mut self) {
        self.namespace().hand_over().unwrap();
        self.bury();
        while self.recover().is_none() {
            self.deaths += 1;
        }
    }

    /// Starts a daemon for each of `fuses`, until one gets through its recovery, and else one more.
    pub fn succeed(&mut self, fuses: impl IntoIterator<Item = usize>) {
        let mut fuses = fuses.into_iter();
        self.bury();
        loop {
            self.fuse = fuses.next();
            let outcome = self.recover();
            self.fuse = None;
            match outcome {
                Some(()) => return,
                None => self.deaths_in_recovery += 1,
            }
        }
    }

    /// The threads that trim and spill must not outlive their daemon.
    fn bury(&mut self) {
        self.hear();
        (self.namespace, self.trims_done) = (None, 0);
        wait_until("the threads end", || Arc::strong_count(&self.waker) == 1);
    }

    fn recover(&mut self) -> Option<()> {
        let (mut manager, mut is_given_up) = (self.manager(), false);
        let inherited = fuse::run(&mut self.fuse, || {
            let inherited = Inherited::claim(&mut manager, &self.waker).unwrap();
            is_given_up = inherited.namespaces.is_empty();
            inherited
        });
        let Some(mut inherited) = inherited else {
            // A replay takes the death for a panic and gives up, which the dead cannot do.
            while is_given_up && receive(&self.news).is_some() {}
            self.bury();
            return None;
        };
        self.namespace = inherited.namespaces.pop();
        self.hear();
        Some(())
    }

    /// Waits for the trims under way, so that no run depends on how quick they are.
    pub fn await_trims(&mut self) {
        let host = &self.namespace.as_ref().expect("it has been recovered").host;
        wait_until("the trims are done", || {
            self.trims_done += std::iter::from_fn(|| host.arena.next_trimmed()).count();
            self.trims_done >= host.pending.trims.len()
        });
        assert_eq!(self.trims_done, host.pending.trims.len(), "something was trimmed twice");
    }

    /// Tells the namespace of the oldest trim.
    pub fn report_trim(&mut self) {
        let pending = |namespace: &Namespace| namespace.host.pending.trims.len();
        let before = pending(self.namespace());
        while pending(self.namespace()) == before {
            self.await_trims();
            self.trims_done -= 1;
            self.attempt(Namespace::trimmed);
        }
    }
}
