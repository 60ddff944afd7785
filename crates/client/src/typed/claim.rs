//! A claim on a value.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::time::Duration;

use super::{Format, Serde};
use crate::claim::settling_methods;
use crate::{Claim, Error, Lease, Outcome, Result};

/// A claimed `T`. If it is dropped, or its process dies, the message is retried.
pub struct TypedClaim<T, F: Format<T> = Serde> {
    // Dropped first, so that the next consumer finds the payload unshared.
    value: F::Received,
    lease: Lease,
    attempt: u32,
}

impl<T, F: Format<T>> TypedClaim<T, F> {
    /// The error leaves the claim for the caller to reject.
    #[inline]
    pub(super) fn decode(claim: Claim) -> Result<Self, (Error, Lease)> {
        let (attempt, (message, lease)) = (claim.attempt(), claim.into_parts());
        match F::decode(message) {
            Ok(value) => Ok(Self { value, lease, attempt }),
            Err((error, _)) => Err((error, lease)),
        }
    }

    /// Which attempt this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// See [`Claim::ack`].
    #[inline]
    pub fn ack(self) -> Result<()> {
        self.settle(Outcome::Ack)
    }

    settling_methods!(value);

    /// Separates the value from the duty to settle it, which can also be given a deadline.
    pub fn into_parts(self) -> (F::Received, Lease) {
        (self.value, self.lease)
    }
}

impl<T, F: Format<T>> Deref for TypedClaim<T, F> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.value.borrow()
    }
}

impl<T: fmt::Debug, F: Format<T>> fmt::Debug for TypedClaim<T, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TypedClaim").field(&**self).finish()
    }
}
