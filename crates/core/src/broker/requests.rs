//! Routes each request to its part.

use brokerd_protocol::reports::Page;
use brokerd_protocol::shared::permit::is_permit;
use brokerd_protocol::{Event, Handle, Payload, Request, error};
use serde::Serialize;

use super::access::check_access;
use super::{Broker, Router};
use crate::clients::{Awaits, Source};
use crate::ids::{Caller, ClientId, Held};
use crate::objects::Context;
use crate::queues::{Answer, Outcome, Part, PutTerms};
use crate::scheduler::fulfil;
use crate::time::Time;
use crate::{Host, Result};

impl Broker {
    /// Applies one request, which was made at `now`. Call [`flush`](Self::flush) after the last.
    ///
    /// The request is used up, but only borrowed, since moving one costs as much as a put.
    pub fn handle(
        &mut self,
        host: &mut dyn Host,
        client: ClientId,
        id: u64,
        request: &mut Request<'_>,
        now: Time,
    ) {
        self.clock.advance_to(now);
        let (mut router, caller) = (self.router(host), Caller { client, id });
        let outcome = router
            .apply_to_stream(caller, request)
            .unwrap_or_else(|| router.apply_in_turn(caller, request));
        router.plan_tidy();
        if let Err(error) = outcome {
            router.cx.env.reply_failure(caller, &error);
        }
    }
}

fn report<T: Serialize>(
    cx: &mut Context,
    caller: Caller,
    report: impl FnOnce(&mut Context) -> Result<T>,
) -> Result<()> {
    report(cx).map(|report| cx.env.reply_report(caller, &report))
}

