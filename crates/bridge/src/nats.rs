//! A connection to NATS, which reconnects by itself.

use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, ensure};
use async_nats::connection::State;
use async_nats::jetstream::{self, Context};
use async_nats::{Client, ConnectErrorKind, ConnectOptions, Event};
use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::config::{Login, Nats};
use crate::retry::{Retry, backoff, printable};

const LOOK_INTERVAL: Duration = Duration::from_millis(25);

pub const UNTRUSTED_PICKLE: &str = "it is a pickle, which can run code in Python workers, and the \
    route takes none; make the servers require a login and give the bridge one, or trust every \
    publisher with `pickle = true` in the route";

pub struct Link {
    pub client: Client,
    pub jetstream: Context,
    /// How long the server may take over an answer.
    pub timeout: Duration,
    disconnections: watch::Receiver<()>,
}

impl Link {
    /// Tries until a server admits it.
    pub async fn connect(config: &Nats) -> Self {
        let retry = Retry::default();
        loop {
            match Self::try_connect(config).await {
                Ok(link) => return link,
                Err(error) => retry.after(&error).await,
            }
        }
    }

    async fn try_connect(config: &Nats) -> Result<Self> {
        let (disconnected, disconnections) = watch::channel(());
        let options = options(config)?.event_callback(move |event| {
            if event == Event::Disconnected {
                disconnected.send_replace(());
            }
            log(&event);
            async {}
        });
        let client = options.connect(config.servers.as_slice()).await.map_err(|error| {
            anyhow!("cannot connect to NATS at {}: {error}", config.servers.join(", "))
        })?;
        let mut jetstream = jetstream::new(client.clone());
        jetstream.set_timeout(config.timeout);
        Ok(Self { client, jetstream, timeout: config.timeout, disconnections })
    }

    pub fn is_up(&self) -> bool {
        self.client.connection_state() == State::Connected
    }

    pub async fn up(&self) {
        while !self.is_up() {
            sleep(LOOK_INTERVAL).await;
        }
    }

    /// Does `work` once there is a connection, and gives it up if that is lost: what was on its way
    /// then may never be answered.
    pub async fn while_up<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.up().await;
        let mut disconnections = self.disconnections.clone();
        disconnections.mark_unchanged();
        tokio::select! {
            result = work => result,
            _ = disconnections.changed() => Err(anyhow!("the connection to NATS was lost")),
        }
    }

    /// Gives what has been published a moment to leave.
    pub async fn flush(&self) {
        if self.is_up() {
            let _ = timeout(self.timeout / 4, self.client.flush()).await;
        }
    }
}

/// Whether the servers turn away a client that has no login and no certificate.
///
/// Only trying it tells: a server that asks for neither ignores both, and one with `no_auth_user`
/// takes a login but does not need one.
pub async fn requires_authentication(config: &Nats) -> Result<bool> {
    if matches!(config.login, Login::None) && config.identity.is_none() {
        return Ok(false);
    }
    let attempts = config.servers.iter().map(|server| anonymous(config).connect(server));
    let mut is_refused = false;
    for attempt in join_all(attempts).await {
        let Err(error) = attempt else { return Ok(false) };
        // A missing certificate shows only as an alert in the TLS handshake.
        is_refused |= error.kind() == ConnectErrorKind::AuthorizationViolation
            || error.to_string().contains("received fatal alert");
    }
    ensure!(is_refused, "no server has said whether it needs a login");
    Ok(true)
}

fn anonymous(config: &Nats) -> ConnectOptions {
    let mut options = ConnectOptions::new()
        .name("brokerd-bridge")
        .connection_timeout(config.timeout)
        .ping_interval(config.timeout)
        // The first attempt has the number 1, and does not wait.
        .reconnect_delay_callback(|attempt| attempt.checked_sub(2).map_or(Duration::ZERO, backoff))
        .require_tls(config.requires_tls);
    if let Some(authority) = &config.ca_file {
        options = options.add_root_certificates(authority.clone());
    }
    options
}

fn options(config: &Nats) -> Result<ConnectOptions> {
    let mut options = anonymous(config);
    if let Some((certificate, key)) = config.identity.clone() {
        options = options.add_client_certificate(certificate, key);
    }
    Ok(match &config.login {
        Login::None => options,
        Login::Password { user, password } => {
            options.user_and_password(user.clone(), password.clone())
        }
        Login::Token(token) => options.token(token.clone()),
        Login::Nkey(seed) => options.nkey(seed.clone()),
        Login::Credentials(text) => options.credentials(text).context("bad credentials")?,
    })
}

fn log(event: &Event) {
    match event {
        Event::Connected => tracing::info!("connected to NATS"),
        Event::Disconnected => tracing::warn!("disconnected from NATS"),
        Event::Draining | Event::Closed => {}
        other => tracing::warn!("NATS: {}", printable(other)),
    }
}
