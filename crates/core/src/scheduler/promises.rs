//! How a client keeps a promise: its own, or that of a task which it has run.

use brokerd_protocol::limits::MAX_LIGHT_BYTES;
use brokerd_protocol::tasks::{Fulfilment, Value};
use brokerd_protocol::{ErrorKind, Handle, Headers, Post};

use crate::Result;
use crate::ids::{ClientId, RefId};
use crate::objects::{Context, Message};
use crate::queues::Queues;

pub fn fulfil(
    cx: &mut Context,
    queues: &mut Queues,
    client: ClientId,
    promise: Handle,
    fulfilment: Fulfilment,
) -> Result<()> {
    match cx.objects.find_promise(client, promise) {
        Ok(id) => keep_promise(cx, queues, client, id, fulfilment),
        Err(error) => {
            cx.objects.ignore(&cx.env, client, &fulfilment.value.into());
            Err(error)
        }
    }
}

/// Settles a promise as `client` says. If that is refused, the promise fails with the error.
pub(super) fn keep_promise(
    cx: &mut Context,
    queues: &mut Queues,
    client: ClientId,
    id: RefId,
    fulfilment: Fulfilment,
) -> Result<()> {
    let Fulfilment { value, alias, failure } = fulfilment;
    let kept = if let Some(target) = alias {
        cx.objects.ignore(&cx.env, client, &value.into());
        cx.objects.find_ref(target).and_then(|target| cx.objects.alias(id, target))
    } else {
        let headers = failure.map(|reason| Message::failure_headers(ErrorKind::TaskFailed, reason));
        let value = receive_value(cx, queues, client, value, &headers.unwrap_or_default());
        value.map(|value| cx.objects.settle(id, value, failure.is_some()))
    };
    kept.inspect_err(|error| cx.objects.break_promise(id, error))
}

/// A client's value, which holds what it contains. Only a light one is sure of its memory.
pub(super) fn receive_value(
    cx: &mut Context,
    queues: &mut Queues,
    client: ClientId,
    value: Value,
    headers: &[u8],
) -> Result<Message> {
    let post = Post { headers: Headers::from_encoded(headers), ..value.into() };
    let message = cx.objects.receive(&cx.env, client, &post)?.message;
    if message.weight() > MAX_LIGHT_BYTES + headers.len() {
        let fits = cx
            .objects
            .check_fits(message.cost())
            .and_then(|()| queues.check_quota(cx, client, message.cost()));
        fits.inspect_err(|_| cx.objects.drop_holds_of(&message))?;
    }
    Ok(message)
}
