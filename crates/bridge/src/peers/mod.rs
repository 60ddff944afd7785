//! Sessions between a bridge that offers something and one that uses it, over core NATS.
//!
//! Nothing is stored, and nothing is sent twice. A session either delivers its frames in order or
//! ends, and its work ends with it. Under a route's subject there are:
//!
//! | Subject | Carries |
//! |---|---|
//! | `offers` | The id of an offering bridge, at each heartbeat |
//! | `seek` | A using bridge's request to hear those now |
//! | `ID.SESSION` | The packets of one session, to the bridge with that id |

mod frames;
mod value;
mod wire;

use std::collections::HashMap;
use std::pin::pin;

use anyhow::{Result, bail, ensure};
use async_nats::{Message, Subject};
use brokerd_client::Client;
use bytes::Bytes;
use futures_util::stream::{self, FuturesUnordered, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio::time::sleep;

pub use self::frames::{Body, Inbox, Outbox};
pub use self::value::{Gate, Label, Value};
use self::wire::Wire;
use crate::config::{Config, Role, Share};
use crate::nats::Link;
use crate::retry::{Retry, Stop, printable};
use crate::{local, ticks};

/// What the sessions of one route have in common.
pub struct Site<'a> {
    pub share: &'a Share,
    pub link: &'a Link,
    pub stop: &'a Stop,
    pub client: Client,
    pub gate: Gate<'a>,
}

impl<'a> Site<'a> {
    pub fn open(
        config: &'a Config,
        share: &'a Share,
        link: &'a Link,
        stop: &'a Stop,
    ) -> Result<Self> {
        let (client, gate) = (local::connect(config)?, Gate::new(&config.nats, share.pickle));
        Ok(Self { share, link, stop, client, gate })
    }

    /// Runs `session` for each bridge at the other end of the route. After the request to stop,
    /// those have the link's timeout to return.
    pub async fn meet<Out: Serialize, In: DeserializeOwned>(
        &self,
        retry: &Retry,
        session: impl AsyncFn(Outbox<Out>, Inbox<In>) -> Result<()>,
    ) -> Result<()> {
        let (nats, subject) = (&self.link.client, &self.share.subject);
        let (is_offer, id) = (self.share.role == Role::Offer, new_id());
        let (speak, listen) = if is_offer { ("offers", "seek") } else { ("seek", "offers") };
        let mut messages = stream::select(
            nats.subscribe(format!("{subject}.{id}.*")).await?,
            nats.subscribe(format!("{subject}.{listen}")).await?,
        );
        let call_out = || nats.publish(format!("{subject}.{speak}"), id.clone().into());
        call_out().await?;
        retry.announce(format_args!("ready to {}", self.share));

        // By session: the peer's id, and where its packets go.
        let mut peers = HashMap::<String, (String, mpsc::UnboundedSender<Message>)>::new();
        let mut sessions = FuturesUnordered::new();
        let mut beats = ticks::every(wire::heartbeat(self.link));
        let mut out_of_time = pin!(async {
            self.stop.requested().await;
            sleep(self.link.timeout).await;
        });
        while !(self.stop.is_requested() && sessions.is_empty()) {
            let message = tokio::select! {
                biased;
                Some(name) = sessions.next() => {
                    peers.remove(&name);
                    continue;
                }
                _ = beats.tick() => {
                    ensure!(self.client.is_connected(), "the connection to the daemon was lost");
                    if is_offer && !self.stop.is_requested() {
                        call_out().await?;
                    }
                    continue;
                }
                message = messages.next() => message,
                () = self.stop.requested(), if sessions.is_empty() => break,
                () = &mut out_of_time => break,
            };
            let Some(message) = message else { bail!("the subscription has ended") };
            let topic = message.subject.rsplit('.').next().unwrap_or_default();
            if let Some((_, packets)) = peers.get(topic) {
                let _ = packets.send(message);
                continue;
            }
            let is_open = !self.stop.is_requested();
            let (peer, name) = match topic {
                "seek" if is_open => {
                    call_out().await?;
                    continue;
                }
                "offers" if is_open => match str::from_utf8(&message.payload) {
                    Ok(peer) if is_id(peer) && peers.values().all(|it| it.0 != peer) => {
                        (peer.to_owned(), new_id())
                    }
                    _ => continue,
                },
                _ => match sender(subject, &message) {
                    Some(peer) if is_offer && is_open && wire::is_opening(&message) => {
                        (peer.to_owned(), topic.to_owned())
                    }
                    Some(peer) => {
                        nats.publish(format!("{subject}.{peer}.{topic}"), Bytes::new()).await?;
                        continue;
                    }
                    None => continue,
                },
            };
            let address = |id: &str| Subject::from(format!("{subject}.{id}.{name}"));
            let wire = Wire::new(self.link, address(&id), address(&peer));
            let (packets, arrivals) = mpsc::unbounded_channel();
            peers.insert(name.clone(), (peer.clone(), packets));
            retry.note_progress();
            let session = &session;
            sessions.push(async move {
                self.run(&peer, wire, arrivals, session).await;
                name
            });
        }
        Ok(())
    }

    async fn run<Out: Serialize, In: DeserializeOwned>(
        &self,
        peer: &str,
        mut wire: Wire<'_>,
        packets: mpsc::UnboundedReceiver<Message>,
        session: impl AsyncFn(Outbox<Out>, Inbox<In>) -> Result<()>,
    ) {
        tracing::info!("joined the bridge {peer}");
        let ((outbox, outgoing), (incoming, inbox)) =
            (frames::outbox(), frames::inbox(self.client.budget()));
        let ended = tokio::select! {
            biased;
            ended = session(outbox, inbox) => ended,
            ended = wire.carry(self.share.role == Role::Use, packets, outgoing, incoming) => ended,
        };
        wire.close().await;
        match ended {
            Ok(()) => tracing::info!("left the bridge {peer}"),
            Err(why) => tracing::warn!("lost the bridge {peer}: {}", printable(format!("{why:#}"))),
        }
    }
}

fn new_id() -> String {
    format!("{:016x}", fastrand::u64(..))
}

/// Only such text goes into a subject, so that no peer can have this bridge publish elsewhere.
fn is_id(text: &str) -> bool {
    text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The id of the bridge that has sent a packet.
fn sender<'m>(subject: &str, packet: &'m Message) -> Option<&'m str> {
    let address = packet.reply.as_ref()?.strip_prefix(subject)?.strip_prefix('.')?;
    let (id, session) = address.split_once('.')?;
    (is_id(id) && is_id(session) && packet.subject.ends_with(session)).then_some(id)
}
