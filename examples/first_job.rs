//! The README's program. It needs a running daemon.

fn main() -> brokerd_client::Result<()> {
    let jobs = brokerd_client::Client::connect_default()?.queue("jobs")?;
    let mut loan = jobs.loan(1 << 20)?; // a mebibyte of shared memory
    loan.fill(7);
    loan.send()?;

    let job = jobs.claim()?; // goes to another consumer if this one dies
    assert_eq!(job[0], 7);
    job.ack()
}
