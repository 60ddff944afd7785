//! Whether a copy gives what its queue had when it was made, in order, whatever has happened since.

use std::collections::{BTreeMap, VecDeque};

use brokerd_protocol::{Event, Handle, Order, Request};

use super::host::Output;
use super::model::Cause;
use super::rig::Rig;
use crate::ids::Caller;

/// A message's id, the checksum of its payload, and whether it may expire.
type Expected = (u64, u32, bool);

#[derive(Default)]
pub struct Copies {
    unread: BTreeMap<Handle, VecDeque<Expected>>,
    readers: BTreeMap<Caller, Handle>,
}

fn contents(broker: &Rig, queue: Handle) -> VecDeque<Expected> {
    let queues = &broker.state.queues;
    let id = queues.find(queue).expect("it has been copied");
    let (bundled, is_fifo) = (broker.bundled_in(id), queues.table()[id].rules.order == Order::Fifo);
    let claimed = queues.claims().filter(|it| it.2.queue == id).map(|it| &it.2.message);
    let mut all: Vec<_> = queues.messages(id).chain(&bundled).chain(claimed).collect();
    all.sort_by_key(|it| (if is_fifo { 0 } else { it.rank }, it.serial));
    all.into_iter()
        .map(|it| (it.id, crc32fast::hash(broker.payload_of(it)), it.ttl().is_some()))
        .collect()
}

impl Copies {
    pub fn follow(&mut self, broker: &Rig, cause: &Cause<'_>, outputs: &[Output]) {
        if let &Cause::Request(caller, &Request::ReadCopy { copy, .. }, _) = cause {
            self.readers.insert(caller, copy);
        }
        for output in outputs {
            let unread = self.readers.get(&output.to).and_then(|copy| self.unread.get_mut(copy));
            match (output.event(), unread, cause) {
                (Event::Refs { handles }, _, Cause::Request(by, Request::Copy { queues }, _))
                    if *by == output.to =>
                {
                    self.unread.extend(
                        handles.into_iter().zip(queues.iter().map(|&it| contents(broker, it))),
                    );
                }
                (Event::Message(delivery), Some(unread), _) => {
                    unread.drain(
                        ..unread
                            .iter()
                            .take_while(|it| it.2 && it.0 != delivery.message_id)
                            .count(),
                    );
                    let found = (delivery.message_id, crc32fast::hash(&output.payload));
                    assert_eq!(unread.pop_front().map(|it| (it.0, it.1)), Some(found));
                }
                (Event::Done { value: 0 }, Some(unread), _) => {
                    assert!(unread.iter().all(|it| it.2), "a copy lacks {unread:?}");
                }
                _ => {}
            }
        }
    }
}
