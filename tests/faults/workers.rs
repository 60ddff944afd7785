//! Pools of worker processes.

use std::os::unix::process::ExitStatusExt;

use rustix::process::{getpid, kill_process};

use crate::kit::*;

const FATAL_JOB: u32 = 37;

#[test]
#[ignore = "a role for child processes"]
fn fragile_worker() {
    play(|client, _| {
        let (jobs, results) = (client.queue("jobs").unwrap(), client.queue("results").unwrap());
        while let Ok(job) = jobs.claim() {
            if number(&job) == FATAL_JOB {
                kill_process(getpid(), Signal::KILL).unwrap();
            }
            results.put_value(&(number(&job), job.attempt())).unwrap();
            job.ack().unwrap();
        }
    });
}

#[test]
fn the_job_that_kills_its_workers_is_the_only_dead_letter() {
    // A sole worker dies with the jobs that were on offer to it.
    for pool_size in [1, 3] {
        let daemon = Daemon::start();
        let client = daemon.client();
        let (jobs, results) = (client.queue("jobs").unwrap(), client.queue("results").unwrap());
        jobs.put_many((0..100).map(item)).unwrap();
        jobs.shutdown().unwrap();

        let mut pool: Vec<_> = (0..pool_size).map(|_| daemon.cast(fragile_worker)).collect();
        let mut deaths = 0;
        wait_until("every worker has ended cleanly", || {
            pool.retain_mut(|worker| match worker.process.0.try_wait().unwrap() {
                Some(status) if status.success() => false,
                Some(status) => {
                    assert_eq!(status.signal(), Some(libc::SIGKILL));
                    deaths += 1;
                    *worker = daemon.cast(fragile_worker);
                    true
                }
                None => true,
            });
            pool.is_empty()
        });

        let results = results.try_get_many(1000).unwrap();
        let mut done: Vec<(u32, u32)> = results.iter().map(|it| it.value().unwrap()).collect();
        done.sort_unstable();
        assert!(done.into_iter().eq((0..100).filter(|&job| job != FATAL_JOB).map(|job| (job, 1))));
        let letters = client.existing_queue("jobs.dead").unwrap().try_get_many(9).unwrap();
        assert_eq!((deaths, letters.len(), number(&letters[0])), (5, 1, FATAL_JOB));
        assert_eq!(letters[0].header("brokerd-attempts"), Some("5"));
        assert!(!letters[0].header("brokerd-reason").unwrap().is_empty());
    }
}

/// Works on a long job until it is told to stop, and says how many short ones it did.
#[test]
#[ignore = "a role for child processes"]
fn steady_worker() {
    play(|client, mut line| {
        let (jobs, mut short_jobs) = (client.queue("jobs").unwrap(), 0);
        while let Ok(job) = jobs.claim() {
            match &*job {
                b"long" => (line.say("busy"), line.expect("finish")).1,
                b"short" => short_jobs += 1,
                _ => {}
            }
            job.ack().unwrap();
        }
        line.say(short_jobs);
    });
}

#[test]
fn the_free_worker_takes_every_short_job() {
    let daemon = Daemon::start();
    let jobs = daemon.client().queue("jobs").unwrap();
    // The first worker has been alone long enough to be sent the short jobs ahead.
    jobs.put_many([&b"warm-up"[..]; 50].into_iter().chain([&b"long"[..]])).unwrap();
    jobs.put_many([b"short"; 20]).unwrap();
    let mut busy = daemon.cast(steady_worker);
    busy.line.expect("busy");

    let mut free = daemon.cast(steady_worker);
    wait_until("the short jobs are done", || jobs.info().unwrap().totals.done == 70);
    jobs.shutdown().unwrap();
    busy.line.say("finish");
    busy.line.expect("0");
    free.line.expect("20");
}
