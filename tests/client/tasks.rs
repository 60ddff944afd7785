//! Tasks and workers.

use std::pin::pin;
use std::sync::{Arc, RwLock};

use brokerd_client::{Ref, Returned, Task, Worker, WorkerOptions};

use crate::kit::*;

on_both_transports! {
    a_task_runs_once_its_inputs_are_ready,
    a_graph_of_tasks_runs_on_several_workers,
    results_can_be_several_and_aliases,
    a_failure_passes_on_to_dependents,
    a_lost_worker_s_task_is_retried_and_then_fails,
    a_task_can_be_cancelled_at_each_stage,
    a_task_that_waits_for_itself_fails,
    a_running_task_sees_its_cancellation,
    running_tasks_that_wait_for_each_other_fail,
    a_worker_s_queue_is_the_daemon_s_to_fill_and_end,
    a_pool_takes_any_function_until_it_ends,
    a_refused_task_fails_its_result,
    what_was_sent_ahead_does_not_wait_behind_a_slow_task,
    the_last_attempt_owns_its_arguments,
    a_worker_with_another_slot_gets_its_own_subtask_first,
}

fn add(task: Task) {
    let inputs = task.inputs().iter().map(|input| value(input));
    let sum = task.arguments().value::<i64>().unwrap() + inputs.sum::<i64>();
    task.finish_value(&sum).unwrap();
}

#[track_caller]
fn value(reference: &Ref) -> i64 {
    reference.get_timeout(DEADLINE).unwrap().value().unwrap()
}

#[track_caller]
fn next(worker: &Worker) -> Task {
    worker.next_task_timeout(DEADLINE).unwrap()
}

/// Runs `scenario` while two threads work on the function `f`.
fn with_workers(daemon: &Daemon, handler: fn(Task), scenario: impl FnOnce()) {
    // A result can be read before its worker hears that it arrived, so closing waits for handlers.
    let handling = Arc::new(RwLock::new(()));
    let clients = [daemon.client(), daemon.client()];
    let threads = clients.each_ref().map(|client| {
        let (worker, handling) = (client.worker(&["f"]).unwrap(), Arc::clone(&handling));
        thread::spawn(move || {
            while let Ok(task) = worker.next_task() {
                let _handling = handling.read().unwrap();
                handler(task);
            }
        })
    });
    scenario();
    drop(handling.write().unwrap());
    clients.iter().for_each(Client::close);
    threads.into_iter().for_each(|thread| thread.join().unwrap());
}

fn a_task_runs_once_its_inputs_are_ready(daemon: &Daemon) {
    let (client, worker) = (daemon.client(), daemon.client().worker(&["f"]).unwrap());
    let (ready, promise) = (client.put_value(&10).unwrap(), client.promise().unwrap());
    let sum = client
        .function("f")
        .submit_value(&1, &[ready, promise.reference(), promise.reference()])
        .unwrap();
    fails(Empty, worker.next_task_timeout(BRIEF));
    let listed = client.tasks().unwrap().remove(0);
    assert_eq!((&*listed.function, &*listed.state), ("f", "waiting"));
    assert_eq!(listed.waits_for, [promise.reference().handle(); 2]);

    promise.fulfil(Envelope::new().wrap_value(&100).unwrap()).unwrap();
    let task = next(&worker);
    assert_eq!((task.function(), task.handle()), ("f", sum.handle()));
    let info = client.scheduler_info().unwrap();
    assert_eq!((info.waiting, info.queued, info.running, info.workers.len()), (0, 0, 1, 1));
    assert_eq!((&*info.functions[0].name, info.functions[0].workers), ("f", 1));
    add(task);
    assert_eq!(value(&sum), 211);
    assert_eq!(client.scheduler_info().unwrap().totals.finished, 1);
}

fn a_graph_of_tasks_runs_on_several_workers(daemon: &Daemon) {
    with_workers(daemon, add, || {
        let f = daemon.client().function("f");
        let mut level: Vec<Ref> = (0..1024).map(|it| f.submit_value(&it, &[]).unwrap()).collect();
        while level.len() > 1 {
            level = level.chunks(2).map(|pair| f.submit_value(&0, pair).unwrap()).collect();
        }
        assert_eq!(value(&level[0]), 1023 * 512);
    });
}

