//! Turns each request into a call.

use brokerd_protocol::{Request, error};

use super::client::Caller;
use super::flow::Outcome;
use super::{Broker, ClientId, Host, Result, Time};

impl<H: Host> Broker<H> {
    /// Applies one request, which was made at `now`. Call [`flush`](Self::flush) after the last.
    pub fn handle(&mut self, client: ClientId, id: u64, request: Request<'_>, now: Time) {
        // What a stream consists of needs no answer, so its effects can pile up until the flush.
        let is_streamed = id == 0 || matches!(request, Request::Put { ticket: Some(_), .. });
        if is_streamed {
            self.state.now = self.state.now.max(now);
        } else {
            self.flush(now);
        }
        let caller = Caller { client, id };
        if let Err(error) = self.apply(caller, request) {
            self.reply_failure(caller, &error);
        }
        self.plan_tidy();
        if !is_streamed {
            self.flush(now);
        }
    }

    /// An `Ok` has been answered or parked.
    #[inline]
    fn apply(&mut self, caller: Caller, request: Request<'_>) -> Result<()> {
        let client = caller.client;
        let done = |result: Result<()>| result.map(|()| 0);
        let value = match request {
            Request::Hello(_) => Err(error!(Protocol, "this connection has already said hello")),

            Request::Open { name, settings, existing } => {
                return self.open(caller, name, &settings, existing);
            }
            Request::Topic { name } => return self.open_topic(caller, name),
            Request::Subscribe { topic, group, settings } => {
                return self.subscribe(caller, topic, group, &settings);
            }
            Request::DeadLetters { queue } => return self.open_dead_letters(caller, queue),

            Request::Put { queue, post, timeout, ticket } => {
                return self.put(caller, queue, post, timeout, ticket);
            }
            Request::PutMany { queue, posts, timeout } => {
                return self.put_many(caller, queue, &posts, timeout);
            }
            Request::Get(get) => return self.get(caller, get),
            Request::Peek { queue, count } => self.peek(caller, queue, count),
            Request::Took { lane } => {
                self.took(Caller { client, id: lane });
                Ok(0)
            }
            Request::Cancel { request } => {
                self.cancel(Caller { client, id: request });
                Ok(0)
            }

            Request::Ack { claim, as_get } => {
                done(self.end_claim(client, claim, Outcome::Ack { as_get }))
            }
            Request::Retry { claim, delay, reason } => {
                done(self.end_claim(client, claim, Outcome::Retry { delay, reason }))
            }
            Request::Reject { claim, reason } => {
                done(self.end_claim(client, claim, Outcome::Reject(reason)))
            }
            Request::ReleaseClaim { claim } => {
                done(self.end_claim(client, claim, Outcome::Release))
            }
            Request::Extend { claim, deadline } => done(self.extend_claim(client, claim, deadline)),
            Request::Requeue { queue, count } => self.requeue(queue, count),

            Request::Loan { sizes, queue, timeout } => {
                return self.loan(caller, sizes, queue, timeout);
            }
            Request::Seal { handle, len } => done(self.seal(client, handle, len)),
            Request::Write { handle, offset, bytes } => {
                done(self.write(client, handle, offset, bytes))
            }
            Request::Read { handle, offset, len } => return self.read(caller, handle, offset, len),
            Request::Hold { handle } => return self.hold_by_handle(caller, handle),
            Request::Release { handle } => {
                done(self.held_by(client, handle).map(|held| self.release(client, held)))
            }
            Request::Pin { client: number } => done(self.pin(client, number)),

            Request::Join { queue, timeout, tasks } => {
                return self.join(caller, queue, timeout, tasks);
            }
            Request::TaskDone { queue } => done(self.task_done(queue)),
            Request::Register { queue } => self.register(client, queue),
            Request::Finish { producer, failure } => {
                done(self.finish_producer(client, producer, failure))
            }
            Request::EndEpoch { queue, producer, timeout } => {
                return self.end_epoch(caller, queue, producer, timeout);
            }
            Request::Shutdown { queue, immediate } => {
                done(self.find_queue(queue).map(|id| self.shut_down(id, immediate)))
            }
            Request::Purge { queue } => self.find_queue(queue).map(|id| self.purge(id)),
            Request::Delete { queue } => done(self.find_queue(queue).map(|id| self.delete(id))),

            Request::Size { queue } => self.size(queue),
            Request::Status {} => return self.report_status(caller),
            Request::Describe { queue } => return self.report_queue(caller, queue),
            Request::ListQueues { from } => return self.report_queues(caller, from),
            Request::ListClients { from } => return self.report_clients(caller, from),
        }?;
        self.reply_done(caller, value);
        Ok(())
    }
}
