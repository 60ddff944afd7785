//! The end of a run: all work drains, and everything returns to zero.

use std::mem;
use std::time::Duration;

use brokerd_protocol::{Get, Request};

use super::actions::take_put_ticket;
use super::actor::{Life, Purpose};
use super::model::CANCELLATIONS;
use super::world::World;
use crate::ids::Held;
use crate::queues::Queues;
use crate::{Broker, ClientId, Peer};

/// Longer than any delay that is meant to pass.
const LONG: Duration = Duration::from_secs(10);

impl World {
    pub fn wind_down(&mut self) {
        for client in self.actors.keys().copied().collect::<Vec<_>>() {
            take_put_ticket(self, client);
            let life = self.actors[&client].life;
            if life == Life::Running {
                self.give_everything_back(client);
            }
            if life != Life::Lingering {
                self.hang_up(client);
            }
            if self.actors.contains_key(&client) {
                self.unmap(client);
            }
        }
        // With a file that small, one queue may have to drain before another can.
        let Broker { objects, .. } = &self.broker.state;
        if (1..objects.budget()).contains(&objects.spill_size()) {
            self.set_spill_size(4 * objects.budget());
        }
        self.free_named_objects();
        self.drain_named_queues();
        for _ in 0..8 {
            self.pass(LONG);
            self.finish_transfers();
            while !self.broker.host.trimming.is_empty() {
                self.finish_trim(0);
            }
        }

        assert_eq!(self.broker.state.scheduler.actor_handles().count(), 0, "actors have leaked");
        let Broker { clients, queues, objects, .. } = &self.broker.state;
        assert_eq!([clients.all().len(), queues.len(), objects.blocks().len()], [0; 3]);
        assert_eq!(objects.refs().table.len(), 0, "references have leaked");
        assert_eq!(
            [objects.used(), objects.usage().live, objects.usage().ahead, objects.warm()],
            [0; 4]
        );
        assert!(
            self.broker.host.spill_file.chunks_exact(4096).flatten().all(|&it| it == 0)
                && objects.spilled_bytes() == 0,
            "the spill file is not empty"
        );
        assert_eq!(self.broker.state.next_deadline(), None, "an idle broker sets no timer");
    }

    /// Gives what has spilled the time to come back.
    fn await_answers(&mut self, client: ClientId) {
        for _ in 0..30 {
            self.finish_transfers();
            if self.actors[&client].unanswered.is_empty()
                || !self.broker.state.objects.awaits_disk()
            {
                return;
            }
            self.pass(Duration::from_millis(100));
        }
    }

    /// Shows that the client and the broker agree on what it has.
    fn give_everything_back(&mut self, client: ClientId) {
        self.turn();
        for request in self.actors[&client].unanswered.keys().copied().collect::<Vec<_>>() {
            self.tell(client, Request::Cancel { request });
        }
        self.turn();
        let actor = self.actor(client);
        assert!(actor.unanswered.is_empty(), "{:?} have no answer", actor.unanswered.keys());
        for hold in mem::take(&mut actor.holds) {
            self.tell(client, Request::Release { handle: hold.block.handle });
        }
        self.ask(client, Purpose::Nothing, Request::Status {});
        self.turn();
        let left = self.broker.state.objects.count_holds(client);
        assert_eq!(left, 0, "{client:?} has a hold that it does not know of");
    }

    /// With every client gone, no task or promise may be left open.
    fn free_named_objects(&mut self) {
        (0..3).for_each(|_| self.pass(LONG));
        assert!(self.broker.state.scheduler.count_tasks() == 0 && self.ledger.is_all_settled());
        let client = self.connect(Peer::default());
        for name in self.broker.state.objects.refs().by_name.clone().keys() {
            self.tell(client, Request::Unname { name });
        }
        if let Some(&id) = self.broker.state.queues.names().get(CANCELLATIONS) {
            self.tell(client, Request::Delete { queue: Held::Queue(id).handle() });
        }
        self.hang_up(client);
    }

    fn drain_named_queues(&mut self) {
        let client = self.connect(Peer::default());
        self.pass(LONG);
        let first = |it: &Queues| it.names().values().chain(it.groups()).next().copied();
        while let Some(id) = first(&self.broker.state.queues) {
            let queue = Held::Queue(id).handle();
            self.ask(client, Purpose::Nothing, Request::Shutdown { queue, immediate: false });
            self.turn();
            while self.model.has_messages_for_consumers(id) {
                let get = Get { queue, count: Some(1000), ..Get::default() };
                self.ask(client, Purpose::Nothing, Request::Get(get));
                self.turn();
                self.await_answers(client);
                // All that was ready may have expired on the disk.
                let is_answered = self.actors[&client].unanswered.is_empty();
                let has_more = self.model.has_messages_for_consumers(id);
                assert!(is_answered || !has_more, "{id:?} does not drain");
            }
            self.ask(client, Purpose::Nothing, Request::Delete { queue });
            self.turn();
        }
        self.hang_up(client);
    }
}
