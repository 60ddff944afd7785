//! What a client that is not a member may ask for.

use brokerd_protocol::Request;

use crate::Result;
use crate::clients::{Access, Clients};
use crate::ids::{ClientId, Held};
use crate::queues::Queues;

pub fn check_access(
    clients: &Clients,
    queues: &Queues,
    client: ClientId,
    request: &Request<'_>,
) -> Result<()> {
    match clients[client].access {
        Access::Reader if is_for_readers(request) => Ok(()),
        Access::Monitor if is_for_monitors(request) && !would_keep_alive(queues, request) => Ok(()),
        Access::PinOnly if matches!(request, Request::Pin { .. }) => Ok(()),
        _ => clients.check_member(client),
    }
}

/// A subscription that a monitor held would outlive its reader, fill up and block the publishers.
fn would_keep_alive(queues: &Queues, request: &Request<'_>) -> bool {
    matches!(*request, Request::Hold { handle } if queues.ends_when_unheld(handle))
}

/// The reports, and what it takes to name a queue in one.
fn is_for_monitors(request: &Request<'_>) -> bool {
    use Request::*;
    match *request {
        Hold { handle } => matches!(Held::from_handle(handle), Some(Held::Queue(_))),
        Open { existing, .. } => existing,
        _ => matches!(
            request,
            Hello(_)
                | Cancel { .. }
                | Threads { .. }
                | Release { .. }
                | Size { .. }
                | Status {}
                | Describe { .. }
                | DescribeService { .. }
                | ListQueues { .. }
                | ListClients { .. }
                | DescribeObject { .. }
                | ListObjects { .. }
                | CountWorkers { .. }
                | DescribeScheduler {}
                | ListTasks { .. }
        ),
    }
}

/// A request that is not listed here is for members only.
fn is_for_readers(request: &Request<'_>) -> bool {
    use Request::*;
    is_for_monitors(request)
        || matches!(
            request,
            Open { .. }
                | Topic { .. }
                | Subscribe { .. }
                | DeadLetters { .. }
                | Get(_)
                | Peek { .. }
                | Took { .. }
                | Ack { .. }
                | Retry { .. }
                | Reject { .. }
                | ReleaseClaim { .. }
                | Extend { .. }
                | Read { .. }
                | Hold { .. }
                | Pin { .. }
                | Join { .. }
                | TaskDone { .. }
                | Fetch { .. }
                | Wait { .. }
                | LookUp { .. }
        )
}
