//! A namespace as the records of [`brokerd_handover`], from which a later build can go on.

use std::fs::File;
use std::io;

use brokerd_core::{Broker, ClientId, Time};
use brokerd_handover::{self as record, Record};
use brokerd_protocol::shared::ring::Reader;

use super::image::{Image, SessionImage};
use super::lingering::Lingering;
use super::sessions::Admission;
use super::{Attributes, Namespace, Step};
use crate::config::{Credentials, Members};
use crate::server::host::PendingWork;
use crate::server::outbox::Unsent;
use crate::store::snapshot::{self, Body, Form};

impl Namespace {
    /// Must come right before [`export`](Self::export) and [`hand_over`](Self::hand_over).
    pub fn take_back_all(&mut self, now: Time) {
        self.note(&Step::TakeBackAll { now });
        self.broker.take_back_all(&mut self.host, now);
    }

    /// Writes the records for a rehearsal. They suit any version of the rings, since the clients
    /// can still [leave](Self::leave_rings) those.
    pub fn export(&self, file: &File) -> io::Result<()> {
        snapshot::write(file, Form::Handover, false, |out| self.write_records(out)).map(drop)
    }

    /// Leaves the records for the next daemon. This one must then end.
    pub fn hand_over(&mut self) -> io::Result<()> {
        self.replace_snapshot(Form::Handover, Self::write_records)
    }

    fn write_records(&self, out: &mut Body) -> io::Result<()> {
        let (Image { attributes, sessions, pending, broker }, mut outcome) = (self.image(), Ok(()));
        broker.export(&mut |record| {
            if outcome.is_ok() {
                outcome = record.write(out);
            }
        });
        outcome?;
        for SessionImage { client, admission, input, reader, output } in &sessions {
            let connection = record::Connection {
                client: client.0,
                admission: admission.number,
                groups: admission.credentials.groups.clone(),
                access: admission.access,
                is_watched: admission.is_watched,
                version: admission.version,
                input,
                read: reader.position(),
                output: &output.bytes,
                written: output.position,
                is_congested: output.is_congested,
            };
            Record::Connection(Box::new(connection)).write(out)?;
        }
        let Members { users, groups, readers, reader_groups, monitors, monitor_groups } =
            attributes.members;
        let restarts =
            pending.restarts.iter().map(|&(ClientId(client), id)| record::Caller { client, id });
        let namespace = record::Namespace {
            name: &attributes.name,
            members: record::Members {
                users,
                groups,
                readers,
                reader_groups,
                monitors,
                monitor_groups,
            },
            identity: attributes.identity,
            admissions: attributes.admissions,
            takeovers: attributes.takeovers,
            max_budget: attributes.max_budget,
            state_dir: attributes.state_dir,
            lingering: attributes.lingering.export(),
            restarts: restarts.collect(),
        };
        Record::Namespace(Box::new(namespace)).write(out)
    }
}

impl Image<Broker> {
    pub fn import(records: &[u8]) -> io::Result<Self> {
        let (mut broker, mut sessions, mut namespace) = (None, Vec::new(), None);
        Record::read_all(records, &mut |record| match (record, &mut broker) {
            (Record::Start(start), _) => broker = Some(Broker::starting_at(&start)),
            (Record::Connection(it), Some(broker)) => sessions.push(import_session(broker, *it)),
            (Record::Namespace(it), _) => namespace = Some(*it),
            (record, broker) => broker.iter_mut().for_each(|broker| broker.import(&record)),
        })?;
        let (broker, it) =
            broker.zip(namespace).ok_or_else(|| io::Error::other("it has no start"))?;
        let record::Members { users, groups, readers, reader_groups, monitors, monitor_groups } =
            it.members;
        let attributes = Attributes {
            name: it.name.into(),
            members: Members { users, groups, readers, reader_groups, monitors, monitor_groups },
            identity: it.identity,
            admissions: it.admissions,
            takeovers: it.takeovers,
            max_budget: it.max_budget,
            lingering: Lingering::import(&it.lingering),
            state_dir: it.state_dir,
        };
        let restarts =
            it.restarts.iter().map(|caller| (ClientId(caller.client), caller.id)).collect();
        Ok(Self {
            attributes,
            sessions,
            pending: PendingWork { trims: broker.trimming().clone(), restarts },
            broker,
        })
    }
}

fn import_session(broker: &Broker, it: record::Connection<'_>) -> SessionImage {
    let record::Connection {
        admission: number,
        groups,
        access,
        is_watched,
        version,
        is_congested,
        ..
    } = it;
    let (client, mut reader) = (ClientId(it.client), Reader::default());
    let (peer, granted) = broker.peer(client);
    let credentials = Credentials { pid: peer.pid, uid: peer.uid, groups };
    // It has had its welcome.
    let admission =
        Admission { number, peer, credentials, access, granted, is_watched, version, hello_id: 0 };
    reader.skip(it.read as usize);
    let output = Unsent { position: it.written, bytes: it.output.into(), is_congested };
    SessionImage { client, admission, input: it.input.into(), reader, output }
}
