//! Turns each request into a call.

use brokerd_protocol::shared::permit::is_permit;
use brokerd_protocol::{Handle, Request, error};

use super::client::Caller;
use super::durable::Answer;
use super::flow::Outcome;
use super::queue::Part;
use super::waiting::Awaits;
use super::{Broker, ClientId, Host, Result, Time};

impl<H: Host> Broker<H> {
    /// Applies one request, which was made at `now`. Call [`flush`](Self::flush) after the last.
    ///
    /// The request is used up, but only borrowed, since moving one costs as much as a put.
    #[inline(always)]
    pub fn handle(&mut self, client: ClientId, id: u64, request: &mut Request<'_>, now: Time) {
        let caller = Caller { client, id };
        self.state.now = self.state.now.max(now);
        // What a stream consists of needs no answer, so its effects can pile up until the flush.
        let outcome = match *request {
            Request::Put { queue, ref post, ref timeout, ticket: Some(ticket), or_direct }
                if !is_permit(ticket) =>
            {
                self.put_on_credit(caller, queue, post, timeout, ticket, or_direct)
            }
            Request::Ack { claim, as_get } if id == 0 => {
                self.end_claim(client, claim, Outcome::Ack { as_get })
            }
            Request::Release { handle } if id == 0 => self.release_by_handle(client, handle),
            _ => return self.handle_in_turn(caller, request, now),
        };
        self.plan_tidy();
        if let Err(error) = outcome {
            self.reply_failure(caller, &error);
        }
    }

    /// A request that is answered sees all that came before it, and has its effects at once.
    fn handle_in_turn(&mut self, caller: Caller, request: &mut Request<'_>, now: Time) {
        let request = std::mem::replace(request, Request::Status {});
        if caller.id != 0 {
            self.flush(now);
        }
        if let Err(error) = self.apply(caller, request) {
            self.reply_failure(caller, &error);
        }
        self.plan_tidy();
        if caller.id != 0 {
            self.flush(now);
        }
    }

