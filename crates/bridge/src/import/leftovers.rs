//! Finished messages that a server has brought back.
//!
//! A server that is killed can remember an acknowledgement and forget that it removed the message.
//! Nobody is sent that message again, so it would take up the exporters' room for ever.

use anyhow::{Result, anyhow};
use async_nats::jetstream::stream::{RetentionPolicy, Stream};

/// Removes the finished messages that `stream` had when it was opened. False if it is too early to
/// tell which.
pub async fn remove(stream: &Stream, consumer: &str, subject: &str) -> Result<bool> {
    let opened = stream.cached_info();
    if opened.config.retention != RetentionPolicy::WorkQueue || opened.state.messages == 0 {
        return Ok(true);
    }
    let info = stream.consumer_info(consumer).await;
    let info = info.map_err(|error| anyhow!("cannot look at the consumer: {error}"))?;
    if info.num_ack_pending > 0 {
        return Ok(false);
    }
    let finished = info.ack_floor.stream_sequence.min(opened.state.last_sequence);
    // A consumer that gives up on messages leaves them behind on purpose.
    if info.config.max_deliver <= 0 && finished >= stream.get_info().await?.state.first_sequence {
        let purge = stream.purge().filter(subject).sequence(finished + 1);
        purge.await.map_err(|error| anyhow!("cannot remove finished messages: {error}"))?;
    }
    Ok(true)
}
