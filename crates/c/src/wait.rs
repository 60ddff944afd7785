//! Timeouts, and blocking on the client's futures.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use brokerd_client::{Client, Error, Result};
use brokerd_protocol::error;

/// The timeout of a call that waits for as long as it takes.
pub const BROKERD_FOREVER: i64 = -1;

#[inline(always)]
pub(crate) fn timeout(timeout_ms: i64) -> Result<Option<Duration>> {
    match timeout_ms {
        BROKERD_FOREVER => Ok(None),
        0.. => Ok(Some(Duration::from_millis(timeout_ms as u64))),
        _ => Err(negative(timeout_ms)),
    }
}

#[cold]
fn negative(timeout_ms: i64) -> Error {
    error!(Invalid, "`timeout_ms` is {timeout_ms}; pass 0 or more, or BROKERD_FOREVER")
}

pub(crate) fn block_on<T>(client: &Client, future: impl Future<Output = T>) -> T {
    let Ok(output) = client.block_on_with(future, |sleep| {
        sleep(Duration::from_secs(3600));
        Ok::<_, Infallible>(())
    });
    output
}

/// Drops a future that keeps no time of its own once `timeout` has passed.
pub(crate) fn block_for<T>(
    client: &Client,
    timeout: Duration,
    future: impl Future<Output = T>,
) -> Option<T> {
    let started = Instant::now();
    let output = client
        .block_on_with(future, |sleep| timeout.checked_sub(started.elapsed()).map(sleep).ok_or(()));
    output.ok()
}
