//! A process of a benchmark that uses brokerd: as a transport, or to measure its daemon.

mod backlog;
mod calls;

use std::thread;
use std::time::Duration;

use bench_common::{Job, Kind, Result, Role, Transport, payload, play, report, rest};
use brokerd_client::{Batch, Client, ErrorKind, Message, Queue, Settings};
use rustix::time::{ClockId, clock_gettime};
use serde_json::json;

const TOPIC: &str = "frames";

/// Where a stream of loans has smaller messages than this, it puts them.
const SMALLEST_LOAN: usize = 4096;

const BATCH: usize = 128;

fn main() -> Result {
    let job = Job::from_arguments()?;
    match job.role {
        Role::Publish => publish(&job),
        Role::Subscribe => subscribe(&job),
        Role::Idle => idle(&job),
        Role::Queues => queues(&job),
        Role::Probe => probe(&job),
        Role::Call => calls::call(&job),
        Role::Serve => calls::serve(&job),
        Role::Recover => backlog::recover(&job),
        Role::Watch => backlog::watch(&job),
        _ => play(&job, &Broker::open(&job)?),
    }
}

fn connect(job: &Job) -> Result<Client> {
    Ok(Client::connect(&job.address)?)
}

struct Broker<'a> {
    job: &'a Job,
    client: Client,
}

impl<'a> Broker<'a> {
    fn open(job: &'a Job) -> Result<Self> {
        Ok(Self { job, client: connect(job)? })
    }

    fn queue(&self, name: &str) -> Result<Queue> {
        let settings = match self.job.role {
            Role::Churn => Settings::new(),
            _ if self.job.transport == Kind::BrokerdUnbounded => Settings::new(),
            _ if self.job.transport == Kind::BrokerdDurable => Settings::new().durable(true),
            _ => Settings::new().max_items(self.job.depth),
        };
        Ok(self.client.queue_with(name, &settings)?)
    }
}

impl Transport for Broker<'_> {
    fn sender(&self, channel: &str) -> Result<impl FnMut(u64) -> Result> {
        let (queue, job) = (self.queue(channel)?, self.job);
        let loans = matches!(job.transport, Kind::BrokerdLoan | Kind::BrokerdLoanAck);
        let mut buffer = vec![0; job.size];
        Ok(move |sequence| {
            let size = job.size_of(sequence);
            if loans && size >= SMALLEST_LOAN {
                let mut loan = queue.loan(size)?;
                payload::write(&mut loan, sequence);
                loan.send()?;
            } else {
                payload::write(&mut buffer[..size], sequence);
                queue.put(&buffer[..size])?;
            }
            Ok(())
        })
    }

    fn receiver(&self, channel: &str) -> Result<impl FnMut() -> Result<u64>> {
        let (queue, job) = (self.queue(channel)?, self.job);
        let mut batch = Vec::<Message>::new().into_iter();
        Ok(move || match job.transport {
            Kind::BrokerdAck | Kind::BrokerdLoanAck => {
                let claim = queue.claim()?;
                let number = payload::read(&claim, job)?;
                claim.ack()?;
                Ok(number)
            }
            Kind::BrokerdBatches => {
                if batch.as_slice().is_empty() {
                    batch = queue.get_many(Batch::up_to(BATCH))?.into_iter();
                }
                payload::read(&batch.next().ok_or("a batch was empty")?, job)
            }
            _ => payload::read(&queue.get()?, job),
        })
    }
}

/// Publishes one queue's worth of frames.
fn publish(job: &Job) -> Result {
    let topic = connect(job)?.topic(TOPIC)?;
    for sequence in 0..job.depth {
        let mut loan = topic.loan(job.size)?;
        payload::write(&mut loan, sequence);
        loan.send()?;
    }
    rest()
}

/// Reports once it has subscribed, and again once it has read, and still holds, every frame.
fn subscribe(job: &Job) -> Result {
    let frames = connect(job)?.topic(TOPIC)?.subscribe(&Settings::new().max_items(job.depth))?;
    report(json!({}));
    let mut held = Vec::new();
    for sequence in 0..job.depth {
        let frame = frames.get()?;
        payload::check_whole(&frame, job, sequence)?;
        held.push(frame);
    }
    report(json!({}));
    rest()
}

/// Connects clients that each open a queue and then do nothing.
fn idle(job: &Job) -> Result {
    let _queues = (0..job.count)
        .map(|index| Ok(connect(job)?.queue(&format!("idle-{index}"))?))
        .collect::<Result<Vec<_>>>()?;
    report(json!({}));
    rest()
}

/// Creates queues that each keep one message.
fn queues(job: &Job) -> Result {
    let client = connect(job)?;
    for index in 0..job.count {
        client.queue(&format!("queue-{index}"))?.put(vec![0; job.size])?;
    }
    report(json!({}));
    rest()
}

/// Reports that it is trying, and then when on the monotonic clock the daemon first answered.
fn probe(job: &Job) -> Result {
    report(json!({}));
    // The client's own retries are too far apart to time a start.
    let client = loop {
        match Client::connect(&job.address) {
            Err(error) if error.kind() == ErrorKind::Unreachable => {
                thread::sleep(Duration::from_micros(100));
            }
            result => break result?,
        }
    };
    client.status()?;
    let now = Duration::try_from(clock_gettime(ClockId::Monotonic))?;
    report(json!({ "clock": now.as_secs_f64() }));
    rest()
}
