//! Producing at a queue's direct ring: when to wait there, and when to turn to the daemon.

use brokerd_protocol::limits::{DIRECT_SLOTS, MAX_DIRECT_BYTES, MAX_INLINE_BYTES};
use brokerd_protocol::shared::direct::{Gate, Refusal, Wait, shelf_for};
use brokerd_protocol::{Payload, error};

use crate::connection::{Deadline, DirectWait};
use crate::envelope::in_one_piece;
use crate::hold::Hold;
use crate::view::View;
use crate::{Envelope, Outgoing, Result, loan};

const NOT_DIRECT: Refusal = Refusal::Gate(Gate::Diverted);

/// Whether a direct ring could carry a payload of `len` bytes in this envelope.
#[inline(always)]
pub fn suits(envelope: &Envelope, len: usize) -> bool {
    let inline = if len <= MAX_INLINE_BYTES { len } else { 0 };
    len <= MAX_DIRECT_BYTES && envelope.suits_direct_ring(inline)
}

/// Whether a refusal leaves no doubt that the daemon is to be asked.
#[inline(always)]
pub fn is_final(refusal: Refusal) -> bool {
    matches!(refusal, Refusal::Gate(Gate::Diverted | Gate::Closed))
}

/// Borrows a block of the ring. If it `needs_room`, only while the queue has that.
#[inline(always)]
pub fn try_loan(queue: &Hold, len: usize, needs_room: bool) -> Result<View, Refusal> {
    let (connection, shelf) = (queue.connection(), shelf_for(len).ok_or(NOT_DIRECT)?);
    let (block, stub) = connection
        .if_own(|session| {
            Some(session.loan_at_ring(connection.arena(), queue.handle(), shelf, len, needs_room))
        })
        .unwrap_or(Err(NOT_DIRECT))?;
    Ok(loan::adopt(connection, block).at_ring(Some(stub)))
}

/// Sends a loan, which must then be handed over.
#[inline(always)]
pub fn try_send(queue: &Hold, envelope: &Envelope, loan: &View) -> Result<(), Refusal> {
    let stub = loan.stub().filter(|_| envelope.suits_direct_ring(0)).ok_or(NOT_DIRECT)?;
    let (connection, item) =
        (queue.connection(), envelope.direct_item(Payload::Block(loan.block())));
    connection
        .if_own(|session| {
            Some(session.put_at_ring(connection.arena(), queue.handle(), item, Some(stub)))
        })
        .unwrap_or(Err(NOT_DIRECT))
}

/// Puts an item that [`suits`] a ring. A block that has been filled in vain is left in `filled`.
#[inline(always)]
pub fn try_put(
    queue: &Hold,
    item: &impl Outgoing,
    filled: &mut Option<View>,
) -> Result<(), Refusal> {
    let (connection, envelope) = (queue.connection(), item.envelope());
    if item.size() <= MAX_INLINE_BYTES {
        let bytes = in_one_piece(item);
        let item = envelope.direct_item(Payload::Bytes(&bytes));
        let put = connection.if_own(
            #[inline(always)]
            |session| Some(session.put_at_ring(connection.arena(), queue.handle(), item, None)),
        );
        return put.unwrap_or(Err(NOT_DIRECT));
    }
    let loan = match filled {
        Some(loan) => loan,
        None => {
            let loan = filled.insert(try_loan(queue, item.size(), true)?);
            item.write_to(loan.bytes_mut());
            loan
        }
    };
    try_send(queue, envelope, loan).map(|()| filled.take().into_iter().for_each(View::hand_over))
}

/// Repeats a step at the ring for as long as waiting there can help. `None` leaves it to the daemon.
#[inline]
pub async fn persist<T>(
    queue: &Hold,
    deadline: Deadline,
    mut step: impl FnMut() -> Result<T, Refusal>,
) -> Result<Option<T>> {
    let mut wait = DirectWait::new(queue.handle(), deadline);
    loop {
        match step() {
            Ok(done) => return Ok(Some(done)),
            Err(refusal) if is_final(refusal) || !outlast(queue, refusal, &mut wait).await? => {
                return Ok(None);
            }
            Err(_) => {}
        }
    }
}

/// Waits for what a refusal has found missing. False if the daemon has to be asked.
async fn outlast(queue: &Hold, refusal: Refusal, wait: &mut DirectWait) -> Result<bool> {
    let connection = queue.connection();
    let Some(access) = connection.with(|session| Ok(session.direct_access(wait.queue)))? else {
        return Ok(false);
    };
    let (may_wait, shelf) = match refusal {
        Refusal::Gate(_) => return Ok(connection.await_direct_ring(wait, Wait::Gate).await),
        Refusal::Full if access.holds_all && wait.deadline.has_passed() => {
            return Err(error!(Full, "the queue is full, at its bound of {}", access.room));
        }
        Refusal::Full if access.holds_all => {
            return Ok(connection.await_direct_ring(wait, Wait::Room).await);
        }
        // It is at its bound, where it refuses or drops.
        Refusal::Full if (access.room as usize) < DIRECT_SLOTS => return Ok(false),
        Refusal::Full => (true, None),
        Refusal::NoCell { shelf, is_complete } => (is_complete, Some(shelf)),
    };
    let is_relieved = may_wait && connection.await_direct_ring(wait, Wait::Consumers).await;
    if !is_relieved {
        connection.change(|session| session.report_crowding(wait.queue, shelf));
    }
    Ok(is_relieved)
}
