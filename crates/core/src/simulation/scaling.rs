//! Ten times the subscriptions cost about ten times the work, whatever their publisher waits for.

use std::mem;
use std::time::Duration;

use brokerd_protocol::{Event, Get, Handle, Payload, Post, Request, Settings};

use super::host::FakeHost;
use crate::simulation::rig::Rig;
use crate::table::LOOKUPS;
use crate::{Broker, ClientId, Peer, Time};

const NOW: Time = Time(1);
const PUT: u64 = 2;

/// A topic with its publisher, and one client that has all of its subscriptions.
struct Crowd {
    broker: Rig,
    publisher: ClientId,
    subscriber: ClientId,
    topic: Handle,
    subscriptions: Vec<Handle>,
    /// How many puts have been answered.
    published: u64,
}

impl Crowd {
    /// Every other subscription is a group.
    fn new(len: u64, settings: &Settings) -> Self {
        // No payload here needs a block, so the host can do without an arena.
        let mut broker =
            Rig { state: Broker::new(len * 8192, 0, 0, NOW), host: FakeHost::default() };
        let (publisher, _) = broker.connect(&Peer { rings: true, ..Peer::default() }, NOW);
        let (subscriber, _) = broker.connect(&Peer::default(), NOW);
        let (topic, subscriptions) = (Handle(0), Vec::new());
        let mut crowd = Self { broker, publisher, subscriber, topic, subscriptions, published: 0 };
        crowd.topic = crowd.ask(publisher, 1, Request::Topic { name: "t", history: 0 }).unwrap();
        for number in 0..len {
            let name = (number % 2 == 0).then(|| number.to_string());
            let (topic, group, settings) = (crowd.topic, name.as_deref(), settings.clone().into());
            let opened = crowd.ask(subscriber, 1, Request::Subscribe { topic, group, settings });
            crowd.subscriptions.push(opened.unwrap());
        }
        crowd
    }

    /// Returns what the request has opened, if anything.
    fn ask(&mut self, client: ClientId, id: u64, request: Request<'_>) -> Option<Handle> {
        self.broker.handle(client, id, request, NOW);
        let mut opened = None;
        for output in mem::take(&mut self.broker.host.outputs) {
            match output.event() {
                Event::Opened { handle, .. } => opened = Some(handle),
                Event::Done { .. } if output.to.id == PUT => self.published += 1,
                Event::Failed { message, .. } => panic!("{message}"),
                _ => {}
            }
        }
        opened
    }

    /// False if the publisher has to wait.
    fn publish(&mut self) -> bool {
        let post = Post { payload: Payload::Bytes(&[7; 512]), ..Post::default() };
        let (queue, before) = (self.topic, self.published);
        let put = Request::Put { queue, post, timeout: None, ticket: None, or_direct: false };
        self.ask(self.publisher, PUT, put);
        self.published > before
    }

    fn each_subscription(&mut self, request: impl Fn(Handle) -> Request<'static>) {
        for queue in self.subscriptions.clone() {
            self.ask(self.subscriber, 1, request(queue));
        }
    }

    fn take_one_each(&mut self) {
        let timeout = Some(Duration::ZERO);
        self.each_subscription(|queue| Request::Get(Get { queue, timeout, ..Get::default() }));
    }

    fn leave(&mut self) {
        self.each_subscription(|queue| Request::Delete { queue });
        self.each_subscription(|handle| Request::Release { handle });
        assert_eq!(self.broker.state.queues.len(), 1, "only the topic is left");
    }
}

/// Plays a scene with subscriptions that have `settings`, with few and with many.
fn assert_linear(settings: Settings, scene: fn(&mut Crowd)) {
    let [few, many] = [200, 2000].map(|len| {
        LOOKUPS.set(0);
        scene(&mut Crowd::new(len, &settings));
        LOOKUPS.get()
    });
    assert!(many < 11 * few, "ten times the subscriptions take {many} lookups, after {few}");
}

#[test]
fn subscribing_and_leaving() {
    assert_linear(Settings::new(), Crowd::leave);
}

#[test]
fn taking_while_the_publisher_awaits_credit() {
    assert_linear(Settings::new().max_items(1), |crowd| {
        assert!(crowd.publish());
        crowd.take_one_each();
    });
}

#[test]
fn taking_and_leaving_while_the_publisher_awaits_room() {
    assert_linear(Settings::new().max_items(1), |crowd| {
        assert!(crowd.publish() && !crowd.publish());
        crowd.take_one_each();
        assert!(crowd.published == 2 && !crowd.publish());
        crowd.leave();
        assert_eq!(crowd.published, 3);
    });
}

#[test]
fn taking_and_leaving_while_the_publisher_awaits_memory() {
    assert_linear(Settings::new(), |crowd| {
        while crowd.publish() {}
        let before = crowd.published;
        crowd.take_one_each();
        assert!(crowd.published == before + 1 && !crowd.publish());
        crowd.leave();
        assert_eq!(crowd.published, before + 2);
    });
}