fn results_can_be_several_and_aliases(daemon: &Daemon) {
    let (client, other) = (daemon.client(), daemon.client());
    let worker = other.worker(&["split", "f"]).unwrap();
    let results = client.function("split").submit_returning(3, item(4), &[]).unwrap();
    let task = next(&worker);
    assert_eq!((task.returns(), number(task.arguments())), (3, 4));
    let later = Returned::Alias(other.function("f").submit_value(&7, &[]).unwrap());
    task.finish_all(&[Returned::Value(item(9)), later, Returned::Failure("no".into(), vec![])])
        .unwrap();
    assert_eq!(number(results[0].get().unwrap()), 9);
    fails(TaskFailed, results[2].get());
    fails(TimedOut, results[1].try_get());
    add(next(&worker));
    assert_eq!(value(&results[1]), 7);

    let short = client.function("split").submit_returning(2, b"", &[]).unwrap();
    next(&worker).finish(item(4)).unwrap();
    fails(Invalid, short[1].get());
}

fn a_failure_passes_on_to_dependents(daemon: &Daemon) {
    let (client, worker) = (daemon.client(), daemon.client().worker(&["f"]).unwrap());
    let (f, never) = (client.function("f"), client.promise().unwrap());
    let mut last = f.submit(b"", &[]).unwrap();
    for _ in 0..2000 {
        last = f.submit(b"", &[never.reference(), last]).unwrap();
    }
    next(&worker).fail("division by zero").unwrap();
    assert_eq!(last.get().unwrap_err().message(), "division by zero");
    fails(TaskFailed, f.submit(b"", &[last]).unwrap().get());
    assert_eq!(client.scheduler_info().unwrap().totals.failed, 2002);
}

#[test]
#[ignore = "a role"]
fn hang_in_a_task() {
    play(|client, mut line| {
        let task = client.worker(&["f"]).unwrap().next_task().unwrap();
        line.say(format!("{} {}", number(task.arguments()), task.arguments().attempt()));
        line.hear();
    });
}

fn a_lost_worker_s_task_is_retried_and_then_fails(daemon: &Daemon) {
    let f = daemon.client().function("f");
    let _keeps_the_function =
        daemon.client().worker_with(&WorkerOptions::new().function("f").slots(0));
    let (doomed, innocent) = (f.submit(item(4), &[]).unwrap(), f.submit(item(1), &[]).unwrap());
    for attempt in 1..=3 {
        daemon.cast(hang_in_a_task).line.expect(&format!("4 {attempt}"));
    }
    fails(WorkerLost, doomed.get());
    let worker = daemon.client().worker(&["f"]).unwrap();
    assert_eq!(next(&worker).arguments().attempt(), 1);
    let task = next(&worker);
    assert_eq!(task.arguments().attempt(), 2);
    task.finish(item(2)).unwrap();
    assert_eq!(number(innocent.get().unwrap()), 2);
}

fn a_task_can_be_cancelled_at_each_stage(daemon: &Daemon) {
    let (client, other) = (daemon.client(), daemon.client());
    let notices = other.anonymous_queue(&Settings::new()).unwrap();
    let worker =
        other.worker_with(&WorkerOptions::new().function("f").cancellations(&notices)).unwrap();
    let f = client.function("f");
    let [assigned, running, queued] = [(); 3].map(|()| f.submit(item(4), &[]).unwrap());
    let [waiting, dependent] =
        [(); 2].map(|()| f.submit(b"", std::slice::from_ref(&running)).unwrap());
    for reference in [&assigned, &queued, &waiting] {
        assert!(reference.cancel_if_pending().unwrap());
        fails(Cancelled, reference.try_get());
    }
    let task = next(&worker);
    assert_eq!(task.handle(), running.handle());
    assert!(!running.cancel_if_pending().unwrap());
    assert!(running.cancel().unwrap() && !running.cancel().unwrap());
    fails(Cancelled, dependent.try_get());
    assert_eq!(*notices.get().unwrap(), *running.handle().to_string().as_bytes());
    task.finish(item(4)).unwrap();
    fails(Cancelled, running.try_get());
    fails(Empty, worker.try_next_task());
    assert!(client.tasks().unwrap().is_empty());
}

