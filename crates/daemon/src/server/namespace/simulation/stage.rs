//! Plays moves into a namespace, in the part of the loop and of every client.
//!
//! After a death it does what the loop would: it looks at what the new daemon has, and goes on from
//! there. Only a client on the plain socket is treated otherwise. The loop would dismiss it, but
//! here its requests keep coming, so that the rest of the tape still makes sense.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use brokerd_protocol::shared::direct::{DirectRing, RingKey};
use brokerd_protocol::shared::direct_area::place;
use brokerd_protocol::shared::ticket::Word;
use brokerd_protocol::{Error, Settings, VERSION, error};
use memmap2::MmapRaw;

use super::CLOCK;
use super::machine::{Machine, receive};
use super::remote::Remote;
use crate::config::{Credentials, NamespaceConfig};
use crate::server::handshake::Applicant;
use crate::server::namespace::Namespace;
use crate::server::outbox::SendError;
use brokerd_core::simulation::Move;
use brokerd_core::{Access, ClientId, Peer, Time};

pub struct Stage {
    pub machine: Machine,
    /// Those that have gone stay here.
    pub remotes: BTreeMap<ClientId, Remote>,
    /// How each try to take tickets has ended.
    pub takes: Vec<bool>,
    /// How each try at a direct ring has ended.
    pub tries: Vec<String>,
    pub arena: File,
    mapping: MmapRaw,
}

impl Stage {
    pub fn new(mut machine: Machine) -> Self {
        let arena = machine.namespace().host.arena.as_fd().try_clone_to_owned().unwrap();
        let (mapping, arena) = (MmapRaw::map_raw(&arena).unwrap(), arena.into());
        let (remotes, takes, tries) = Default::default();
        Self { machine, remotes, takes, tries, arena, mapping }
    }

    pub fn state(&mut self) -> Vec<u8> {
        postcard::to_stdvec(&self.machine.namespace().broker).unwrap()
    }

    pub fn play(&mut self, next: &Move) {
        match *next {
            Move::Connect(client, ref peer, now) => assert_eq!(self.connect(peer, now), client),
            Move::Send(client, ref frames, now) => self.send(client, frames, now),
            Move::Take(client, first, len) => {
                self.takes.push(self.word(client, first.index()).take(first.count(), len));
            }
            Move::AtRing(key, ref step) => self.tries.push(step(self.ring(key))),
            Move::Scribble(client, index, count) => _ = self.word(client, index).skip_to(count),
            Move::Fill(start, ref bytes) => self.arena.write_all_at(bytes, start).unwrap(),
            Move::Stall(client, is_stalled) => self.remote(client).is_stalled = is_stalled,
            Move::Flush(now) => self.flush(now),
            Move::HandOver(now) => self.hand_over(now),
            Move::Trimmed => self.machine.report_trim(),
            Move::SpillSize(size) => self.machine.insist(|it| it.set_spill_size(size)),
            // The tape has moved the bytes. A report that comes twice is ignored.
            Move::Transferred(ref report) => {
                self.machine.insist(|it| it.transferred(report.clone()))
            }
            Move::Mount => self.machine.insist(|namespace| {
                namespace.broker.restore(&mut namespace.host, 0, &BTreeMap::new()).unwrap();
                namespace.snapshot().unwrap();
            }),
            // The disk's thread reports again on whatever is sent to it again.
            Move::Stored(ref report) => self.machine.insist(|it| it.stored(report.clone())),
            Move::HangUp(client) => self.dismiss(client, None),
            Move::Expel(client) => self.dismiss(client, Some(&error!(Protocol, "it misbehaved"))),
            Move::Unmap(client) => self.unmap(client),
            Move::Declare(name) => {
                let mut config = NamespaceConfig::default();
                config.queues.insert(name.into(), Settings::new().max_items(3));
                let before = self.state();
                while self.state() == before {
                    self.machine.attempt(|namespace| namespace.configure(&config));
                }
            }
            Move::AnswerRestarts(client) => {
                while !self.machine.namespace().restarts().is_empty() {
                    self.machine.attempt(|namespace| namespace.answer_restarts(client, Ok(())));
                }
            }
        }
        self.machine.hear();
        self.machine.await_trims();
    }

    pub fn ring(&self, key: RingKey) -> &DirectRing {
        place(&self.mapping, key.place)
    }

    fn remote(&mut self, client: ClientId) -> &mut Remote {
        self.remotes.get_mut(&client).expect("the client is known")
    }

