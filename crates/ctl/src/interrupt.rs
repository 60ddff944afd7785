//! SIGINT and SIGTERM for commands that hold claims. Dying with them would count as an attempt.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, Scope};
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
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

    /// Starts a thread that never takes the signals. While all others are such, this thread runs
    /// the handler before it learns of anything that followed a signal.
    pub fn spawn_deaf<'scope>(
        scope: &'scope Scope<'scope, '_>,
        run: impl FnOnce() + Send + 'scope,
    ) -> io::Result<()> {
        let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
        let before = signals.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let spawned = thread::Builder::new().spawn_scoped(scope, run);
        before.thread_set_mask()?;
        spawned.map(drop)
    }

    /// Dies of the signal, if one has come, so that a calling script stops too.
    pub fn pass_on(&self) {
        if self.has_come() {
            let _ = low_level::emulate_default_handler(self.signal.load(Ordering::SeqCst) as i32);
        }
    }
}
