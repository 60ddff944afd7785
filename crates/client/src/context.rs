//! What a running task asks the daemon in its own name.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use brokerd_protocol::{ErrorKind, Handle};

use crate::connection::Connection;
use crate::reference::{fetch, get, handles_of, wait, wait_for_batch};
use crate::{Message, Ref, Result, blocking_forms};

/// Lets a [task](crate::Task) see that it is cancelled, and wait for references in its own name.
///
/// Such a wait ends with [`Cancelled`](ErrorKind::Cancelled) when the task is cancelled. Without a
/// timeout, it fails with [`Invalid`](ErrorKind::Invalid) if it comes to depend on the task itself.
#[derive(Clone)]
pub struct TaskContext {
    pub(crate) connection: Arc<Connection>,
    pub(crate) task: Handle,
}

impl TaskContext {
    fn connection(&self) -> &Connection {
        &self.connection
    }

    /// Whether nobody waits for the task's results any more. It costs a round trip.
    pub fn is_cancelled(&self) -> bool {
        self.connection.block_on(self.has_ended(Some(Duration::ZERO))).unwrap_or(true)
    }

    /// Resolves once [`is_cancelled`](Self::is_cancelled) is true, as it also is after the finish.
    pub async fn cancelled(&self) -> Result<()> {
        self.has_ended(None).await.map(drop)
    }

    async fn has_ended(&self, timeout: Option<Duration>) -> Result<bool> {
        let count = usize::from(timeout.is_none());
        match wait_for_batch(&self.connection, vec![self.task], count, timeout, None).await {
            Err(error) if error.kind() == ErrorKind::Stale => Ok(true),
            Err(error) if error.is_unanswered() => Ok(false),
            settled => Ok(!settled?.is_empty()),
        }
    }

    blocking_forms! {
        /// Like [`Ref::get`].
        get, try_get, get_timeout = get_async(reference: &Ref) -> Message
    }

    /// [`get`](Self::get) as a future.
    pub async fn get_async(&self, reference: &Ref, timeout: Option<Duration>) -> Result<Message> {
        get(&self.connection, reference.handle(), timeout, Some(self.task)).await
    }

    /// Like [`Client::fetch_async`](crate::Client::fetch_async).
    pub async fn fetch_async(
        &self,
        refs: &[Ref],
        timeout: Option<Duration>,
    ) -> Result<Vec<Message>> {
        fetch(&self.connection, &handles_of(refs), timeout, Some(self.task)).await
    }

    blocking_forms! {
        /// Like [`Client::wait`](crate::Client::wait).
        wait, try_wait, wait_timeout = wait_async(refs: &[Ref], count: usize) -> Vec<usize>
    }

    /// [`wait`](Self::wait) as a future.
    pub async fn wait_async(
        &self,
        refs: &[Ref],
        count: usize,
        timeout: Option<Duration>,
    ) -> Result<Vec<usize>> {
        wait(&self.connection, refs, count, timeout, Some(self.task)).await
    }
}

impl fmt::Debug for TaskContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TaskContext").field(&self.task.0).finish()
    }
}
