//! What a handler has made for one call, and has had no room to send.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};

use brokerd_client::{Envelope, Error, Outgoing, Responder};

use crate::encode::Item;
use crate::lock::lock;

pub enum Entry {
    Response { response: Response, is_last: bool },
    End,
    Failure { message: String, detail: Vec<u8> },
}

pub struct Response {
    item: Item,
    /// Made once it has to wait, since the handler goes on and may reuse the item's buffers.
    copy: Option<Vec<u8>>,
}

impl From<Item> for Response {
    fn from(item: Item) -> Self {
        Self { item, copy: None }
    }
}

impl Response {
    fn detach(&mut self) {
        if self.as_slice().is_none() {
            let mut copy = vec![0; self.size()];
            self.item.write_to(&mut copy);
            self.copy = Some(copy);
        }
    }
}

impl Outgoing for Response {
    fn size(&self) -> usize {
        self.item.size()
    }

    fn write_to(&self, out: &mut [u8]) {
        match &self.copy {
            Some(copy) => out.copy_from_slice(copy),
            None => self.item.write_to(out),
        }
    }

    fn as_slice(&self) -> Option<&[u8]> {
        self.copy.as_deref().or(self.item.as_slice())
    }

    fn envelope(&self) -> &Envelope {
        self.item.envelope()
    }
}

/// An item that outlives its sending.
pub struct Lent<'i>(pub &'i Item);

impl Outgoing for Lent<'_> {
    fn size(&self) -> usize {
        self.0.size()
    }

    fn write_to(&self, out: &mut [u8]) {
        self.0.write_to(out);
    }

    fn as_slice(&self) -> Option<&[u8]> {
        self.0.as_slice()
    }

    fn envelope(&self) -> &Envelope {
        self.0.envelope()
    }
}

/// One job at a time uses it. It is locked only while the GIL is held, and never around a drop.
#[derive(Default)]
pub struct Outbox(Mutex<VecDeque<Entry>>);

impl Outbox {
    fn entries(&self) -> MutexGuard<'_, VecDeque<Entry>> {
        lock(&self.0)
    }

    pub fn is_empty(&self) -> bool {
        self.entries().is_empty()
    }

    pub fn push(&self, entry: Entry) {
        self.entries().push_back(entry);
    }

    pub fn clear(&self) {
        let entries = std::mem::take(&mut *self.entries());
        drop(entries);
    }

    /// Sends what there is room for, and says whether that was everything.
    #[inline]
    pub async fn flush(&self, responder: &Responder) -> Result<bool, Error> {
        loop {
            let Some(entry) = self.entries().pop_front() else { return Ok(true) };
            match entry {
                Entry::Response { response, is_last } => {
                    if !responder.has_room_async(&response).await? {
                        self.entries().push_front(Entry::Response { response, is_last });
                        self.detach_newest();
                        return Ok(false);
                    }
                    match is_last {
                        true => responder.reply_async(&response).await?,
                        false => responder.send_async(&response).await?,
                    }
                }
                Entry::End => responder.end()?,
                Entry::Failure { message, detail } => responder.fail_with(&message, &detail)?,
            }
        }
    }

    /// Each response is followed by a flush, so the older ones have been detached.
    fn detach_newest(&self) {
        let Some(mut entry) = self.entries().pop_back() else { return };
        if let Entry::Response { response, .. } = &mut entry {
            response.detach();
        }
        self.push(entry);
    }
}