    fn word(&self, client: ClientId, index: usize) -> &Word {
        self.remotes[&client].region.as_ref().expect("it has rings").word(index)
    }

    /// A client that is hung up on tries again.
    pub fn connect(&mut self, peer: &Peer, now: Time) -> ClientId {
        CLOCK.set(Some(now));
        let before = self.machine.namespace().clients();
        loop {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let applicant = Applicant {
                peer: peer.clone(),
                credentials: Credentials { pid: peer.pid, uid: peer.uid, groups: Vec::new() },
                version: VERSION,
                namespace: 0,
                access: Access::Member,
            };
            let socket = Rc::new(OwnedFd::from(theirs));
            self.machine.attempt(move |it| it.admit(&socket, 1, applicant, false).unwrap());
            let mut clients = self.machine.namespace().clients().into_iter();
            let Some(client) = clients.find(|client| !before.contains(client)) else {
                let answer = receive(&ours).map(|(bytes, _)| bytes);
                assert_eq!(answer, Some(Vec::new()), "a client that is forgotten is not told so");
                continue;
            };
            let mut remote = Remote::welcomed(ours.into(), peer);
            if remote.arena.is_none() {
                // Its welcome was lost with its socket, but the tape goes on as if it had come.
                let namespace = self.machine.namespace();
                let arena = namespace.lend_arena(&namespace.session(client).admission).unwrap();
                remote.arena = arena.map(File::from);
            }
            self.remotes.insert(client, remote);
            return client;
        }
    }

    fn send(&mut self, client: ClientId, frames: &[Vec<u8>], now: Time) {
        CLOCK.set(Some(now));
        let (machine, remote) = (&mut self.machine, self.remotes.get_mut(&client).unwrap());
        if remote.region.is_some() {
            let stamp = now.0.to_le_bytes();
            let stamped: Vec<&[u8]> = frames.iter().flat_map(|frame| [&stamp[..], frame]).collect();
            let (bytes, mut done) = (stamped.concat(), 0);
            while done < bytes.len() {
                let len = remote.write(&bytes[done..]);
                assert!(len > 0, "the ring stays full");
                done += len;
                let read = |namespace: &mut Namespace| namespace.read_ring(client).unwrap();
                while machine.attempt_with_gap(read, || remote.reuse_ring()).is_none() {}
            }
        } else {
            let bytes = frames.concat();
            while machine.namespace().session(client).inbox().pending().is_empty() {
                machine.attempt(|it| it.take_in(client, |inbox| inbox.extend_from_slice(&bytes)));
            }
        }
        machine.insist(|namespace| {
            // Frames without a stamp are due in the turn after their own.
            namespace.take_in(client, |_| {});
            assert_eq!(namespace.apply(client, now, now).unwrap(), None);
        });
    }

    /// Goes on until the clients that read have read everything.
    fn flush(&mut self, now: Time) {
        CLOCK.set(Some(now));
        loop {
            while let Some((_, trouble)) = self.machine.insist(|namespace| namespace.flush(now)) {
                assert!(matches!(trouble, SendError::Blocked), "a client's output is broken");
            }
            self.machine.await_trims();
            let mut has_news = false;
            for client in self.machine.namespace().clients() {
                let Some(remote) = self.remotes.get_mut(&client) else { continue };
                let namespace = self.machine.namespace();
                if remote.listen(&self.arena) && namespace.host.outboxes[client].len() > 0 {
                    namespace.note_activity(client);
                    has_news = true;
                }
            }
            if !has_news {
                return;
            }
        }
    }

    /// A second take-back would first offer everything anew, so it is repeated only if it was lost.
    fn hand_over(&mut self, now: Time) {
        CLOCK.set(Some(now));
        let before = self.state();
        while self.machine.attempt(|it| it.take_back_all(now)).is_none() && self.state() == before {
        }
        self.machine.hand_over();
    }

    fn dismiss(&mut self, client: ClientId, fault: Option<&Error>) {
        while self.machine.has_session(client) {
            self.machine.attempt(|namespace| namespace.dismiss(client, fault));
        }
        self.machine.await_trims();
        if let Some(remote) = self.remotes.get_mut(&client) {
            remote.listen(&self.arena);
            assert!(remote.has_hung_up, "a client that is dismissed is not told so");
        }
    }

    /// The namespace finds that out by itself, but only at times of its own choosing.
    fn unmap(&mut self, client: ClientId) {
        while self.machine.namespace().is_lingering(client) {
            self.machine.attempt(|namespace| namespace.unmapped(&[client]));
        }
        self.remote(client).arena = None;
    }
}
