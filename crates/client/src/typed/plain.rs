//! Plain data, which is written and read in place.

use std::borrow::Borrow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use brokerd_protocol::error;
use bytemuck::Pod;

use super::Layout;
use super::format::{Format, Sealed, name_of};
use crate::{Envelope, Error, Loan, Message, Outgoing, Result};

/// Every block of the arena begins at a multiple of this.
const BLOCK_ALIGNMENT: usize = 64;

/// A [`Pod`] as its own bytes. Those are a valid value whatever another client writes there.
#[derive(Debug)]
pub enum Plain {}

impl Sealed for Plain {}

impl<T: Layout> Format<T> for Plain {
    type Received = InPlace<T>;

    fn describe() -> String {
        const { assert!(align_of::<T>() <= BLOCK_ALIGNMENT, "plain data is aligned to at most 64") };
        format!("{} (plain data: {})", name_of::<T>(), T::layout())
    }

    #[inline]
    fn encode(value: &T) -> Result<impl Outgoing> {
        Ok(bytemuck::bytes_of(value))
    }

    #[inline]
    fn decode(message: Message) -> Result<InPlace<T>, (Error, Message)> {
        if message.len() != size_of::<T>() || message.encoding() != crate::Encoding::RAW {
            let (len, wanted) = (message.len(), <Self as Format<T>>::describe());
            let error = error!(
                Encoding,
                "the payload of {len} bytes is no {wanted}; have its producer open it with that type"
            );
            return Err((error, message));
        }
        let aligned = bytemuck::try_from_bytes::<T>(&message).is_err().then(|| {
            let mut copy = bytemuck::zeroed_box::<T>();
            bytemuck::bytes_of_mut(&mut *copy).copy_from_slice(&message);
            copy
        });
        Ok(InPlace { message, aligned })
    }
}

/// A `T` that is read where it has arrived. It holds its message, and so that part of the arena.
pub struct InPlace<T> {
    message: Message,
    /// A small payload comes as a copy, which may not be aligned for a `T`.
    aligned: Option<Box<T>>,
}

impl<T> InPlace<T> {
    /// The message, with its headers.
    pub fn message(&self) -> &Message {
        &self.message
    }
}

impl<T: Pod> Deref for InPlace<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.aligned.as_deref().unwrap_or_else(|| bytemuck::from_bytes(&self.message))
    }
}

impl<T: Pod> Borrow<T> for InPlace<T> {
    fn borrow(&self) -> &T {
        self
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for InPlace<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}

/// A `T` in the arena, to fill and [`send`](Self::send). Dropping it returns the space.
///
/// It starts out as whatever an earlier message left there, so set every field.
#[derive(Debug)]
pub struct TypedLoan<T> {
    loan: Loan,
    value: PhantomData<T>,
}

impl<T> TypedLoan<T> {
    pub(super) fn new(loan: Loan) -> Self {
        Self { loan, value: PhantomData }
    }

    /// See [`Loan::set_envelope`].
    pub fn set_envelope(&mut self, envelope: Envelope) {
        self.loan.set_envelope(envelope);
    }

    /// See [`Loan::send`].
    #[inline]
    pub fn send(self) -> Result<()> {
        self.loan.send()
    }

    /// [`send`](Self::send) without waiting. If that fails, the value is dropped.
    pub fn try_send(self) -> Result<()> {
        self.send_timeout(Duration::ZERO)
    }

    /// [`send`](Self::send) with a limit on the wait. If that fails, the value is dropped.
    pub fn send_timeout(self, timeout: Duration) -> Result<()> {
        Ok(self.loan.send_timeout(timeout)?)
    }

    /// [`send`](Self::send) as a future. If it is dropped, the value may or may not be sent.
    pub async fn send_async(self, timeout: Option<Duration>) -> Result<()> {
        self.loan.send_or_discard(timeout).await
    }
}

impl<T: Pod> Deref for TypedLoan<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        bytemuck::from_bytes(&self.loan)
    }
}

impl<T: Pod> DerefMut for TypedLoan<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        bytemuck::from_bytes_mut(&mut self.loan)
    }
}