impl Router<'_> {
    /// Applies a put on credit, or an ack or a release with id 0. These make up a steady stream and
    /// need no answer, so their effects can pile up until the flush. `None` for any other request.
    #[inline]
    fn apply_to_stream(
        &mut self,
        caller @ Caller { client, id }: Caller,
        request: &mut Request<'_>,
    ) -> Option<Result<()>> {
        match *request {
            Request::Put { queue, ref post, ref mut ticket, or_direct, .. } => {
                // A put whose ticket is no longer good is a put like any other.
                let ticket = ticket.take_if(|ticket| !is_permit(*ticket))?;
                self.poll_for(client, &post.payload);
                self.queues.put_on_credit(&mut self.cx, caller, queue, post, ticket, or_direct)
            }
            Request::Ack { claim, as_get } if id == 0 => {
                Some(self.queues.end_claim(&mut self.cx, client, claim, Outcome::Ack { as_get }))
            }
            Request::Release { handle } if id == 0 => Some(self.release(client, handle)),
            _ => None,
        }
    }

    /// A request that is answered sees all that came before it, and has its effects at once.
    fn apply_in_turn(&mut self, caller: Caller, request: &mut Request<'_>) -> Result<()> {
        let request = std::mem::replace(request, Request::Status {});
        if caller.id == 0 {
            return self.apply(caller, request);
        }
        self.flush();
        self.apply(caller, request)
            .unwrap_or_else(|error| self.cx.env.reply_failure(caller, &error));
        self.flush();
        Ok(())
    }

    fn release(&mut self, client: ClientId, handle: Handle) -> Result<()> {
        if Held::from_handle(handle)
            .is_some_and(|held| self.cx.objects.release(&self.cx.env, client, held))
        {
            return Ok(());
        }
        self.poll_for_handle(client, handle);
        self.cx.objects.release_by_handle(&self.cx.env, client, handle)
    }

    /// A client may name a block that it has taken with a ticket, of which the broker has not heard.
    #[inline]
    fn poll_for(&mut self, client: ClientId, payload: &Payload<'_>) {
        if let Payload::Block(block) = payload {
            self.poll_for_block(client, block.handle);
        }
    }

    fn poll_for_block(&mut self, client: ClientId, handle: Handle) {
        if self.cx.objects.block_held_by(client, handle).is_none() {
            self.poll_for_handle(client, handle);
        }
    }

    fn poll_for_handle(&mut self, client: ClientId, handle: Handle) {
        self.poll_client(client);
        if Held::from_handle(handle).is_some_and(|it| !self.cx.objects.is_held_by(client, it)) {
            // It may be a block of a direct ring.
            self.queues.close_rings_of(&mut self.cx, client);
        }
    }

    fn poll_for_blocks_in(&mut self, client: ClientId, request: &Request<'_>) {
        use Request::*;
        match request {
            Put { post, .. } | Call { post, .. } | Respond { post, .. } => {
                self.poll_for(client, &post.payload)
            }
            PutMany { posts, .. } => posts.iter().for_each(|it| self.poll_for(client, &it.payload)),
            Fulfil { fulfilment, .. } => self.poll_for(client, &fulfilment.value.payload),
            Submit { job } => self.poll_for(client, &job.arguments.payload),
            Complete { results, .. } => {
                results.iter().for_each(|it| self.poll_for(client, &it.value.payload))
            }
            Seal { handle, .. } | Write { handle, .. } | Read { handle, .. } => {
                self.poll_for_block(client, *handle)
            }
            _ => {}
        }
    }

    /// On `Ok` the request has been answered or parked. An error is for the caller to send.
    pub(super) fn apply(&mut self, caller: Caller, request: Request<'_>) -> Result<()> {
        use Request::*;
        let client = caller.client;
        check_access(self.cx.env.clients, self.queues, client, &request)?;
        self.poll_for_blocks_in(client, &request);
        let (answer, last_change) = (answer_after_sync(&request), self.queues.last_change());
        let manages_durable = managed_queue(&request).is_some_and(|it| self.queues.is_durable(it));
        let (Self { cx, queues, calls, scheduler, .. }, done) =
            (&mut *self, |result: Result<()>| result.map(|()| 0));
        let value = match request {
            Hello(_) => Err(error!(Protocol, "this connection has already said hello")),

            Open { name, settings, existing } => {
                return queues.open(cx, caller, name, &settings, existing);
            }
            Topic { name, history } => {
                return queues
                    .open_topic(cx, client, name, history)
                    .map(|id| queues.reply_opened(cx, caller, id));
            }
            Subscribe { topic, group, settings } => {
                return queues.subscribe(cx, caller, topic, group, &settings);
            }
            DeadLetters { queue } => {
                return queues
                    .open_dead_letters(cx, client, queue)
                    .map(|id| queues.reply_opened(cx, caller, id));
            }
            Put { queue, post, timeout, ticket: permit, or_direct } => {
                return queues.put(
                    cx,
                    caller,
                    queue,
                    &[post],
                    PutTerms { timeout, permit, or_direct, ..PutTerms::default() },
                );
            }
            PutMany { queue, posts, timeout, batch, more, ticket } => {
                let (part, permit) =
                    (batch.map(|batch| Part { batch, more }), ticket.filter(|&it| is_permit(it)));
                return queues.put(
                    cx,
                    caller,
                    queue,
                    &posts,
                    PutTerms { timeout, permit, or_direct: false, is_batch: true, part },
                );
            }
            Get(get) => return queues.get(cx, caller, get),
            Peek { queue, count, which } => return queues.peek(cx, caller, queue, count, which),
            Took { lane } => {
                if let Some(&Source::Queue(id)) = cx.env.clients[client].lanes.get(&lane) {
                    queues.recheck(id);
                }
                Ok(0)
            }
            CloseDirect { number } => {
                queues.leave_ring(cx, client, number);
                Ok(0)
            }
            Moved { place } => {
                queues.note_move(client, place);
                Ok(0)
            }
            Crowded { place, shelf } => {
                queues.relieve_ring(cx, client, place, shelf);
                Ok(0)
            }
            Threads { count } => {
                cx.env.clients.set_threads(client, count);
                Ok(0)
            }
            Cancel { request: id } => {
                self.cancel(Caller { client, id });
                Ok(0)
            }
            Ack { claim, as_get } => {
                done(queues.end_claim(cx, client, claim, Outcome::Ack { as_get }))
            }
            Retry { claim, delay, reason } => {
                done(queues.end_claim(cx, client, claim, Outcome::Retry { delay, reason }))
            }
            Reject { claim, reason } => {
                done(queues.end_claim(cx, client, claim, Outcome::Reject(reason)))
            }
            ReleaseClaim { claim } => done(queues.end_claim(cx, client, claim, Outcome::Release)),
            Extend { claim, deadline } => done(queues.extend_claim(cx, client, claim, deadline)),
            Requeue { queue, count } => return queues.requeue(cx, caller, queue, count),
            Join { queue, timeout, tasks } => {
                return queues.join(cx, caller, queue, timeout, tasks);
            }
            TaskDone { queue } => done(queues.task_done(cx, queue)),
            Register { queue } => queues.register(cx, client, queue),
            Finish { producer, failure } => {
                done(queues.finish_producer(cx, client, producer, failure))
            }
            EndEpoch { queue, producer, timeout } => {
                return queues.end_epoch(cx, caller, queue, producer, timeout);
            }
            Shutdown { queue, immediate } => done(
                queues
                    .find_managed(queue)
                    .map(|id| queues.shut_down_for(cx, client, id, immediate)),
            ),
            Reopen { queue } => done(queues.reopen(cx, queue)),
            Purge { queue } => {
                queues.find_unless_inbox(queue).map(|id| queues.purge_for(cx, client, id, "purged"))
            }
            Delete { queue } => {
                done(queues.find_unless_inbox(queue).map(|id| queues.delete_for(cx, client, id)))
            }
            Update { queue, settings } => return queues.update(cx, caller, queue, &settings),
            Copy { queues: sources } => return queues.copy(cx, caller, &sources),
            ReadCopy { copy, count } => return queues.ask_for_copies(cx, caller, copy, count),
            Draft { settings } => return queues.create_draft(cx, caller, &settings),
            Install { drafts, replace } => return queues.install(cx, caller, &drafts, replace),
            Size { queue } => queues.size_of(cx, queue),
            Describe { queue } => return report(cx, caller, |cx| queues.describe(cx, queue)),
            ListQueues { from } => return report(cx, caller, |cx| Ok(queues.list(cx, from))),

            Loan { sizes, queue, timeout } => {
                return self.loan(caller, sizes, queue, timeout, Awaits::Memory);
            }
            LoanForCall { size, timeout } => {
                return self.loan(caller, vec![size], None, timeout, Awaits::CallMemory);
            }
            Seal { handle, len } => done(cx.objects.seal(client, handle, len)),
            Write { handle, offset, bytes } => {
                let extent = cx.objects.writable(client, handle, offset, bytes.len() as u64);
                done(extent.map(|extent| cx.env.host.write_arena(extent.start, bytes)))
            }
            // A client with rings outlives a crash of the daemon. The replay would then answer it
            // with what the block holds by that time, which may be other bytes.
            Read { .. } if cx.env.clients[client].peer.rings => {
                Err(error!(Invalid, "`read` is not for rings; use your mapping of the arena"))
            }
            Read { handle, offset, len } => {
                let bytes =
                    cx.env.host.read_arena(cx.objects.readable(client, handle, offset, len)?);
                cx.env.reply(caller, &Event::Data { bytes: &bytes });
                return Ok(());
            }
            Hold { handle } => return self.hold(caller, handle),
            Release { handle } => done(self.release(client, handle)),
            Pin { client: number } => done(self.pin(client, number)),
            Promise { count, spare, timeout } => {
                return self.promise(caller, count.into(), spare, timeout);
            }
            Name { handle, name, replace } => done(cx.objects.name(handle, name, replace)),
            Unname { name } => done(cx.objects.unname(name)).inspect(|_| {
                cx.env.log_deed(client, format_args!("deleted the name of object {name:?}"));
            }),
            LookUp { name } => {
                return cx
                    .objects
                    .look_up(name)
                    .map(|id| cx.objects.reply_ref(&mut cx.env, caller, id));
            }

            Call { service, post, terms } => {
                let request = cx.objects.receive(&cx.env, client, &post)?.message;
                cx.objects.keep_resident(&request);
                queues
                    .check_quota(cx, client, request.cost())
                    .inspect_err(|_| cx.objects.drop_holds_of(&request))?;
                return calls.call(cx, caller, service, request, &terms);
            }
            Pull { call: id, read, waiting, eager } => {
                calls.pull(cx, Caller { client, id }, read, waiting, eager);
                Ok(0)
            }
            Forget { call: id, read } => {
                calls.forget(cx, Caller { client, id }, read);
                Ok(0)
            }
            Serve { service, sequence_idle, about, loading } => {
                calls.serve(cx.objects, client, service, sequence_idle, about, loading)
            }
            Unserve { handler, grace } => done(calls.unserve(cx, client, handler, grace)),
            Accept { handler, timeout, count, linger } => {
                return calls.accept(cx, caller, handler, timeout, count, linger);
            }
            Respond { call, post, last } => done(calls.respond(cx, client, call, &post, last)),
            Reserve { call, bytes } => done(calls.reserve(cx, client, call, bytes)),
            End { call } => done(calls.end_call(cx, client, call)),
            Fail { call, message, detail } => {
                done(calls.fail_call(cx, client, call, message, detail))
            }
            GiveUp { call, begun } => done(calls.give_up(cx, client, call, begun)),
            DescribeService { service } => {
                return report(cx, caller, |cx| calls.describe(cx, service));
            }

            Fulfil { promise, fulfilment } => done(fulfil(cx, queues, client, promise, fulfilment)),
            Fetch { refs, timeout, task } => {
                return scheduler.fetch(cx, caller, refs, timeout, task);
            }
            Wait { refs, count, timeout, task } => {
                return scheduler.wait(cx, caller, refs, count, timeout, task);
            }
            Submit { job } => done(scheduler.submit(cx, queues, client, job)),
            CancelTask { result, running, force } => {
                scheduler.cancel_task(cx, queues, result, [running, force])
            }
            Enlist { functions, pool, slots, cancellations, actor } => {
                let served = match actor {
                    Some(actor) => vec![scheduler.queue_of_starting(actor)?],
                    None => scheduler.queues_for(cx.objects, &functions, pool)?,
                };
                let inbox = scheduler.enlist(cx, queues, client, served, slots, cancellations);
                return inbox.map(|inbox| queues.reply_opened(cx, caller, inbox));
            }
            Slots { worker, slots } => done(scheduler.set_slots(cx, queues, client, worker, slots)),
            Complete { worker, task, results, run_time } => {
                done(scheduler.complete(cx, queues, client, [worker, task], results, run_time))
            }
            Abandon { worker, task } => done(scheduler.abandon(cx, queues, client, [worker, task])),
            Retire { worker } => done(scheduler.retire(cx, queues, client, worker)),
            Provide { pool, resources, gpus } => {
                done(scheduler.provide(cx.objects, pool, &resources, &gpus))
            }
            CreateActor { spec } => {
                let id = scheduler.create_actor(cx, queues, client, &spec);
                return id.map(|id| cx.objects.reply_ref(&mut cx.env, caller, id));
            }
            LookUpActor { name } => {
                let id = scheduler.look_up_actor(cx.objects, name);
                return id.map(|id| cx.objects.reply_ref(&mut cx.env, caller, id));
            }
            KillActor { actor, restart } => {
                done(scheduler.kill_actor(cx, queues, client, actor, restart))
            }
            ActorExited { actor, how } => {
                done(scheduler.actor_exited(cx, queues, client, actor, how))
            }
            CountWorkers { function } => Ok(scheduler.count_workers(function)),
            DescribeScheduler {} => {
                return report(cx, caller, |cx| Ok(scheduler.describe(cx, queues)));
            }
            ListTasks { from } => {
                return report(cx, caller, |cx| Ok(scheduler.list(cx, queues, from)));
            }
            DescribeObject { handle } => {
                let id = cx.objects.find_ref(handle)?;
                return report(cx, caller, |cx| Ok(scheduler.describe_object(cx, queues, id)));
            }
            ListObjects { from, named } => {
                let (ids, next) = cx.objects.page_of_refs(from, named);
                let rows =
                    ids.into_iter().map(|id| scheduler.describe_object(cx, queues, id)).collect();
                return report(cx, caller, |_| Ok(Page { rows, next }));
            }

            Restart {} => {
                cx.env.host.restart(client, caller.id);
                return Ok(());
            }
            IsMember { uid, groups } => Ok(cx.env.host.is_member(uid, groups).into()),
            Status {} => {
                let status = self.status();
                return report(&mut self.cx, caller, |_| Ok(status));
            }
            ListClients { from } => {
                let page = self.list_clients(from);
                return report(&mut self.cx, caller, |_| Ok(page));
            }
        }?;
        // A request that manages a durable queue waits for the disk even if it changed nothing: a
        // second purge must not report success while the first is still unsynced.
        match answer.filter(|_| self.queues.last_change() > last_change || manages_durable) {
            Some(answer) => self.queues.answer_after_sync(&mut self.cx, caller, answer(value)),
            None => self.cx.env.reply_done(caller, value),
        }
        Ok(())
    }

    fn hold(&mut self, caller: Caller, handle: Handle) -> Result<()> {
        let Context { env, objects } = &mut self.cx;
        match objects.find_public(handle)? {
            Held::Queue(id) => self.queues.reply_opened(&mut self.cx, caller, id),
            Held::Ref(id) => objects.reply_ref(env, caller, id),
            Held::Block(id) => {
                objects.give(env, caller.client, Held::Block(id));
                env.reply(caller, &Event::Blocks { blocks: vec![objects.block(id)] });
            }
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
        Shutdown { queue, .. } | Reopen { queue } | Purge { queue } | Delete { queue } => {
            Some(queue)
        }
        _ => None,
    }
}
