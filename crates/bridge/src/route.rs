//! The thread of one route.

use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use tokio::runtime::{self, Runtime};
use tokio::sync::{oneshot, watch};

use crate::config::{Config, Direction, Kind, Role, Route, Share};
use crate::nats::Link;
use crate::peers::Site;
use crate::retry::{Retry, Stop};
use crate::{export, import, objects, services, tasks};

pub fn runtime() -> Result<Runtime> {
    runtime::Builder::new_current_thread().enable_all().build().context("cannot start a runtime")
}

/// Starts the route with this index among the [descriptions](Config::descriptions). The
/// result is ready once its thread has ended, however it did.
pub fn spawn(
    config: Arc<Config>,
    index: usize,
    stopping: watch::Receiver<bool>,
) -> Result<oneshot::Receiver<()>> {
    let (runtime, (alive, end)) = (runtime()?, oneshot::channel());
    let body = move || {
        let stop = Stop(stopping);
        if let Some(route) = config.routes.get(index) {
            let _span = tracing::info_span!("route", queue = route.queue).entered();
            runtime.block_on(run(&config, route, &stop));
        } else {
            let share = &config.shares[index - config.routes.len()];
            let _span = tracing::info_span!("route", name = share.name).entered();
            runtime.block_on(run_share(&config, share, &stop));
        }
        drop(alive);
    };
    thread::Builder::new().name("route".into()).spawn(body).context("cannot start a thread")?;
    Ok(end)
}

async fn run(config: &Config, route: &Route, stop: &Stop) {
    let Some(link) = stop.unless(Link::connect(&config.nats)).await else { return };
    tokio::select! {
        () = run_sessions(config, route, &link, stop) => {}
        _ = objects::keep_swept(config, route, &link) => {}
    }
}

/// Runs one session after another. Each leaves every message with one side or with both.
async fn run_sessions(config: &Config, route: &Route, link: &Link, stop: &Stop) {
    let retry = Retry::default();
    loop {
        let ended = match &route.direction {
            Direction::Export => export::session(config, route, link, &retry, stop).await,
            Direction::Import(consumer) => {
                import::session(config, route, consumer, link, &retry, stop).await
            }
        };
        let Err(error) = ended else { return };
        if stop.unless(retry.after(&error)).await.is_none() {
            return;
        }
    }
}

async fn run_share(config: &Config, share: &Share, stop: &Stop) {
    let Some(link) = stop.unless(Link::connect(&config.nats)).await else { return };
    let retry = Retry::default();
    while stop.unless(link.up()).await.is_some() {
        let meetings = async { meet(&Site::open(config, share, &link, stop)?, &retry).await };
        let Err(error) = link.while_up(meetings).await else { break };
        stop.unless(retry.after(&error)).await;
    }
    link.flush().await;
}

async fn meet(site: &Site<'_>, retry: &Retry) -> Result<()> {
    let (ids, places, roster) = Default::default();
    match (site.share.kind, site.share.role) {
        (Kind::Service, Role::Offer) => {
            let session = async |to, from| services::offer::session(site, &ids, to, from).await;
            site.meet(retry, session).await
        }
        (Kind::Service, Role::Use) => {
            let session = async |to, from| services::proxy::session(site, &places, to, from).await;
            site.meet(retry, session).await
        }
        (Kind::Tasks, Role::Offer) => {
            site.meet(retry, async |to, from| tasks::offer::session(site, to, from).await).await
        }
        (Kind::Tasks, Role::Use) => {
            let session = async |to, from| tasks::proxy::session(site, &roster, to, from).await;
            site.meet(retry, session).await
        }
    }
}
