//! `top`: a live view of queues, clients and memory.

mod columns;
mod events;
mod panes;
mod screen;
mod trends;
mod view;

use std::io::{self, IsTerminal};
use std::thread;
use std::time::{Duration, Instant};

use brokerd_client::Client;
use clap::Args;
use serde_json::json;
use signal_hook::consts::{SIGTSTP, SIGWINCH};
use signal_hook::low_level::emulate_default_handler;

use self::events::{Event, Key};
use self::panes::{Choice, Sort};
use self::screen::Screen;
use self::trends::Trends;
use self::view::View;
use super::failure::{Context, Result};
use super::global::Global;
use super::reading::Reading;
use super::report;
use brokerd_units::parse_duration;

const MIN_INTERVAL: Duration = Duration::from_millis(50);
const MAX_INTERVAL: Duration = Duration::from_secs(3600);

/// How late a reading may be before the view says so.
const MAX_LATENESS: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Top {
    /// Show only what has this text in its name
    filter: Option<String>,
    /// How often to ask the daemon
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = parse_interval)]
    interval: Duration,
    /// Which queues come first
    #[arg(long, value_name = "ORDER", default_value = "rate")]
    sort: Sort,
}

fn parse_interval(text: &str) -> std::result::Result<Duration, String> {
    Some(parse_duration(text)?)
        .filter(|interval| (MIN_INTERVAL..=MAX_INTERVAL).contains(interval))
        .ok_or_else(|| format!("{text:?} is out of range; choose from 50ms to 1h"))
}

impl Top {
    pub fn run(self, global: &Global) -> Result<()> {
        let client = global.connect("top")?;
        let trends = Trends::new(Reading::take(&client)?);
        let choice = Choice { filter: self.filter.unwrap_or_default(), sort: self.sort };
        if global.json || !io::stdout().is_terminal() {
            return report_once(&client, trends, &choice, self.interval, global);
        }
        watch(client, trends, choice, self.interval, global).cannot("use the terminal")
    }
}

/// Prints what happened in one interval.
fn report_once(
    client: &Client,
    mut trends: Trends,
    choice: &Choice,
    interval: Duration,
    global: &Global,
) -> Result<()> {
    thread::sleep(interval);
    trends.advance(Reading::take(client)?);
    let mut value = json!(trends.reading);
    value["queues"] = json!(choice.queues(&trends));
    value["clients"] = json!(choice.clients(&trends));
    global.report(&value, || view::plain_text(&trends, choice))
}

fn watch(
    client: Client,
    mut trends: Trends,
    choice: Choice,
    interval: Duration,
    global: &Global,
) -> io::Result<()> {
    let events = events::start(client, interval, global.clone())?;
    let (mut screen, mut view) = (Screen::enter()?, View::new(choice));
    let mut heard_at = Instant::now();
    loop {
        screen.draw(|width, height| view.render(&trends, width, height))?;
        match events.recv_timeout(interval + MAX_LATENESS) {
            Ok(Event::Reading(Ok(reading))) => {
                trends.advance(*reading);
                (view.trouble, heard_at) = (None, Instant::now());
            }
            Ok(Event::Reading(Err(failure))) => view.trouble = Some(failure.message),
            Ok(Event::Key(Key::Quit)) => return Ok(()),
            Ok(Event::Key(key)) => view.press(key),
            Ok(Event::Signal(SIGWINCH)) => {}
            Ok(Event::Signal(signal)) => {
                drop(screen);
                emulate_default_handler(signal)?;
                debug_assert_eq!(signal, SIGTSTP, "the others end the process");
                screen = Screen::enter()?;
            }
            Err(_) => {
                let silence = report::age(heard_at.elapsed().as_micros() as u64);
                view.trouble = Some(format!("the daemon has not answered for {silence}"));
            }
        }
    }
}
