//! Frees queues and values that only hold each other, as when a queue is put on itself.
//!
//! It looks at what no client holds. Whatever has a hold from outside that set is alive, and so is
//! all that it leads to. The rest is garbage.

use std::collections::BTreeMap;

use brokerd_protocol::error;

use crate::ids::Held;
use crate::objects::{Context, Message, Objects};
use crate::queues::Queues;

pub fn collect_cycles(cx: &mut Context, queues: &mut Queues) {
    cx.objects.clear_may_have_cycles();
    // Emptying them breaks the cycles, and counting does the rest.
    for held in find_garbage(cx.objects, queues) {
        match held {
            Held::Ref(id) => {
                cx.objects.break_promise(id, &error!(Stale, "the object has been freed"))
            }
            Held::Queue(id) => queues.shut_down(cx, id, true),
            Held::Block(_) => {}
        }
    }
}

fn find_garbage(objects: &Objects, queues: &Queues) -> Vec<Held> {
    let contents = |held| -> Vec<Held> {
        match held {
            Held::Ref(id) => {
                let reference = objects.reference(id);
                let contained = reference.value().into_iter().flat_map(Message::refs).copied();
                contained.chain(reference.target().map(Held::Ref)).collect()
            }
            Held::Queue(id) => queues.holds_of(id).collect(),
            Held::Block(_) => Vec::new(),
        }
    };
    let may_be_garbage = |held| match held {
        Held::Queue(id) => queues.is_anonymous(id),
        _ => matches!(held, Held::Ref(_)),
    };

    let (mut outside_holds, mut inner_holds) = (BTreeMap::new(), Vec::new());
    let starts = objects.refs_maybe_in_cycles().map(Held::Ref);
    let mut unseen: Vec<Held> = starts.chain(queues.ids().map(Held::Queue)).collect();
    while let Some(held) = unseen.pop() {
        if let Some(holds) =
            objects.holds_on(held).filter(|it| it.clients == 0 && may_be_garbage(held))
            && outside_holds.insert(held, holds.all).is_none()
        {
            let inner = contents(held);
            unseen.extend(&inner);
            inner_holds.extend(inner);
        }
    }
    for held in inner_holds {
        outside_holds.entry(held).and_modify(|holds| *holds -= 1);
    }

    let mut alive: Vec<Held> =
        outside_holds.iter().filter(|it| *it.1 > 0).map(|it| *it.0).collect();
    while let Some(held) = alive.pop() {
        if outside_holds.remove(&held).is_some() {
            alive.extend(contents(held));
        }
    }
    outside_holds.into_keys().collect()
}