    /// An `Ok` has been answered or parked.
    fn apply(&mut self, caller: Caller, request: Request<'_>) -> Result<()> {
        let client = caller.client;
        self.check_access(client, &request)?;
        let done = |result: Result<()>| result.map(|()| 0);
        let (answer, last_change) = (answer_after_sync(&request), self.state.disk.last);
        let manages_durable = managed_queue(&request).is_some_and(|queue| self.is_durable(queue));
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

            Request::Put { queue, post, timeout, ticket, or_direct } => {
                return self.put(caller, queue, &post, timeout, ticket, or_direct);
            }
            Request::PutMany { queue, posts, timeout, batch, more, ticket } => {
                let (part, permit) =
                    (batch.map(|batch| Part { batch, more }), ticket.filter(|&it| is_permit(it)));
                return self.put_many(caller, queue, &posts, timeout, part, permit);
            }
            Request::Get(get) => return self.get(caller, get),
            Request::Peek { queue, count } => self.peek(caller, queue, count),
            Request::Took { lane } => {
                self.took(Caller { client, id: lane });
                Ok(0)
            }
            Request::CloseDirect { number } => {
                self.leave_direct_ring(client, number);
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
            Request::Release { handle } => done(self.release_by_handle(client, handle)),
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
                done(self.find_unless_inbox(queue).map(|id| self.shut_down(id, immediate)))
            }
            Request::Purge { queue } => {
                self.find_queue_or_topic(queue).map(|id| self.purge_all(id))
            }
            Request::Delete { queue } => {
                done(self.find_queue_or_topic(queue).map(|id| self.delete(id)))
            }
            Request::MakeDurable { queue } => {
                done(self.find_unless_inbox(queue).and_then(|id| self.try_make_durable(id)))
            }

            Request::Call { service, post, terms } => {
                return self.call(caller, service, &post, &terms);
            }
            Request::Pull { call, read, waiting, eager } => {
                self.pull(Caller { client, id: call }, read, waiting, eager);
                Ok(0)
            }
            Request::Forget { call, read } => {
                self.forget_call(Caller { client, id: call }, read);
                Ok(0)
            }
            Request::LoanForCall { size, timeout } => {
                return self.loan_as(caller, vec![size], None, timeout, Awaits::CallMemory);
            }
            Request::Serve { service, sequence_idle, about } => {
                self.serve(client, service, sequence_idle, about)
            }
            Request::Unserve { handler } => done(self.unserve(client, handler)),
            Request::Accept { handler, timeout, count, linger } => {
                return self.accept_requests(caller, handler, timeout, count, linger);
            }
            Request::Respond { call, post, last } => done(self.respond(client, call, &post, last)),
            Request::Reserve { call, bytes } => done(self.reserve(client, call, bytes)),
            Request::End { call } => done(self.end_call(client, call)),
            Request::Fail { call, message, detail } => {
                done(self.fail_call(client, call, message, detail))
            }
            Request::GiveUp { call, begun } => done(self.give_up(client, call, begun)),
            Request::DescribeService { service } => return self.report_service(caller, service),

            Request::Promise { count, spare, timeout } => {
                return self.promise(caller, count, spare, timeout);
            }
            Request::Fulfil { promise, fulfilment } => {
                done(self.fulfil(client, promise, fulfilment))
            }
            Request::Fetch { refs, timeout, task } => {
                return self.fetch(caller, refs, timeout, task);
            }
            Request::Wait { refs, count, timeout, task } => {
                return self.wait(caller, refs, count, timeout, task);
            }
            Request::Name { handle, name, replace } => done(self.name(handle, name, replace)),
            Request::Unname { name } => done(self.unname(name)),
            Request::LookUp { name } => return self.look_up(caller, name),
            Request::DescribeObject { handle } => return self.report_object(caller, handle),
            Request::ListObjects { from, named } => {
                return self.report_objects(caller, from, named);
            }

            Request::Submit { job } => done(self.submit(client, job)),
            Request::CancelTask { result, running } => self.cancel_task(result, running),
            Request::Enlist { functions, pool, slots, cancellations } => {
                return self.enlist(caller, &functions, pool, slots, cancellations);
            }
            Request::Slots { worker, slots } => done(self.set_slots(client, worker, slots)),
            Request::Complete { worker, task, results, run_time } => {
                done(self.complete(client, worker, task, results, run_time))
            }
            Request::Abandon { worker, task } => done(self.abandon(client, worker, task)),
            Request::Retire { worker } => done(self.retire(client, worker)),
            Request::CountWorkers { function } => Ok(self.count_workers(function)),
            Request::DescribeScheduler {} => return self.report_scheduler(caller),
            Request::ListTasks { from } => return self.report_tasks(caller, from),

            Request::Restart {} => {
                self.host.restart(client, caller.id);
                return Ok(());
            }
            Request::IsMember { uid, groups } => Ok(self.host.is_member(uid, groups).into()),
            Request::Size { queue } => self.size(queue),
            Request::Status {} => return self.report_status(caller),
            Request::Describe { queue } => return self.report_queue(caller, queue),
            Request::ListQueues { from } => return self.report_queues(caller, from),
            Request::ListClients { from } => return self.report_clients(caller, from),
        }?;
        // A second purge has nothing to change, but it holds no better than the first.
        match answer.filter(|_| self.state.disk.last > last_change || manages_durable) {
            Some(answer) => self.answer_after_sync(caller, answer(value)),
            None => self.reply_done(caller, value),
        }
        Ok(())
    }
}

/// How to answer a request that has changed a durable queue, if its answer waits for the disk.
fn answer_after_sync(request: &Request<'_>) -> Option<fn(u64) -> Answer> {
    use Request::*;
    match request {
        Ack { .. } => Some(Answer::Done),
        Retry { .. } | Reject { .. } | Finish { .. } => Some(Answer::Changed),
        _ => managed_queue(request).map(|_| Answer::Changed as _),
    }
}

/// The queue that a request changes as a whole.
fn managed_queue(request: &Request<'_>) -> Option<Handle> {
    use Request::*;
    match *request {
        Requeue { queue, .. }
        | MakeDurable { queue }
        | Shutdown { queue, .. }
        | Purge { queue }
        | Delete { queue } => Some(queue),
        _ => None,
    }
}
