//! A caller, and a handler that echoes.

use std::time::Duration;

use bench_common::{Job, Result, latency, payload, rest};

use crate::connect;

const SERVICE: &str = "echo";

pub fn call(job: &Job) -> Result {
    let service = connect(job)?.service(SERVICE).handler_wait(Duration::from_secs(30));
    let mut request = vec![0; job.size];
    latency(job, |sequence| {
        payload::write(&mut request, sequence);
        payload::expect(payload::read(&service.call(&request)?, job)?, sequence)
    })?;
    rest()
}

pub fn serve(job: &Job) -> Result {
    let handler = connect(job)?.service(SERVICE).handler()?;
    loop {
        let (request, responder) = handler.accept()?;
        responder.reply(request)?;
    }
}
