//! References to stored values, which may not exist yet.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use brokerd_protocol::limits::MAX_BATCH;
use brokerd_protocol::tasks::header;
use brokerd_protocol::{Error, ErrorKind, Handle, Request, error};

use crate::connection::{Connection, Deadline, Reply};
use crate::{Client, Hold, Message, ObjectInfo, Result, blocking_forms};

/// How many values one request fetches, so that the daemon never stalls on one answer.
const FETCH_BATCH: usize = 4096;

/// A wait on more references than fit in a request looks at the others this often.
const ROUND: Duration = Duration::from_millis(20);

/// A reference to a stored value, a [promise](crate::Promise) or a task's result.
///
/// The value lives while a client, a message, another value or a name holds it. Clones share one hold.
#[derive(Clone)]
pub struct Ref {
    hold: Arc<Hold>,
}

impl From<Hold> for Ref {
    /// For a reference that a message [contains](Message::take_contained).
    fn from(hold: Hold) -> Self {
        Self { hold: Arc::new(hold) }
    }
}

impl Ref {
    pub(crate) fn connection(&self) -> &Arc<Connection> {
        self.hold.connection()
    }

    /// What [`Client::reference`] finds it by, and what an [envelope](crate::Envelope) contains.
    pub fn handle(&self) -> Handle {
        self.hold.handle()
    }

    blocking_forms! {
        /// Waits until the value exists, and reads it in place. A failure becomes the error.
        get, try_get, get_timeout = get_async() -> Message
    }

    /// [`get`](Self::get) as a future.
    pub async fn get_async(&self, timeout: Option<Duration>) -> Result<Message> {
        get(self.connection(), self.handle(), timeout, None).await
    }

    /// Keeps the value under `name` until that is [deleted](Client::delete_named).
    pub fn set_name(&self, name: &str) -> Result<()> {
        self.connection()
            .call(&Request::Name { handle: self.handle(), name, replace: false })?
            .done()
    }

    /// Like [`set_name`](Self::set_name), but takes the name from any object that has it.
    pub fn take_name(&self, name: &str) -> Result<()> {
        self.connection()
            .call(&Request::Name { handle: self.handle(), name, replace: true })?
            .done()
    }

    /// Its state, size and holders.
    pub fn info(&self) -> Result<ObjectInfo> {
        self.connection().call(&Request::DescribeObject { handle: self.handle() })?.report()
    }

    /// Cancels the task that owes it, whose results and dependents fail at once. False if none does.
    pub fn cancel(&self) -> Result<bool> {
        self.cancel_task(true, false)
    }

    /// Like [`cancel`](Self::cancel), and also tells the worker that runs the task
    /// [to end](crate::WorkerOptions::cancellations).
    pub fn cancel_by_force(&self) -> Result<bool> {
        self.cancel_task(true, true)
    }

    /// Like [`cancel`](Self::cancel), but only if the task has not begun. It then never will.
    pub fn cancel_if_pending(&self) -> Result<bool> {
        self.cancel_task(false, false)
    }

    fn cancel_task(&self, running: bool, force: bool) -> Result<bool> {
        let request = Request::CancelTask { result: self.handle(), running, force };
        Ok(self.connection().call(&request)?.value()? > 0)
    }
}

impl fmt::Debug for Ref {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ref").field(&self.handle().0).finish()
    }
}

impl Message {
    /// For what [`Client::fetch_async`] returns: the error, if this stands in for a value.
    pub fn failure(&self) -> Option<Error> {
        let kind = ErrorKind::from_code(self.header(header::ERROR)?);
        Some(Error::new(kind, self.header(header::MESSAGE).unwrap_or_default()))
    }
}

pub(crate) async fn get(
    connection: &Arc<Connection>,
    handle: Handle,
    timeout: Option<Duration>,
    task: Option<Handle>,
) -> Result<Message> {
    let value = fetch(connection, &[handle], timeout, task).await?.remove(0);
    value.failure().map_or(Ok(value), Err)
}

pub(crate) async fn fetch(
    connection: &Arc<Connection>,
    handles: &[Handle],
    timeout: Option<Duration>,
    task: Option<Handle>,
) -> Result<Vec<Message>> {
    let deadline = Deadline::after(timeout);
    let mut values: Vec<Message> = Vec::with_capacity(handles.len());
    while values.len() < handles.len() && values.last().is_none_or(|last| last.failure().is_none())
    {
        let refs = handles[values.len()..].iter().copied().take(FETCH_BATCH).collect();
        let pending =
            connection.ask(&Request::Fetch { refs, timeout: deadline.remaining(), task })?;
        let len = pending.reply().await?.value()? as usize;
        let mut parcels = Vec::with_capacity(len.min(FETCH_BATCH));
        connection.with(|session| {
            session.take(pending.id(), len, &mut |parcel| parcels.push(parcel));
            if parcels.is_empty() { session.ensure_open() } else { Ok(()) }
        })?;
        if parcels.is_empty() {
            return Err(error!(Protocol, "the daemon answered without a value"));
        }
        for parcel in &mut parcels {
            let mut value = Message::adopt(connection, parcel);
            // More views could leave no room for the next values. A copy lets this one spill.
            if value.is_arena_tight() {
                value.make_mut();
            }
            values.push(value);
        }
    }
    Ok(values)
}

pub(crate) fn handles_of(refs: &[Ref]) -> Vec<Handle> {
    refs.iter().map(Ref::handle).collect()
}

