//! `get` and `subscribe`.

mod output;

use std::io::{self, IsTerminal};
use std::time::Duration;

use brokerd_client::{ErrorKind, Queue, Settings};
use clap::{Args, value_parser};

use self::output::{Format, Output};
use super::consume::{self, Next};
use super::failure::{Failure, Result};
use super::global::Global;
use super::interrupt::Interrupt;
use super::progress::{Goal, Progress};
use super::reconnect::{Consumer, WhenGone};
use super::report;
use super::settings::SettingFlags;
use brokerd_units::parse_duration;

#[derive(Args)]
pub struct Get {
    /// The queue, which is created if need be by a get that may wait
    queue: String,
    /// Take this many messages [default: 1]
    #[arg(short = 'n', long, value_name = "N", group = "amount")]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Take messages until none is ready
    #[arg(long, group = "amount")]
    all: bool,
    /// Take messages until the queue is shut down
    #[arg(long, short, group = "amount")]
    follow: bool,
    /// Take messages until the epoch ends
    #[arg(long, group = "amount")]
    epoch: bool,
    #[command(flatten)]
    delivery: Delivery,
}

#[derive(Args)]
pub struct Subscribe {
    /// The topic, which is created on first use
    topic: String,
    /// Stop after this many messages [default: never]
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Share the messages with all subscribers that name this group, which lasts until it is deleted
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Keep the group on disk, so that a publish returns once it is synced
    #[arg(long, requires = "group")]
    durable: bool,
    #[command(flatten)]
    delivery: Delivery,
    #[command(flatten)]
    settings: SettingFlags,
}

#[derive(Args)]
struct Delivery {
    /// Write a newline after each payload
    #[arg(long)]
    lines: bool,
    /// Give up when no message has come for this long; 0 does not wait
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Fail when the daemon goes, where `get --follow` and `subscribe` would wait for the next
    #[arg(long)]
    no_reconnect: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Until {
    Count(u64),
    Empty,
    EpochEnd,
    End,
}

impl Get {
    pub fn run(self, global: &Global) -> Result<()> {
        let until = match self {
            Self { all: true, .. } => Until::Empty,
            Self { epoch: true, .. } => Until::EpochEnd,
            Self { follow: true, .. } => Until::End,
            Self { count, .. } => Until::Count(count.unwrap_or(1)),
        };
        let output = self.delivery.output(global)?;
        let waits = self.delivery.timeout(until) != Some(Duration::ZERO);
        let consumer = Consumer::of_queue(global, "get", &self.queue, waits)?;
        let when_gone = if self.follow { self.delivery.when_gone() } else { WhenGone::Fail };
        self.delivery.run(consumer, when_gone, &format!("queue {:?}", self.queue), until, output)
    }
}

impl Subscribe {
    pub fn run(self, global: &Global) -> Result<()> {
        let output = self.delivery.output(global)?;
        let output = if self.group.is_some() { output } else { output.ignoring_the_reader() };
        let (name, mut settings) = (format!("topic {:?}", self.topic), self.settings.settings());
        settings.durable = self.durable.then_some(true);
        let consumer = Consumer::open(global, "subscribe", move |client, is_first| {
            let topic = client.topic(&self.topic)?;
            match &self.group {
                Some(group) => match topic.subscribe_group(group, &settings) {
                    // It has been updated since.
                    Err(error) if !is_first && error.kind() == ErrorKind::Conflict => {
                        topic.subscribe_group(group, &Settings::new())
                    }
                    opened => opened,
                },
                None => topic.subscribe(&settings),
            }
        })?;
        let until = self.count.map_or(Until::End, Until::Count);
        self.delivery.run(consumer, self.delivery.when_gone(), &name, until, output)
    }
}

impl Delivery {
    fn output(&self, global: &Global) -> Result<Output> {
        Output::stdout(match (global.json, self.lines) {
            (true, _) => Format::Json,
            (false, true) => Format::Lines,
            (false, false) => Format::Raw,
        })
    }

    fn timeout(&self, until: Until) -> Option<Duration> {
        self.timeout.or((until == Until::Empty).then_some(Duration::ZERO))
    }

    fn when_gone(&self) -> WhenGone {
        if self.no_reconnect { WhenGone::Fail } else { WhenGone::Wait(self.timeout) }
    }

    fn run(
        &self,
        mut consumer: Consumer,
        when_gone: WhenGone,
        name: &str,
        until: Until,
        output: Output,
    ) -> Result<()> {
        let goal = match until {
            Until::Count(count @ 2..) => Goal::Messages(count),
            Until::Empty => Goal::Messages(consumer.queue()?.len()?),
            _ => Goal::Unknown,
        };
        // An endless stream into a pipe is probably being filtered and watched.
        let watched = io::stdout().is_terminal() || (until == Until::End && output.is_pipe());
        let (interrupt, mut progress) = (Interrupt::catch()?, Progress::new(goal, watched));
        let copied = consumer.run(when_gone, &interrupt, |queue| {
            self.copy(queue, name, until, &output, &mut progress, &interrupt)
        });
        drop(progress);
        interrupt.pass_on();
        copied.map(drop)
    }

    fn copy(
        &self,
        queue: &Queue,
        name: &str,
        until: Until,
        output: &Output,
        progress: &mut Progress,
        interrupt: &Interrupt,
    ) -> Result<()> {
        let timeout = self.timeout(until);
        loop {
            let taken = progress.tally.messages;
            let wanted = match until {
                Until::Count(count) if count == taken => return Ok(()),
                Until::Count(count) => output.batch_size(taken).min(count - taken),
                _ => output.batch_size(taken),
            };
            let why = match (consume::next(queue, wanted as usize, timeout, interrupt)?, until) {
                (Next::Claims(claims), _) => {
                    output.deliver(claims, progress, interrupt)?;
                    continue;
                }
                (Next::Interrupted, _) | (Next::EpochEnd, Until::EpochEnd) => return Ok(()),
                (Next::EpochEnd, _) => continue,
                (Next::Unanswered(_), _) if self.timeout.is_none() => continue,
                // Status 0 or 1 would say that the queue has been drained.
                (Next::Unanswered(error), Until::Empty) => return Err(Failure::error(error)),
                (Next::Unanswered(error), _) => return Err(error.into()),
                (Next::End, Until::End) => return Ok(()),
                (Next::End, Until::EpochEnd) | (_, Until::Empty) if taken > 0 => return Ok(()),
                (Next::End, _) => format!("{name} is shut down, and has no more messages"),
                (Next::TimedOut, _) if queue.info()?.paused => format!("{name} is paused"),
                (Next::TimedOut, _) => match timeout.filter(|timeout| !timeout.is_zero()) {
                    Some(time) => {
                        format!("no message came on {name} for {}", report::duration(time))
                    }
                    None => format!("{name} has no message ready"),
                },
            };
            return Err(match taken {
                0 => Failure::nothing(why),
                _ => Failure::nothing(why)
                    .noting(format!("after {}", report::count(taken, "message"))),
            });
        }
    }
}
