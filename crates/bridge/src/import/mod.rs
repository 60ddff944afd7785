//! From a durable consumer to a local queue.
//!
//! Each message is put with a receipt, and stays in progress in JetStream until it is finished or
//! is a dead letter on disk. A session lasts as long as its connection to the daemon, so trouble
//! with NATS repeats no local work.

mod consumer;
mod feed;
mod importer;
mod leftovers;
mod pull;
mod window;

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use brokerd_client::{Fate, QueueInfo, Receipt};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::watch;
use tokio::time::timeout;

use self::importer::{Answer, Arrived, Importer, RETURN_DELAY};
use self::pull::{Pulls, Replaced};
use self::window::Window;
use crate::config::{Config, Consumer, Route};
use crate::local;
use crate::nats::Link;
use crate::objects::Bucket;
use crate::retry::{Retry, Stop};

/// Imports until the daemon or its queue goes, or until it is told to stop.
pub async fn session(
    config: &Config,
    route: &Route,
    consumer: &Consumer,
    link: &Link,
    retry: &Retry,
    stop: &Stop,
) -> Result<()> {
    let obstacle = |info: &QueueInfo| match info.shut_down {
        true => Some("it has been shut down"),
        // Messages that an earlier session left in the queue count against the window. Otherwise
        // each restart would import another window of them.
        false => (info.ready >= route.window).then_some("it has a whole window of messages"),
    };
    let Some(queue) = stop.unless(local::open(config, &route.queue, obstacle)).await else {
        return Ok(());
    };
    let queue = queue?;
    let importer = Importer {
        config,
        route,
        consumer,
        link,
        retry,
        stop,
        is_durable: queue.info()?.durable,
        queue,
        window: Window::default(),
        ack_wait: watch::Sender::new(consumer.ack_wait),
        stream_created: Cell::new(None),
        takes_pickles: Cell::new(None),
        complaints: Cell::new((std::time::Instant::now(), 0)),
    };
    let mut pulls = Pulls::open(link).await?;
    let (arrived, mut arrivals) = mpsc::unbounded_channel();
    let (finished, mut receipts) = mpsc::unbounded_channel();
    let ended = tokio::select! {
        failed = importer.stay_attached(&mut pulls, &arrived, &mut receipts) => failed,
        failed = importer.feed(&mut arrivals) => failed,
        failed = importer.collect_receipts(&finished) => failed,
        failed = importer.keep_in_progress() => failed,
        () = importer.wind_down() => Ok(()),
    };
    importer.close(pulls).await;
    ended
}

impl<'a> Importer<'a> {
    async fn stay_attached(
        &self,
        pulls: &mut Pulls,
        arrived: &UnboundedSender<Arrived<'a>>,
        receipts: &mut UnboundedReceiver<Vec<Receipt>>,
    ) -> Result<()> {
        loop {
            let attached = async {
                self.takes_pickles.set(self.consumer.pickle);
                let stream = self.attach().await?;
                let found = &stream.cached_info().config;
                let bucket = Rc::new(Bucket::beside(self.link, &self.config.streams, found));
                self.retry.announce(format_args!("importing from {:?}", self.route.subject));
                tokio::select! {
                    failed = self.pull_all(pulls, &stream, &bucket, arrived) => failed,
                    failed = self.settle_all(&bucket, receipts) => failed,
                }
            };
            let Err(error) = self.link.while_up(attached).await else { return Ok(()) };
            if error.is::<Replaced>() {
                // An answer about an old message would be taken for one about a new message.
                drop(self.window.remove_all());
                return Err(error);
            }
            self.retry.after(&error).await;
        }
    }

    /// This also notices at once that the daemon has gone.
    async fn collect_receipts(&self, finished: &UnboundedSender<Vec<Receipt>>) -> Result<()> {
        let client = self.queue.client();
        loop {
            finished.send(client.receipts_async().await?)?;
        }
    }

    async fn settle_all(
        &self,
        bucket: &Bucket<'_>,
        receipts: &mut UnboundedReceiver<Vec<Receipt>>,
    ) -> Result<()> {
        while let Some(batch) = receipts.recv().await {
            let take = |Receipt { number, fate, .. }| {
                if fate == Fate::DeadLettered && !self.is_durable {
                    // Another receipt comes when the dead letter has been dealt with.
                    self.window.set_aside(number);
                    return None;
                }
                Some((self.window.remove(number)?, fate))
            };
            // The whole batch leaves the window before any answer is sent. If sending failed, a
            // message still in the window would be reported as in progress for ever.
            for (held, fate) in batch.into_iter().filter_map(take).collect::<Vec<_>>() {
                if matches!(fate, Fate::Done | Fate::DeadLettered) {
                    self.finish(held, bucket).await?;
                } else {
                    self.answer(held.reply, Answer::GiveBack(RETURN_DELAY)).await?;
                }
            }
        }
        Ok(())
    }

    /// Tells JetStream of each message in the window at least twice within each `ack_wait`.
    async fn keep_in_progress(&self) -> Result<()> {
        let mut ack_wait = self.ack_wait.subscribe();
        loop {
            let pause = *ack_wait.borrow_and_update() / 5;
            let _ = timeout(pause, ack_wait.changed()).await;
            if self.link.is_up() {
                for reply in self.window.lingering() {
                    self.answer(reply, Answer::InProgress).await?;
                }
            }
        }
    }

    /// After the request to stop, gives local consumers a while to finish what they have.
    async fn wind_down(&self) {
        self.stop.requested().await;
        let emptied = self.window.shrink_until(|contents| contents.load().messages == 0);
        let _ = timeout(self.link.timeout, emptied).await;
    }

    /// Lets other importers have what is left, without a wait of `ack_wait`.
    async fn close(self, mut pulls: Pulls) {
        if self.link.is_up() {
            self.finish_pull(&mut pulls).await;
        }
        let give_back = async {
            for held in self.window.remove_all().filter(|_| self.link.is_up()) {
                let _ = self.answer(held.reply, Answer::GiveBack(Duration::ZERO)).await;
            }
        };
        let _ = timeout(self.link.timeout / 4, give_back).await;
        self.link.flush().await;
    }
}