fn a_task_that_waits_for_itself_fails(daemon: &Daemon) {
    let client = daemon.client();
    let (f, promise) = (client.function("f"), client.promise().unwrap());
    let mut last = promise.reference();
    for _ in 0..100 {
        last = f.submit(b"", &[last]).unwrap();
    }
    promise.alias(&last).unwrap();
    assert!(last.get_timeout(DEADLINE).unwrap_err().message().contains("cycle"));
    assert!(client.tasks().unwrap().is_empty());
}

fn a_running_task_sees_its_cancellation(daemon: &Daemon) {
    let (client, other) = (daemon.client(), daemon.client());
    let (worker, never) = (other.worker(&["f"]).unwrap(), other.promise().unwrap());
    let result = client.function("f").submit(b"", &[]).unwrap();
    let task = next(&worker);
    let (context, never) = (task.context(), never.reference());
    assert!(!task.is_cancelled());
    let (mut waiting, mut cancelled) =
        (pin!(context.get_async(&never, None)), pin!(context.cancelled()));
    assert!(other.block_on_timeout(waiting.as_mut(), BRIEF).is_none());
    assert!(other.block_on_timeout(cancelled.as_mut(), BRIEF).is_none());
    assert!(result.cancel().unwrap());
    drop(result);
    fails(Cancelled, other.block_on_timeout(waiting, DEADLINE).unwrap());
    other.block_on_timeout(cancelled, DEADLINE).unwrap().unwrap();
    assert!(task.is_cancelled());
    fails(Cancelled, context.get(&never));
}

fn running_tasks_that_wait_for_each_other_fail(daemon: &Daemon) {
    let client = daemon.client();
    let worker = client.worker_with(&WorkerOptions::new().function("f").slots(2)).unwrap();
    let results = [(); 2].map(|()| client.function("f").submit(b"", &[]).unwrap());
    thread::scope(|scope| {
        for other in results.iter().rev() {
            let task = next(&worker);
            fails(TimedOut, task.context().get_timeout(other, BRIEF));
            scope.spawn(|| {
                let error = task.context().get(other).unwrap_err();
                task.fail(error.message()).unwrap();
            });
        }
    });
    assert!(results.iter().all(|it| it.get().unwrap_err().message().contains("cycle")));
}

fn a_worker_s_queue_is_the_daemon_s_to_fill_and_end(daemon: &Daemon) {
    let client = daemon.client();
    let worker = client.worker(&["f"]).unwrap();
    let result = client.function("f").submit_value(&1, &[]).unwrap();
    let inbox = client.queue_by_handle(client.queues().unwrap()[0].handle).unwrap();
    fails(Invalid, inbox.put(b"no task"));
    fails(Invalid, inbox.producer());
    fails(Invalid, inbox.end_epoch());
    fails(Invalid, client.worker_with(&WorkerOptions::new().function("g").cancellations(&inbox)));
    fails(Invalid, inbox.purge());
    fails(Invalid, inbox.shutdown());
    fails(Invalid, inbox.delete());
    add(next(&worker));
    assert_eq!(value(&result), 1);
}

#[test]
fn a_pool_forgets_the_functions_that_it_has_run() {
    let daemon = Daemon::with_arena("1MiB");
    let client = daemon.client();
    let worker = client.worker_with(&WorkerOptions::new().pool("p")).unwrap();
    for number in 0..400 {
        let result = client.function(&format!("f{number}")).pool("p").submit_value(&number, &[]);
        add(next(&worker));
        assert_eq!(value(&result.unwrap()), number);
    }
    assert!(client.scheduler_info().unwrap().functions.len() <= 64);
}

fn a_pool_takes_any_function_until_it_ends(daemon: &Daemon) {
    let (client, options) = (daemon.client(), WorkerOptions::new().pool("p"));
    let owner = client.worker_with(&options.clone().slots(0)).unwrap();
    let code = client.put(item(4)).unwrap();
    let f = client.function("anything").pool("p").code(code);
    let (first, second) = (f.submit_value(&5, &[]).unwrap(), f.submit(b"", &[]).unwrap());
    let worker = daemon.client().worker_with(&options).unwrap();
    let task = next(&worker);
    assert_eq!(number(client.reference(task.code().unwrap()).unwrap().get().unwrap()), 4);
    add(task);
    assert_eq!(value(&first), 5);
    drop((worker, owner));
    fails(WorkerLost, second.get());
    drop((first, second));
    assert_eq!(client.status().unwrap().arena.live_bytes, 0, "code is not among the live bytes");
}

