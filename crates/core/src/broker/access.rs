//! What a client that is not a member may ask for.

use brokerd_protocol::Request;

use crate::Result;
use crate::clients::{Access, Clients};
use crate::ids::ClientId;

pub fn check_access(clients: &Clients, client: ClientId, request: &Request<'_>) -> Result<()> {
    match clients[client].access {
        Access::Reader if is_for_readers(request) => Ok(()),
        Access::PinOnly if matches!(request, Request::Pin { .. }) => Ok(()),
        _ => clients.check_member(client),
    }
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
