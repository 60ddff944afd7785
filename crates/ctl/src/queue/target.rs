//! Finding a queue, a topic or a subscription by what `queue list` calls it.

use brokerd_client::{Client, ErrorKind, Queue, QueueInfo};
use clap::Args;

use crate::failure::{Failure, Result};
use crate::report::{escape, queue_label};

#[derive(Args)]
pub struct Target {
    /// A queue, topic or subscription as `queue list` shows it, or `#HANDLE`
    pub name: String,
    /// NAME is a topic, even if a queue has that name too
    #[arg(long)]
    topic: bool,
    /// This group of the topic NAME
    #[arg(long, value_name = "GROUP")]
    group: Option<String>,
}

impl Target {
    /// Whether the name is looked for among the queues first.
    pub fn may_be_queue(&self) -> bool {
        !self.topic && self.group.is_none()
    }

    /// Creates nothing. A topic opens as the queue whose puts fan out.
    pub fn open(&self, client: &Client) -> Result<Queue> {
        let name = &self.name;
        let missing = match &self.group {
            Some(group) => not_listed(&format!("topic {name:?} has no group {group:?}")),
            None if self.topic => not_listed(&format!("there is no topic {name:?}")),
            None => match client.existing_queue(name) {
                // A subscription's label may be too long for the name of a queue.
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Invalid) => {
                    error.into()
                }
                opened => return Ok(opened?),
            },
        };
        let mut found = client.queues()?;
        found.retain(|info| self.means(info));
        // A deleted topic is listed beside its successor for as long as anyone holds it.
        if found.iter().any(|info| !info.shut_down) {
            found.retain(|info| info.kind != "topic" || !info.shut_down);
        }
        match found.as_slice() {
            [] => Err(missing),
            [info] => Ok(client.queue_by_handle(info.handle)?),
            several => {
                let handles = several.iter().map(|it| format!("'#{}' ({})", it.handle, it.kind));
                let handles = handles.collect::<Vec<_>>().join(", ");
                Err(Failure::error(format!("{name:?} is ambiguous; give one of {handles}")))
            }
        }
    }

    fn means(&self, info: &QueueInfo) -> bool {
        let is_named = |text: &str| text == self.name || escape(text) == self.name;
        match &self.group {
            Some(_) => info.group == self.group && info.topic.as_deref().is_some_and(is_named),
            None if self.topic => info.kind == "topic" && is_named(&queue_label(info)),
            None => {
                // The daemon knows no queue of this name, so one that is listed has been deleted.
                let is_deleted = info.kind == "queue" && info.name.is_some();
                is_named(&format!("#{}", info.handle))
                    || (!is_deleted && is_named(&queue_label(info)))
            }
        }
    }
}

fn not_listed(fact: &str) -> Failure {
    Failure::nothing(format!("{fact}; `brokerctl queue list` shows those there are"))
}
