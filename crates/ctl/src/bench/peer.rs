//! The benchmark's second process, and the lines of JSON that direct it.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;

use brokerd_client::{Client, ErrorKind, Handle, Queue};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::failure::{Context, Failure, Result};
use crate::fork::{Child, fork};
use crate::global::Global;
use crate::report;

/// Consume `queue` to its end, and put each message on `echo` if there is one.
#[derive(Serialize, Deserialize)]
struct Order {
    queue: Handle,
    echo: Option<Handle>,
}

/// How many messages have arrived. An order is answered when it starts, and when it ends.
type Answer = std::result::Result<u64, String>;

struct Channel(BufReader<UnixStream>);

impl Channel {
    fn send(&self, value: &impl Serialize) {
        // If the other side has gone, the next `receive` says so.
        let _ = self.0.get_ref().write_all(report::json_line(value).as_bytes());
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        serde_json::from_str(&self.0.by_ref().lines().next()?.ok()?).ok()
    }
}

pub struct Peer {
    channel: Channel,
    _child: Child,
}

impl Peer {
    /// Forks the consumer, which connects when it gets its first order.
    pub fn start(global: &Global) -> Result<Self> {
        let (child, socket) = fork(|socket| {
            let mut channel = Channel(BufReader::new(socket));
            if let Err(failure) = serve(&mut channel, global) {
                channel.send(&Answer::Err(failure.message));
            }
        })
        .cannot("start the consumer process")?;
        Ok(Self { channel: Channel(BufReader::new(socket)), _child: child })
    }

    /// Runs `produce` while the peer consumes `queue`. Returns with the number that arrived.
    pub fn beside<T>(
        &mut self,
        queue: &Queue,
        echo: Option<&Queue>,
        produce: impl FnOnce() -> brokerd_client::Result<T>,
    ) -> Result<(T, u64)> {
        self.channel.send(&Order { queue: queue.handle(), echo: echo.map(Queue::handle) });
        self.answer()?;
        let client = queue.client();
        thread::scope(|scope| {
            // Without its consumer, the producer would wait for ever.
            let arrived = scope.spawn(|| self.answer().inspect_err(|_| client.close()));
            let produced = produce();
            let ended = queue.shutdown();
            let arrived = arrived.join().expect("waiting for an answer does not panic")?;
            Ok((produced?, ended.map(|()| arrived)?))
        })
    }

    fn answer(&mut self) -> Result<u64> {
        let answer = self.channel.receive().unwrap_or(Answer::Err("it has died".into()));
        answer.map_err(|why| Failure::error(format!("the consumer process failed: {why}")))
    }
}

/// The byte that fills message `number`.
pub fn filling(number: u64) -> u8 {
    (number % 251) as u8
}

fn serve(channel: &mut Channel, global: &Global) -> Result<()> {
    let mut connected: Option<Client> = None;
    while let Some(order) = channel.receive::<Order>() {
        let client = match &connected {
            Some(client) => client,
            None => connected.insert(global.connect("bench consumer")?),
        };
        let queue = client.queue_by_handle(order.queue)?;
        let echo = order.echo.map(|handle| client.queue_by_handle(handle)).transpose()?;
        channel.send(&Answer::Ok(0));
        channel.send(&Answer::Ok(consume(&queue, echo.as_ref())?));
    }
    Ok(())
}

fn consume(queue: &Queue, echo: Option<&Queue>) -> Result<u64> {
    let mut arrived = 0;
    loop {
        let message = match queue.get() {
            Err(end) if end.kind() == ErrorKind::ShutDown => return Ok(arrived),
            message => message?,
        };
        if message.first().into_iter().chain(message.last()).any(|&byte| byte != filling(arrived)) {
            return Err(Failure::error(format!("message {arrived} is damaged or out of order")));
        }
        if let Some(echo) = echo {
            echo.put(&message)?;
        }
        arrived += 1;
    }
}