fn a_refused_task_fails_its_result(daemon: &Daemon) {
    let client = daemon.client();
    fails(Invalid, client.function("").submit(item(4), &[]).unwrap().get());
    fails(Invalid, client.function("f").max_attempts(0).submit(b"", &[]).unwrap().get());
    let used_up = client.function("f").only_attempt(3).max_attempts(2);
    fails(Invalid, used_up.submit(b"", &[]).unwrap().get());
    let stale = client.put(b"").unwrap().handle();
    let arguments = Envelope::new().containing(stale).wrap(item(4));
    fails(Stale, client.function("f").submit(arguments, &[]).unwrap().get());
    fails(Invalid, client.function("f").submit_returning(0, b"", &[]));
    fails(Invalid, client.worker(&[]));
}

fn what_was_sent_ahead_does_not_wait_behind_a_slow_task(daemon: &Daemon) {
    let (client, slow) = (daemon.client(), daemon.client().worker(&["f"]).unwrap());
    let f = client.function("f").max_attempts(1);
    let results: Vec<Ref> = (0..300).map(|it| f.submit(item(it), &[]).unwrap()).collect();
    let echo = |task: Task| {
        let payload = task.arguments().to_vec();
        task.finish(payload).unwrap();
    };
    (0..200).for_each(|_| echo(next(&slow)));
    let stuck = next(&slow);
    let quick = daemon.client().worker(&["f"]).unwrap();
    (0..99).for_each(|_| echo(next(&quick)));
    echo(stuck);
    assert_eq!(numbers(client.get_many(&results).unwrap()), range(0..300));
}

fn the_last_attempt_owns_its_arguments(daemon: &Daemon) {
    let client = daemon.client();
    let worker = client.worker(&["f"]).unwrap();
    let _result = client.function("f").max_attempts(2).submit(item(4), &[]).unwrap();
    for is_last in [false, true] {
        let (mut arguments, _, duty) = next(&worker).into_parts();
        assert_eq!(number(&arguments), 4);
        arguments.make_mut().fill(0);
        // Without rings a get is a claim first, which keeps the payload shared.
        assert!(arguments.is_in_arena() == is_last || daemon.socket_only);
        drop((arguments, duty));
    }
}

fn a_worker_with_another_slot_gets_its_own_subtask_first(daemon: &Daemon) {
    let (client, other) = (daemon.client(), daemon.client());
    let worker = other.worker(&["f"]).unwrap();
    let _results = [1, 2].map(|it| client.function("f").submit_value(&it, &[]).unwrap());
    let _parent = next(&worker);
    let child = other.function("f").submit_value(&3, &[]).unwrap();
    fails(Empty, worker.try_next_task());
    worker.set_slots(2).unwrap();
    add(next(&worker));
    assert_eq!(value(&child), 3);
}

#[test]
fn a_function_that_no_worker_has_is_reported() {
    run(false, |daemon| {
        let result = daemon.client().function("missing").submit(item(4), &[]).unwrap();
        assert!(result.try_get().unwrap_err().message().contains("no worker"));
        let error = result.get_timeout(DEADLINE).unwrap_err();
        assert!(error.kind() == NotFound && error.message().contains("missing"), "{error}");
    });
}

#[test]
fn arguments_leave_room_for_results() {
    let daemon = Daemon::without_spilling("8MiB");
    let client = daemon.client();
    client.set_threads(2);
    let worker = daemon.client().worker(&["f"]).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            (0..40).for_each(|_| drop(client.function("f").submit(vec![1; 500_000], &[]).unwrap()))
        });
        wait_until("the submitter waits", || client.status().unwrap().arena.waiting == 1);
        (0..40).for_each(|_| next(&worker).finish(vec![2; 1_000_000]).unwrap());
    });
    daemon.assert_drains();
}
