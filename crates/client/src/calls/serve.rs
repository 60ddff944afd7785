//! Serving with iterators, which are set aside while their callers do not read.

use std::collections::HashMap;
use std::fmt::Display;
use std::time::Duration;

use super::handler::is_retirement;
use super::{Handler, Responder, Work};
use crate::{Message, Outgoing, Result};

struct Job<T, I> {
    responder: Responder,
    responses: I,
    /// A response that has been made, and has no room yet.
    next: Option<T>,
}

impl Handler {
    /// Serves requests on this thread until the handler is [retired](Self::retire), or has
    /// [drained](Self::drain).
    ///
    /// `respond` turns a request into its responses, of which an error is the last. While a caller
    /// does not read, its iterator waits and others are served. A cancelled call's is dropped.
    ///
    /// ```no_run
    /// let handler = brokerd_client::Client::connect_default()?.service("bytes").handler()?;
    /// handler.serve(|request, _| (0..request.len()).map(move |at| Ok::<_, String>([request[at]])))?;
    /// # brokerd_client::Result::<()>::Ok(())
    /// ```
    ///
    /// To serve several requests at once, run it on several threads, each with its own handler.
    pub fn serve<T, E, I>(&self, mut respond: impl FnMut(Message, &Responder) -> I) -> Result<()>
    where
        T: Outgoing,
        E: Display,
        I: IntoIterator<Item = Result<T, E>>,
    {
        let mut paused = HashMap::new();
        loop {
            let job = match self.work(1, Duration::ZERO) {
                Ok(Work::Requests(mut requests)) => requests.pop().map(|(request, responder)| {
                    let responses = respond(request, &responder).into_iter();
                    Job { responder, responses, next: None }
                }),
                Ok(Work::Resume(call)) => paused.remove(&call),
                Ok(Work::Expired(_)) => None,
                Err(error) if is_retirement(&error) => return Ok(()),
                Err(error) => return Err(error),
            };
            let Some(mut job) = job else { continue };
            match self.advance(&mut job) {
                Ok(true) => drop(paused.insert(job.responder.number(), job)),
                Ok(false) => {}
                // If the connection has ended, the next wait says so.
                Err(error) => drop(job.responder.fail(error.message())),
            }
        }
    }

    /// Sends a job's responses until they end, or it has to be paused. True if it has been.
    fn advance<T: Outgoing, E: Display>(
        &self,
        Job { responder, responses, next }: &mut Job<T, impl Iterator<Item = Result<T, E>>>,
    ) -> Result<bool> {
        loop {
            let response = match next.take().map(Ok).or_else(|| responses.next()) {
                Some(Ok(response)) => response,
                Some(Err(error)) => return responder.fail(&error.to_string()).map(|()| false),
                None => return responder.end().map(|()| false),
            };
            if responder.has_room(&response)? {
                self.connection().block_on(responder.send_async(&response))?;
            } else {
                *next = Some(response);
            }
            if next.is_some() || self.must_yield() {
                return responder.pause().map(|()| true);
            }
        }
    }
}
