//! Which stored values another machine has, so that each crosses once.

use brokerd_client::{Client, ErrorKind, Handle};
use bytes::Bytes;

use super::Order;
use crate::peers::{Label, Outbox};

/// A smaller value is cheaper to send again than to keep track of.
const MIN_BYTES: u64 = 16 << 10;
const MAX_COPIES: usize = 256;

/// Handles and sizes, with the one that was used last at the end. A handle is never reused.
#[derive(Default)]
pub struct Copies(Vec<(u64, u64)>);

pub type Input = (u64, Label, Bytes);

impl Copies {
    /// Calls `submit` while the other machine has all of `inputs`. Older copies make way, so that
    /// together they take at most `room` bytes.
    pub fn lend(
        &mut self,
        outbox: &Outbox<Order>,
        mut inputs: Vec<Input>,
        room: u64,
        submit: impl FnOnce(),
    ) {
        inputs.sort_unstable_by_key(|input| input.0);
        inputs.dedup_by_key(|input| input.0);
        let is_input =
            |copy: &mut (u64, u64)| inputs.binary_search_by_key(&copy.0, |input| input.0).is_ok();
        let present: Vec<u64> = self.0.extract_if(.., is_input).map(|copy| copy.0).collect();
        let sizes: Vec<_> = inputs.iter().map(|input| (input.0, input.2.len() as u64)).collect();
        let mut total: u64 = self.0.iter().chain(&sizes).map(|copy| copy.1).sum();
        while total > room && !self.0.is_empty() {
            let (handle, size) = self.0.remove(0);
            outbox.send(&Order::Forget(handle));
            total -= size;
        }
        for (handle, label, bytes) in inputs.into_iter().filter(|it| !present.contains(&it.0)) {
            outbox.send_with(&Order::Store(handle, label), bytes);
        }
        submit();
        let (kept, small): (Vec<_>, Vec<_>) = sizes.into_iter().partition(|it| it.1 >= MIN_BYTES);
        self.0.extend(kept);
        let excess = self.0.drain(..self.0.len().saturating_sub(MAX_COPIES));
        excess.chain(small).for_each(|(handle, _)| outbox.send(&Order::Forget(handle)));
    }

    /// Frees the copies of values that have been freed here.
    pub fn sweep(&mut self, client: &Client, outbox: &Outbox<Order>) {
        let is_freed = |copy: &mut (u64, u64)| {
            client.reference(Handle(copy.0)).is_err_and(|error| error.kind() == ErrorKind::Stale)
        };
        self.0.extract_if(.., is_freed).for_each(|copy| outbox.send(&Order::Forget(copy.0)));
    }
}
