//! Serving with a batch that calls join and leave between its steps.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;
use std::{fmt, mem};

use brokerd_protocol::calls::MAX_REQUEST_BATCH;
use brokerd_protocol::error;

use super::handler::is_retirement;
use super::{Handler, Responder, Work};
use crate::{Message, Outgoing, Result};

/// A call in the batch of [`Handler::serve_batches`]. What it is given is sent after the step.
pub struct BatchCall<S, T> {
    /// What `begin` has made of its request.
    pub state: S,
    responder: Responder,
    unsent: VecDeque<T>,
    /// Its end, which may be a failure with this message.
    end: Option<Result<(), String>>,
}

impl<S, T: Outgoing> BatchCall<S, T> {
    /// Adds a response. After the call's end it is dropped.
    pub fn send(&mut self, response: T) {
        self.unsent.extend(self.end.is_none().then_some(response));
    }

    /// Ends the call, which frees its place.
    pub fn end(&mut self) {
        self.end.get_or_insert(Ok(()));
    }

    /// Ends the call with [`HandlerFailed`](crate::ErrorKind::HandlerFailed), after its responses.
    pub fn fail(&mut self, message: &str) {
        self.end.get_or_insert_with(|| Err(message.into()));
    }

    /// Sends what there is room for.
    fn flush(&mut self) -> Result<Flushed> {
        while let Some(response) = self.unsent.pop_front() {
            if !self.responder.has_room(&response)? {
                self.unsent.push_front(response);
                return self.responder.pause().map(|()| Flushed::Paused);
            }
            self.responder.send(response)?;
        }
        match &self.end {
            None => Ok(Flushed::Open),
            Some(Ok(())) => self.responder.end().map(|()| Flushed::Ended),
            Some(Err(message)) => self.responder.fail(message).map(|()| Flushed::Ended),
        }
    }
}

enum Flushed {
    Open,
    Paused,
    Ended,
}

struct Batch<S, T> {
    /// Those of the next step. Any beyond the batch's size have been paused, and wait for a place.
    open: Vec<BatchCall<S, T>>,
    paused: HashMap<u64, BatchCall<S, T>>,
}

impl<S, T: Outgoing> Batch<S, T> {
    fn flush(&mut self, mut call: BatchCall<S, T>) {
        match call.flush() {
            Ok(Flushed::Open) => self.open.push(call),
            Ok(Flushed::Paused) => drop(self.paused.insert(call.responder.number(), call)),
            Ok(Flushed::Ended) => {}
            // If the connection has ended, the next wait says so.
            Err(error) => drop(call.responder.fail(error.message())),
        }
    }

    /// Drops the calls that are cancelled, and takes in those that can go on or begin. It waits
    /// while there is none.
    fn fill(
        &mut self,
        handler: &Handler,
        size: usize,
        mut begin: impl FnMut(Message, &Responder) -> S,
    ) -> Result<()> {
        let mut has_asked = false;
        while !has_asked || self.open.is_empty() {
            let work = match handler.take_notice()? {
                Some(work) => work,
                None => {
                    self.open.retain(|call| !call.responder.is_cancelled());
                    has_asked = true;
                    match self.open.len() {
                        0 => handler.work(size, Duration::ZERO)?,
                        taken => Work::Requests(handler.admit(size.saturating_sub(taken))?),
                    }
                }
            };
            match work {
                Work::Requests(requests) => {
                    self.open.extend(requests.into_iter().map(|(request, responder)| {
                        let state = begin(request, &responder);
                        BatchCall { state, responder, unsent: VecDeque::new(), end: None }
                    }));
                }
                Work::Resume(number) => {
                    self.paused.remove(&number).into_iter().for_each(|call| self.flush(call));
                }
                Work::Expired(_) => {}
            }
        }
        Ok(())
    }
}

impl Handler {
    /// Serves up to `size` calls at a time on this thread, until the handler is
    /// [retired](Self::retire) or has [drained](Self::drain).
    ///
    /// `begin` turns a request into its call's state, and `step` takes the whole batch one step on.
    /// Between steps, waiting requests take the places of calls that have ended or been cancelled.
    /// A call whose caller does not read sits out, and leaves its place to others meanwhile.
    ///
    /// ```no_run
    /// let handler = brokerd_client::Client::connect_default()?.service("countdown").handler()?;
    /// handler.serve_batches(8, |request, _| request.len(), |batch| {
    ///     for call in batch {
    ///         call.send(call.state.to_string());
    ///         match call.state {
    ///             0 => call.end(),
    ///             _ => call.state -= 1,
    ///         }
    ///     }
    /// })?;
    /// # brokerd_client::Result::<()>::Ok(())
    /// ```
    pub fn serve_batches<S, T: Outgoing>(
        &self,
        size: usize,
        mut begin: impl FnMut(Message, &Responder) -> S,
        mut step: impl FnMut(&mut [BatchCall<S, T>]),
    ) -> Result<()> {
        if !(1..=MAX_REQUEST_BATCH).contains(&size) {
            let advice = format!("give a size from 1 to {MAX_REQUEST_BATCH}");
            return Err(error!(Invalid, "a batch cannot have {size} calls; {advice}"));
        }
        let mut batch = Batch { open: Vec::new(), paused: HashMap::new() };
        loop {
            match batch.fill(self, size, &mut begin) {
                Err(error) if is_retirement(&error) => return Ok(()),
                filled => filled?,
            }
            let mut calls = mem::take(&mut batch.open);
            let placed = size.min(calls.len());
            step(&mut calls[..placed]);
            calls.into_iter().for_each(|call| batch.flush(call));
        }
    }
}

impl<S: fmt::Debug, T> fmt::Debug for BatchCall<S, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BatchCall").field("state", &self.state).finish_non_exhaustive()
    }
}
