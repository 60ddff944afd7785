//! SIGINT and SIGTERM for commands that hold claims. Dying with them would count as an attempt.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};

use super::failure::{Context, Result};

pub const SIGNALS: [i32; 2] = [SIGINT, SIGTERM];

/// A signal ends a sleep at once. This bounds the delay for one that came just before the sleep.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub struct Interrupt {
    /// The signal that has come, or 0.
    signal: Arc<AtomicUsize>,
}

impl Interrupt {
    /// From now on the first signal is only noted, and the second ends the process.
    pub fn catch() -> Result<Self> {
        let (noted, seen_one) = (Arc::default(), Arc::<AtomicBool>::default());
        for signal in SIGNALS {
            flag::register_conditional_default(signal, Arc::clone(&seen_one))
                .and_then(|_| flag::register(signal, Arc::clone(&seen_one)))
                .and_then(|_| flag::register_usize(signal, Arc::clone(&noted), signal as usize))
                .cannot("handle signals")?;
        }
        Ok(Self { signal: noted })
    }

    pub fn has_come(&self) -> bool {
        self.signal.load(Ordering::SeqCst) != 0
    }

    /// For a thread that has seen a signal's effect, maybe before another has run the handler.
    pub fn comes_soon(&self) -> bool {
        if !self.has_come() {
            thread::sleep(CHECK_INTERVAL);
        }
        self.has_come()
    }

    /// Dies of the signal, if one has come, so that a calling script stops too.
    pub fn pass_on(&self) {
        if self.has_come() {
            let _ = low_level::emulate_default_handler(self.signal.load(Ordering::SeqCst) as i32);
        }
    }
}
