//! A broker with its arena, and the coming and going of its members.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use brokerd_protocol::shared::region::Region;
use brokerd_protocol::{Error, Event};
use rustix::rand::{GetRandomFlags, getrandom};

use super::arena::{Arena, Lease};
use super::connection::{Link, Member};
use super::handshake::{self, Applicant};
use super::outlets::Outlets;
use super::{now, sys};
use crate::broker::{Access, Broker, ClientId, Host, Time};
use crate::config::{Members, NamespaceConfig};

/// Nothing tells when a mapping goes, so we look: soon at first, and then ever less often.
const FIRST_LOOK: Duration = Duration::from_millis(1);
const RAREST_LOOK: Duration = Duration::from_millis(500);

/// The least fall in bookkeeping for which the heap's pages go back to the kernel.
const HEAP_SLACK: u64 = 16 << 20;

/// A client that has gone, but whose process or children may still have views.
struct Ghost {
    client: ClientId,
    lease: Lease,
    gone_at: Time,
    next_look: Time,
}

pub(super) struct Namespace {
    pub name: String,
    pub members: Members,
    pub broker: Broker<Outlets>,
    identity: u64,
    ghosts: Vec<Ghost>,
    next_look: Option<Time>,
    /// The most bookkeeping that there has been since the heap was trimmed.
    peak_books: u64,
}

fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::INSECURE)?;
    Ok(u64::from_le_bytes(bytes))
}

impl Namespace {
    /// It admits only operators until it is [configured](Self::configure).
    pub fn new(name: &str, budget: u64, waker: Arc<mio::Waker>) -> io::Result<Self> {
        let arena = Arena::new(Broker::<Outlets>::arena_len(budget), waker)?;
        Ok(Self {
            name: name.into(),
            members: Members::default(),
            broker: Broker::new(Outlets::new(arena), budget, random()?, now()),
            identity: random()?,
            ghosts: Vec::new(),
            next_look: None,
            peak_books: 0,
        })
    }

    /// Applies all but the size.
    pub fn configure(&mut self, config: &NamespaceConfig) {
        self.members = config.members.clone();
        self.broker.set_limits(config.limits);
        for error in self.broker.declare(&config.queues) {
            tracing::warn!("in namespace {:?}, {error}", self.name);
        }
    }

    /// Welcomes the client of connection `key`, whose `hello` had `id`.
    pub fn admit(
        &mut self,
        key: usize,
        socket: &Rc<OwnedFd>,
        id: u64,
        applicant: Applicant,
    ) -> Result<Member, Error> {
        let access = self.broker.access_within_limits(&applicant.peer, applicant.access)?;
        let member =
            self.welcome(key, socket, id, applicant).map_err(handshake::out_of_resources)?;
        self.broker.grant_access(member.client, access);
        Ok(member)
    }

    fn welcome(
        &mut self,
        key: usize,
        socket: &Rc<OwnedFd>,
        id: u64,
        applicant: Applicant,
    ) -> io::Result<Member> {
        let Applicant { peer, version, namespace, access } = applicant;
        let process = handshake::watch_process(peer.pid)?;
        let lease = peer.mapped.then(|| self.broker.host.arena.lease(access == Access::Member));
        let (lease, arena) = lease.transpose()?.unzip();
        let (region, rings) = peer.rings.then(Region::create).transpose()?.unzip();

        let (client, number) = self.broker.connect(peer, now());
        let (identity, budget) = (self.identity, self.broker.budget());
        let welcome = Event::Welcome { version, identity, client: number, budget, clock: now().0 };
        let files: Vec<_> = arena.iter().chain(&rings).map(AsFd::as_fd).collect();
        if let Err(cause) = handshake::answer(socket, id, &welcome, &files) {
            self.broker.disconnect(client);
            return Err(cause);
        }
        let link = Rc::new(Link { socket: Rc::clone(socket), region });
        self.broker.host.add(client, key, Rc::clone(&link));
        Ok(Member { namespace, client, access, link, lease, process })
    }

    /// Ends a membership. If the client is at fault, it is told why.
    pub fn dismiss(&mut self, member: Member, fault: Option<&Error>) {
        let Member { client, lease, .. } = member;
        if let Some(fault) = fault {
            tracing::warn!(
                "dropping {}: {}",
                self.broker.label(client),
                fault.message().escape_debug()
            );
            self.broker.host.send(client, 0, &Event::failure(fault));
        }
        self.broker.host.shut(client);
        let lingers = self.broker.disconnect(client);
        self.broker.host.remove(client);
        match lease.filter(|_| lingers) {
            Some(lease) if self.broker.host.arena.is_mapped(lease) => {
                let (gone_at, next_look) = (now(), now() + FIRST_LOOK);
                self.ghosts.push(Ghost { client, lease, gone_at, next_look });
                self.next_look = self.next_look.into_iter().chain([next_look]).min();
            }
            Some(_) => self.broker.unmapped(client),
            None => {}
        }
    }

    pub fn has_ghosts(&self) -> bool {
        !self.ghosts.is_empty()
    }

    pub fn collect_trimmed(&mut self) {
        while let Some(extent) = self.broker.host.arena.next_trimmed() {
            self.broker.trimmed(extent);
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.broker.next_deadline().into_iter().chain(self.next_look).min()
    }

    /// Does everything that has become possible or due by `now`.
    pub fn flush(&mut self, now: Time) {
        if self.next_look.is_some_and(|due| due <= now) {
            self.look_for_ghosts(now);
        }
        self.broker.flush(now);
        self.trim_heap();
    }

    /// Only when a backlog has halved, so the cost is small beside that of its messages.
    fn trim_heap(&mut self) {
        let books = self.broker.books();
        self.peak_books = self.peak_books.max(books);
        if self.peak_books - books > books.max(HEAP_SLACK) {
            self.peak_books = books;
            sys::trim_heap();
        }
    }

    fn look_for_ghosts(&mut self, now: Time) {
        // Those that are nearly due come along, so that many ghosts share one wake-up.
        let is_due = |ghost: &Ghost| ghost.next_look <= now + RAREST_LOOK / 2;
        self.ghosts.retain_mut(|ghost| {
            if is_due(ghost) {
                if !self.broker.host.arena.is_mapped(ghost.lease) {
                    self.broker.unmapped(ghost.client);
                    return false;
                }
                ghost.next_look = now + (now - ghost.gone_at).clamp(FIRST_LOOK, RAREST_LOOK);
            }
            true
        });
        self.next_look = self.ghosts.iter().map(|ghost| ghost.next_look).min();
    }
}
