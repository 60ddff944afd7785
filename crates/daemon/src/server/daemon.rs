//! A daemon inside another program.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use super::error::Context;
use super::event_loop::EventLoop;
use super::manager::Manager;
use super::{Config, Error};

/// A daemon that runs on a thread of this program, until it is dropped.
#[derive(Debug)]
pub struct Daemon {
    socket: PathBuf,
    trigger: UnixStream,
    thread: Option<JoinHandle<Result<(), Error>>>,
}

impl Daemon {
    /// Starts a daemon. Clients can connect as soon as this returns.
    pub fn start(config: Config) -> Result<Self, Error> {
        let (stop, trigger) = UnixStream::pair().cannot("make a pipe")?;
        let (socket, (ready, is_ready)) = (config.socket.clone(), mpsc::channel());
        let run = move || {
            let event_loop = EventLoop::new(config, stop, Manager::default())?;
            let _ = ready.send(());
            event_loop.run().map(drop)
        };
        let thread =
            thread::Builder::new().name("brokerd".into()).spawn(run).cannot("start a thread")?;
        let mut daemon = Self { socket, trigger, thread: Some(thread) };
        match is_ready.recv() {
            Ok(()) => Ok(daemon),
            Err(_) => daemon.join().map(|()| daemon),
        }
    }

    /// Where it listens.
    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// Stops it, as dropping it does, and tells whether it had failed.
    pub fn stop(mut self) -> Result<(), Error> {
        self.join()
    }

    fn join(&mut self) -> Result<(), Error> {
        let _ = self.trigger.shutdown(Shutdown::Both);
        let Some(thread) = self.thread.take() else { return Ok(()) };
        thread.join().unwrap_or_else(|_| Err(Error::new("the daemon's thread panicked")))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.join();
    }
}