impl Client {
    /// Holds the reference with this [handle](Ref::handle). One that has been freed is `Stale`.
    pub fn reference(&self, handle: Handle) -> Result<Ref> {
        let hold = || Hold::adopt(self.connection(), handle);
        match self.connection().call(&Request::Hold { handle })? {
            Reply::Refs(_) => Ok(hold().into()),
            Reply::Opened(_) | Reply::Blocks(_) => {
                drop(hold());
                Err(error!(
                    Invalid,
                    "handle {handle} is a queue or a plain object, not a reference"
                ))
            }
            other => Err(other.into_error()),
        }
    }

    /// The object with this [name](Ref::set_name).
    pub fn named(&self, name: &str) -> Result<Ref> {
        self.ask_for_reference(&Request::LookUp { name })
    }

    pub(crate) fn ask_for_reference(&self, request: &Request<'_>) -> Result<Ref> {
        match self.connection().call(request)? {
            Reply::Refs(handles) if handles.len() == 1 => {
                Ok(Hold::adopt(self.connection(), handles[0]).into())
            }
            other => Err(other.into_error()),
        }
    }

    /// Frees a name. Its object lives on while something else holds it.
    pub fn delete_named(&self, name: &str) -> Result<()> {
        self.connection().call(&Request::Unname { name })?.done()
    }

    /// Every stored value, promise and result.
    pub fn objects(&self) -> Result<Vec<ObjectInfo>> {
        self.list(|from| Request::ListObjects { from, named: false })
    }

    /// The objects that have names.
    pub fn named_objects(&self) -> Result<Vec<ObjectInfo>> {
        self.list(|from| Request::ListObjects { from, named: true })
    }

    blocking_forms! {
        /// The values of `refs`, in order. The first failure among them becomes the error.
        get_many, try_get_many, get_many_timeout = get_many_async(refs: &[Ref]) -> Vec<Message>
    }

    /// [`get_many`](Self::get_many) as a future.
    pub async fn get_many_async(
        &self,
        refs: &[Ref],
        timeout: Option<Duration>,
    ) -> Result<Vec<Message>> {
        let values = self.fetch_async(refs, timeout).await?;
        values.last().and_then(Message::failure).map_or(Ok(values), Err)
    }

    /// Like [`get_many_async`](Self::get_many_async), but a [failure](Message::failure) ends the list
    /// as a message, whose payload has the details that came with it.
    pub async fn fetch_async(
        &self,
        refs: &[Ref],
        timeout: Option<Duration>,
    ) -> Result<Vec<Message>> {
        fetch(self.connection(), &handles_of(refs), timeout, None).await
    }

    blocking_forms! {
        /// Waits until `count` of `refs` have a value or have failed, and returns the positions of all
        /// that have. When the time is up there may be fewer, which is no error.
        wait, try_wait, wait_timeout = wait_async(refs: &[Ref], count: usize) -> Vec<usize>
    }

    /// [`wait`](Self::wait) as a future.
    pub async fn wait_async(
        &self,
        refs: &[Ref],
        count: usize,
        timeout: Option<Duration>,
    ) -> Result<Vec<usize>> {
        wait(self.connection(), refs, count, timeout, None).await
    }
}

pub(crate) async fn wait(
    connection: &Connection,
    refs: &[Ref],
    count: usize,
    timeout: Option<Duration>,
    task: Option<Handle>,
) -> Result<Vec<usize>> {
    let len = refs.len();
    if count > len {
        return Err(error!(
            Invalid,
            "{count} of {len} references can never be ready; ask for fewer"
        ));
    }
    if len <= MAX_BATCH {
        return match wait_for_batch(connection, handles_of(refs), count, timeout, task).await {
            Err(error) if error.is_unanswered() => Ok(Vec::new()),
            ready => ready,
        };
    }
    let deadline = Deadline::after(timeout);
    let mut pending: Vec<usize> = (0..refs.len()).collect();
    let (mut ready, mut round_timeout) = (Vec::new(), Duration::ZERO);
    loop {
        for positions in std::mem::take(&mut pending).chunks(MAX_BATCH) {
            let batch: Vec<_> = positions.iter().map(|&at| refs[at].handle()).collect();
            let wanted = count.saturating_sub(ready.len()).min(batch.len());
            let found = loop {
                let timeout =
                    deadline.remaining().map_or(round_timeout, |left| left.min(round_timeout));
                match wait_for_batch(connection, batch.clone(), wanted, Some(timeout), task).await {
                    Err(error) if error.is_unanswered() && deadline.has_passed() => {
                        ready.sort_unstable();
                        return Ok(ready);
                    }
                    Err(error) if error.is_unanswered() => {}
                    found => break found?,
                }
            };
            let mut found = found.into_iter().peekable();
            for (in_batch, &at) in positions.iter().enumerate() {
                if found.next_if_eq(&in_batch).is_some() { &mut ready } else { &mut pending }
                    .push(at);
            }
        }
        round_timeout = deadline.remaining().map_or(ROUND, |remaining| remaining.min(ROUND));
        if ready.len() >= count || round_timeout.is_zero() {
            ready.sort_unstable();
            return Ok(ready);
        }
    }
}

pub(crate) async fn wait_for_batch(
    connection: &Connection,
    refs: Vec<Handle>,
    count: usize,
    timeout: Option<Duration>,
    task: Option<Handle>,
) -> Result<Vec<usize>> {
    match connection.request(&Request::Wait { refs, count: count as u32, timeout, task }).await? {
        Reply::Ready(positions) => Ok(positions.into_iter().map(|at| at as usize).collect()),
        other => Err(other.into_error()),
    }
}
