//! Tasks between three machines. `python/tests/test_bridge.py` has Python's workers.

use brokerd_client::{Client, Encoding, ErrorKind, Ref, Returned, Task, Worker};

use crate::kit::*;

tests! { WithNats:
    tasks_run_on_every_machine_and_a_stored_input_crosses_once,
    a_lost_part_costs_an_attempt_and_the_task_runs_elsewhere,
    what_cannot_cross_stays_local_or_fails_with_the_reason,
}

pub const OFFER: &str = "[[offer]]\ntasks = 'jobs'\n";
pub const USE: &str = "[[use]]\ntasks = 'jobs'\n";
pub const FUNCTION: &str = "jobs.run";

pub fn worker(machine: &Machine) -> Worker {
    machine.client().worker(&[FUNCTION, "jobsite.private"]).unwrap()
}

#[track_caller]
pub fn next_task(worker: &Worker) -> Task {
    worker.next_task_timeout(DEADLINE).unwrap()
}

#[track_caller]
fn await_workers(client: &Client, count: u64) {
    let function = client.function(FUNCTION);
    wait_until(&format!("it has {count} workers"), || function.workers().unwrap() == count);
}

#[track_caller]
fn failure(result: &Ref) -> String {
    result.get_timeout(DEADLINE).unwrap_err().message().into()
}

fn tasks_run_on_every_machine_and_a_stored_input_crosses_once(nats: &Nats) {
    let server = nats.start("max_payload: 64KB");
    let machines = [USE, OFFER, OFFER].map(|route| Machine::start(&[&server], route));
    let (client, workers) = (machines[0].client(), machines.each_ref().map(worker));
    await_workers(&client, 3);
    assert_eq!(client.function("jobsite.private").workers().unwrap(), 1);

    let (run, large) = (client.function(FUNCTION), client.put(item(7, 5 << 20)).unwrap());
    let mut copies = Vec::new();
    for round in 0..2 {
        let inputs = [large.clone(), client.put(item(round, 8)).unwrap(), large.clone()];
        let submit = |number| run.submit_returning(2, item(number, 64), &inputs).unwrap();
        let results: Vec<_> = (0..3).map(submit).collect();
        for task in workers.each_ref().map(next_task) {
            let inputs = task.inputs().iter().map(|input| number(&input.get().unwrap()));
            assert_eq!(inputs.collect::<Vec<_>>(), [7, round, 7]);
            copies.push(task.inputs()[0].handle());
            let value = Returned::Value(item(number(task.arguments()), 1 << 20));
            task.finish_all(&[value, Returned::Failure("it broke".into(), vec![])]).unwrap();
        }
        for (sent, results) in (0..).zip(results) {
            assert_eq!(number(&results[0].get_timeout(DEADLINE).unwrap()), sent);
            mentions(&failure(&results[1]), &["it broke"]);
        }
    }
    assert_eq!(copies[..3], copies[3..]);
    drop(large);
    let there = machines[1].client();
    wait_until("the copy is freed", || there.objects().unwrap().is_empty());

    let results = [(); 3].map(|()| run.submit("long", &[]).unwrap());
    let tasks = workers.each_ref().map(next_task);
    assert!(results.iter().all(|result| result.cancel().unwrap()));
    wait_until("all are cancelled", || tasks.iter().all(Task::is_cancelled));
}

fn a_lost_part_costs_an_attempt_and_the_task_runs_elsewhere(nats: &Nats) {
    let mut server = nats.start("");
    let [mut near, mut a, mut b] = [USE, OFFER, OFFER]
        .map(|route| Machine::start(&[&server], &format!("timeout = 3\n{route}")));
    let (client, mut on_a) = (near.client(), worker(&a));
    await_workers(&client, 1);
    let run = client.function(FUNCTION);
    let once = run.clone().max_attempts(1).submit("once", &[]).unwrap();
    drop(next_task(&on_a));
    assert_eq!(once.get_timeout(DEADLINE).unwrap_err().kind(), ErrorKind::WorkerLost);

    // It takes nothing, and keeps the task from failing for want of a worker while bridges reconnect.
    let idle = worker(&near);
    idle.set_slots(0).unwrap();
    let result = run.max_attempts(9).submit("job", &[]).unwrap();
    let await_cancellation = |task: Task| wait_until("it is cancelled", || task.is_cancelled());
    let task = next_task(&on_a);
    server.restart();
    await_cancellation(task);

    let task = next_task(&on_a);
    near.restart_bridge();
    await_cancellation(task);

    let _task = next_task(&on_a);
    a.restart_daemon();
    on_a = worker(&a);

    let _task = next_task(&on_a);
    let on_b = worker(&b);
    a.bridge.kill();

    // A bridge that is told to stop lets its tasks end.
    let task = next_task(&on_b);
    assert_eq!(task.arguments().attempt(), 5);
    b.bridge.signal(Signal::TERM);
    b.bridge.await_log("stopping");
    task.finish("done").unwrap();
    assert_eq!(&*result.get_timeout(DEADLINE).unwrap(), b"done");
    assert!(b.bridge.terminate().success());
}

fn what_cannot_cross_stays_local_or_fails_with_the_reason(nats: &Nats) {
    let server = nats.start("");
    let [near, far] = [USE, OFFER].map(|route| Machine::start(&[&server], route));
    let (client, there) = (near.client(), far.client());
    let (run, remote) = (client.function(FUNCTION), there.worker(&[FUNCTION]).unwrap());
    await_workers(&client, 1);
    let pickle = || Envelope::new().encoding(Encoding::PICKLE).wrap("code");
    mentions(&failure(&run.submit(pickle(), &[]).unwrap()), &["arguments", "pickle = true"]);
    let input = client.put(pickle()).unwrap();
    mentions(&failure(&run.submit("", &[input]).unwrap()), &["an input", "pickle = true"]);
    let result = run.submit("", &[]).unwrap();
    next_task(&remote).finish(pickle()).unwrap();
    mentions(&failure(&result), &["result", "pickle = true"]);

    let (result, stored) = (run.submit("", &[]).unwrap(), there.put("value").unwrap());
    next_task(&remote).finish(Envelope::new().containing(stored.handle()).wrap("list")).unwrap();
    mentions(&failure(&result), &["result cannot leave", "reference"]);

    let stored = client.put("value").unwrap();
    let nested = || Envelope::new().containing(stored.handle()).wrap("list");
    let result = run.submit("", &[client.put(nested()).unwrap()]).unwrap();
    mentions(&failure(&result), &["cannot go to another", "reference", "start a worker"]);

    // The local worker is busy, so the bridge is given the task.
    let (local, once) = (client.worker(&[FUNCTION, "own"]).unwrap(), run.clone().max_attempts(1));
    let _own = client.function("own").submit("", &[]).unwrap();
    let busy = next_task(&local);
    let result = once.submit(nested(), &[]).unwrap();
    wait_until("the bridge has submitted a copy", || client.tasks().unwrap().len() == 3);
    busy.finish("").unwrap();
    let task = next_task(&local);
    assert_eq!(task.arguments().contained()[0].handle(), stored.handle());
    let other = run.submit("crosses", &[]).unwrap();
    next_task(&remote).finish("there").unwrap();
    task.finish("here").unwrap();
    assert_eq!(&*result.get_timeout(DEADLINE).unwrap(), b"here");
    assert_eq!(&*other.get_timeout(DEADLINE).unwrap(), b"there");
}
