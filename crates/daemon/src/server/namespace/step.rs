//! Everything that can happen to a namespace, as its journal has it.

use serde::{Deserialize, Serialize};

use super::sessions::Admission;
use brokerd_core::{ClientId, Failure, Stored, Time, Transferred};

/// Each is named after the method of the namespace that journals it and carries it out.
#[derive(Serialize, Deserialize)]
pub(super) enum Step {
    /// Its input is the config.
    Configure,
    Abandon,
    Enter {
        admission: Box<Admission>,
        now: Time,
    },
    /// Its input is what the client has sent.
    TakeIn {
        client: ClientId,
    },
    Apply {
        client: ClientId,
        now: Time,
        until: Time,
        overdue: usize,
    },
    Advance {
        now: Time,
    },
    Relieve {
        client: ClientId,
    },
    Dismiss {
        client: ClientId,
        fault: Option<Failure>,
    },
    Unmapped {
        clients: Vec<ClientId>,
    },
    LeaveRings {
        now: Time,
    },
    TakeBackAll {
        now: Time,
    },
    Trimmed,
    CountTakeover,
    SetBudget {
        budget: u64,
    },
    SetSpillSize {
        size: u64,
    },
    Transferred {
        report: Transferred,
    },
    WarnOfLosses,
    Stored {
        report: Stored,
    },
    AnswerRestarts {
        client: ClientId,
        failure: Option<Failure>,
    },
}
