//! A task that stands for one attempt at another.

use brokerd_client::{Client, ErrorKind, Message, Outgoing, Ref, Result, Task};
use serde::{Deserialize, Serialize};

/// What a task asks for, apart from its values.
#[derive(Clone, Serialize, Deserialize)]
pub struct Call {
    pub function: String,
    pub returns: usize,
    attempt: u32,
}

impl Call {
    pub fn of(task: &Task) -> Self {
        let (returns, attempt) = (task.returns(), task.arguments().attempt());
        Self { function: task.function().into(), returns, attempt }
    }
}

/// Dropping it cancels the task, unless that has ended.
pub struct Attempt<'a> {
    client: &'a Client,
    pub results: Vec<Ref>,
    has_ended: bool,
}

impl<'a> Attempt<'a> {
    pub async fn submit(
        client: &'a Client,
        call: &Call,
        arguments: impl Outgoing,
        inputs: &[Ref],
    ) -> Result<Self> {
        // The worker sees the original's number, by which `retry_exceptions` knows the last attempt.
        let function = client.function(&call.function).only_attempt(call.attempt);
        let results =
            function.submit_returning_async(call.returns, arguments, inputs, None).await?;
        Ok(Self { client, results, has_ended: false })
    }

    pub fn has_begun(&self) -> Result<bool> {
        let info = self.results[0].info()?;
        Ok(info.alias.is_some() || !matches!(&*info.state, "waiting" | "queued"))
    }

    /// The value or the failure of each result. `None` if another attempt may do better.
    pub async fn outcomes(&mut self) -> Result<Option<Vec<Message>>> {
        let mut outcomes = Vec::new();
        while outcomes.len() < self.results.len() {
            outcomes.extend(self.client.fetch_async(&self.results[outcomes.len()..], None).await?);
        }
        self.has_ended = true;
        // What a function raises is `TaskFailed`, so these come from the daemon.
        let is_lost = outcomes
            .iter()
            .filter_map(Message::failure)
            .any(|error| matches!(error.kind(), ErrorKind::WorkerLost | ErrorKind::NotFound));
        Ok((!is_lost).then_some(outcomes))
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            // Without the daemon there is no task either.
            let _ = self.results[0].cancel();
        }
    }
}
