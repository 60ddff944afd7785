//! `object put`.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Duration;

use brokerd_client::{Client, ErrorKind, Outgoing, Ref};
use clap::Args;

use crate::failure::{Failure, Result};
use crate::global::Global;
use crate::input::{Limit, Source};
use crate::progress::{Goal, Progress, STEP_BYTES};
use brokerd_units::parse_duration;

/// A smaller file gains little from being read in place, and in /proc or /sys misstates its size.
const IN_PLACE_BYTES: u64 = 1 << 20;

#[derive(Args)]
pub struct Put {
    /// The name, which keeps the object until it is deleted
    name: String,
    /// The value; "-" is standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Take the name from any object that has it
    #[arg(long)]
    replace: bool,
    /// Give up when there has been no room for this long [default: wait]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

impl Put {
    pub fn run(self, client: &Client, global: &Global) -> Result<()> {
        self.check_name(client)?;
        let (source, limit) = (Source::find(&self.file)?, Limit::new(client.budget(), None));
        let object = match source.size {
            Some(size @ IN_PLACE_BYTES..) => {
                limit.admit(&source, size)?;
                self.store_in_place(client, &source, size)?
            }
            _ => self.store(client, source.read_all(limit)?)?,
        };
        // A value that was refused has become a failure, which must not get the name.
        object.get()?;
        if self.replace { object.take_name(&self.name) } else { object.set_name(&self.name) }?;
        global.report(&object.info()?, || format!("{}\n", object.handle()))
    }

    /// Refuses a name before any input is read.
    fn check_name(&self, client: &Client) -> Result<()> {
        match client.named(&self.name) {
            Ok(_) if !self.replace => Err(Failure::error(format!(
                "there is an object {:?} already; delete it, or give --replace",
                self.name
            ))),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn store(&self, client: &Client, value: impl Outgoing) -> Result<Ref> {
        Ok(match self.timeout {
            Some(timeout) => client.put_timeout(value, timeout),
            None => client.put(value),
        }?)
    }

    fn store_in_place(&self, client: &Client, source: &Source<'_>, size: u64) -> Result<Ref> {
        let (file, outcome) = (source.open()?, RefCell::new(Ok(())));
        let object = self.store(client, Contents { file: &file, size, outcome: &outcome })?;
        source.reading(outcome.into_inner())?;
        source.check_end(&file, size, "store")?;
        Ok(object)
    }
}

/// A file that is read straight into the arena.
struct Contents<'a> {
    file: &'a File,
    size: u64,
    outcome: &'a RefCell<io::Result<()>>,
}

impl Outgoing for Contents<'_> {
    fn size(&self) -> usize {
        self.size as usize
    }

    fn write_to(&self, out: &mut [u8]) {
        let (mut file, mut progress) = (self.file, Progress::new(Goal::Bytes(self.size), false));
        *self.outcome.borrow_mut() = (out.chunks_mut(STEP_BYTES))
            .try_for_each(|step| file.read_exact(step).map(|()| progress.advance(0, step.len())));
    }
}
