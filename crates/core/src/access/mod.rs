//! What the operator has decided: who may only read, who may use how much, and which queues exist.

mod accounts;
mod declared;
mod limits;

use brokerd_protocol::{Request, error};
use serde::{Deserialize, Serialize};

pub(super) use self::accounts::{Accounts, Payer};
pub use self::accounts::{Limits, Quota};
pub use self::declared::check_declaration;
use super::{Broker, ClientId, Host, Result};

/// What a client may ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    #[default]
    Member,
    /// It may consume and look, but neither add messages nor end a queue's life.
    Reader,
    /// It came in over a limit on connections, so that a fork can keep its views.
    PinOnly,
}

/// A request that is not listed here is for members only.
fn is_for_readers(request: &Request<'_>) -> bool {
    use Request::*;
    matches!(
        request,
        Hello(_)
            | Open { .. }
            | Topic { .. }
            | Subscribe { .. }
            | DeadLetters { .. }
            | Get(_)
            | Peek { .. }
            | Took { .. }
            | Cancel { .. }
            | Ack { .. }
            | Retry { .. }
            | Reject { .. }
            | ReleaseClaim { .. }
            | Extend { .. }
            | Read { .. }
            | Hold { .. }
            | Release { .. }
            | Pin { .. }
            | Join { .. }
            | TaskDone { .. }
            | Size { .. }
            | Status {}
            | Describe { .. }
            | DescribeService { .. }
            | ListQueues { .. }
            | ListClients { .. }
            | Fetch { .. }
            | Wait { .. }
            | LookUp { .. }
            | DescribeObject { .. }
            | ListObjects { .. }
            | CountWorkers { .. }
            | DescribeScheduler {}
            | ListTasks { .. }
    )
}

impl<H: Host> Broker<H> {
    pub(super) fn check_access(&self, client: ClientId, request: &Request<'_>) -> Result<()> {
        match self.state.clients[client].access {
            Access::Reader if is_for_readers(request) => Ok(()),
            Access::PinOnly if matches!(request, Request::Pin { .. }) => Ok(()),
            _ => self.check_member(client),
        }
    }

    pub(super) fn check_member(&self, client: ClientId) -> Result<()> {
        let client = &self.state.clients[client];
        match client.access {
            Access::Member => Ok(()),
            Access::Reader => Err(error!(
                Denied,
                "user {} is a reader in this namespace, and may only consume; list it under \
                 `users` in the daemon's config",
                client.peer.uid
            )),
            Access::PinOnly => {
                Err(error!(Limit, "this connection is over max_connections, and may only pin"))
            }
        }
    }

    /// Sets what a client that has just connected may ask for. It starts as a member.
    pub fn grant_access(&mut self, client: ClientId, access: Access) {
        self.state.clients[client].access = access;
    }
}
