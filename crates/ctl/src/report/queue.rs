//! What every listing says of a queue.

use brokerd_client::QueueInfo;

use super::text::count;

/// What listings call a queue, which may have no name.
pub fn queue_label(info: &QueueInfo) -> String {
    match (&info.topic, &info.group, &info.name) {
        (Some(topic), Some(group), _) => format!("{topic} (group {group})"),
        (Some(topic), None, _) if info.kind == "history" => format!("{topic} (history)"),
        (Some(topic), None, _) => format!("{topic} (#{})", info.handle),
        (None, _, Some(name)) => name.clone(),
        (None, _, None) => format!("(#{})", info.handle),
    }
}

pub fn queue_state(info: &QueueInfo) -> String {
    match info {
        QueueInfo { shut_down: true, paused: true, .. } => "shut down, paused".into(),
        QueueInfo { paused: true, .. } => "paused".into(),
        QueueInfo { shut_down: true, .. } => "shut down".into(),
        _ if info.kind == "topic" => count(info.subscribers, "subscription"),
        QueueInfo { waiting_producers: 1.., .. } => "full".into(),
        _ => "open".into(),
    }
}
