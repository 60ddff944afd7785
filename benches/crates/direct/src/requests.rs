//! A bare request and its reply, without JetStream.

use async_nats::{Client, RequestErrorKind};
use futures_util::StreamExt;
use tokio::runtime::Runtime;

use bench_common::{Job, Result, latency, payload, rest};

const SUBJECT: &str = "echo";

pub fn call(job: &Job, runtime: &Runtime, client: &Client) -> Result {
    latency(job, |sequence| {
        loop {
            let mut request = vec![0; job.size];
            payload::write(&mut request, sequence);
            match runtime.block_on(client.request(SUBJECT, request.into())) {
                // The other process is still starting.
                Err(error) if sequence == 0 && error.kind() == RequestErrorKind::NoResponders => {}
                reply => return payload::expect(payload::read(&reply?.payload, job)?, sequence),
            }
        }
    })?;
    rest()
}

pub async fn serve(client: &Client) -> Result {
    let mut requests = client.subscribe(SUBJECT).await?;
    while let Some(request) = requests.next().await {
        client.publish(request.reply.ok_or("it wants no reply")?, request.payload).await?;
    }
    Err("the server hung up".into())
}
