//! What pools have, and tasks and actors need.

use brokerd_protocol::Request;
use brokerd_protocol::tasks::{Resource, UNIT};

use crate::{Client, Result};

/// Amounts of resources, by name. `CPU` is processors, and `GPU` a pool's GPUs.
#[derive(Clone, Debug, Default)]
pub struct Resources(Vec<(String, u64)>);

impl Resources {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an amount, which is rounded down to ten-thousandths but not to nothing.
    #[must_use]
    pub fn with(mut self, name: &str, amount: f64) -> Self {
        // Without the small addition, 0.57 would come to 5,699 parts.
        let parts = ((amount * UNIT as f64 + 1e-6) as u64).max((amount > 0.0).into());
        self.0.push((name.into(), parts));
        self
    }

    pub(crate) fn on_wire(&self) -> Vec<Resource<'_>> {
        self.0.iter().map(|(name, amount)| Resource { name, amount: *amount }).collect()
    }
}

impl Client {
    /// Gives a [pool](crate::WorkerOptions::pool) its resources, once. All pools share the GPUs that
    /// have the same name. A worker counts as using a processor while it has no free slot.
    pub fn provide(&self, pool: &str, resources: &Resources, gpus: &[&str]) -> Result<()> {
        let request = Request::Provide { pool, resources: resources.on_wire(), gpus: gpus.into() };
        self.connection().call(&request)?.done()
    }
}
