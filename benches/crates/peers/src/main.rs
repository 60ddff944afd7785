//! A process of a benchmark that uses one of brokerd's peers.

mod iceoryx;
mod pipe;
mod redis;
mod seqpacket;
mod shaq;

use bench_common::{Job, Kind, Result, play};

fn main() -> Result {
    let job = Job::from_arguments()?;
    match job.transport {
        Kind::Pipe => play(&job, &pipe::Pipe(&job)),
        Kind::Redis => play(&job, &redis::Redis(&job)),
        Kind::Seqpacket => play(&job, &seqpacket::Seqpacket(&job)),
        Kind::ShaqBlocking | Kind::ShaqPolling => play(&job, &shaq::Shaq(&job)),
        _ => play(&job, &iceoryx::Iceoryx::open(&job)?),
    }
}
