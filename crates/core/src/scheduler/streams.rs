//! A task may have a *stream*: a queue on which it puts results as it makes them. That is shut down
//! when the task ends or its submitter goes, so that neither waits for the other for ever.

use super::Scheduler;
use crate::ids::{ClientId, Held, QueueId, TaskId};
use crate::objects::{Context, Objects};
use crate::queues::Queues;

impl Scheduler {
    pub(super) fn add_stream(
        &mut self,
        objects: &mut Objects,
        task: TaskId,
        reader: ClientId,
        queue: QueueId,
    ) {
        objects.add_hold(Held::Queue(queue));
        self.streams.insert(task, (reader, queue));
    }

    #[inline]
    pub(super) fn end_stream(&mut self, task: TaskId) {
        self.ended_streams.extend(self.streams.remove(&task).map(|(_, queue)| queue));
    }

    pub(super) fn end_streams_to(&mut self, reader: ClientId) {
        let tasks = self.streams.iter().filter(|(_, it)| it.0 == reader).map(|(&task, _)| task);
        tasks.collect::<Vec<_>>().into_iter().for_each(|task| self.end_stream(task));
    }

    pub(super) fn shut_down_streams(&mut self, cx: &mut Context, queues: &mut Queues) {
        while let Some(queue) = self.ended_streams.pop() {
            queues.shut_down(cx, queue, false);
            cx.objects.drop_hold(Held::Queue(queue));
        }
    }
}
