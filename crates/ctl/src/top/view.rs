//! Fits the summary and the panes to the terminal.

use console::{Alignment, Color, Style, pad_str, style};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::columns::{Column, Kind};
use super::events::Key;
use super::panes::{Choice, Pane};
use super::trends::Trends;
use crate::reading::Reading;
use crate::report;
use brokerd_units::format_size;

const GAP: u16 = 2;
const GAUGE_WIDTH: usize = 20;

/// Columns of this rank and higher make way for names of up to `LONG_NAME` cells.
const MINOR: u8 = 6;
const LONG_NAME: u16 = 40;

/// A pane's title and headings.
const PANE_HEAD: usize = 2;

/// The rows that a pane keeps while another has the focus.
const UNFOCUSED_ROWS: usize = 5;

pub struct View {
    choice: Choice,
    /// Why what is shown is out of date.
    pub trouble: Option<String>,
    /// The pane that scrolls, and its first row.
    focus: usize,
    offset: usize,
    /// How many rows it last had room for.
    page: usize,
}

impl View {
    pub fn new(choice: Choice) -> Self {
        Self { choice, trouble: None, focus: 0, offset: 0, page: 1 }
    }

    pub fn press(&mut self, key: Key) {
        let scrolled = |rows| self.offset.saturating_add_signed(rows);
        match key {
            Key::NextPane => (self.focus, self.offset) = (self.focus + 1, 0),
            Key::NextSort => (self.choice.sort, self.offset) = (self.choice.sort.next(), 0),
            Key::Lines(lines) => self.offset = scrolled(lines),
            Key::Pages(pages) => self.offset = scrolled(pages * self.page as isize),
            Key::Quit => {}
        }
    }

    /// A line for each row of the terminal: two of summary, the panes, and the footer.
    pub fn render(&mut self, trends: &Trends, width: u16, height: u16) -> Vec<String> {
        let mut lines = vec![daemon_line(&trends.reading), memory_line(&trends.reading, width)];
        let above_footer = usize::from(height).saturating_sub(1);
        let panes = self.choice.panes(trends);
        self.focus %= panes.len();
        let heights = share(&panes, self.focus, above_footer.saturating_sub(lines.len()));
        for (index, (pane, height)) in panes.iter().zip(heights).enumerate() {
            let (room, is_focused) = (height.saturating_sub(PANE_HEAD), index == self.focus);
            if is_focused {
                (self.page, self.offset) = (room, self.offset.min(pane.len.saturating_sub(room)));
            }
            let end = lines.len() + height;
            lines.extend(table(pane, is_focused.then_some(self.offset), width, room));
            lines.resize(end, String::new());
        }
        lines.resize(above_footer, String::new());
        lines.push(self.footer());
        lines
    }

    fn footer(&self) -> String {
        match &self.trouble {
            Some(trouble) => {
                coloured(Color::Red).bold().apply_to(report::escape(trouble)).to_string()
            }
            None => [("q", "quit"), ("tab", "next table"), ("↑↓", "scroll"), ("s", "sort")]
                .map(|(key, does)| format!("{} {}   ", style(key).bold(), style(does).dim()))
                .concat(),
        }
    }
}

/// Under `NO_COLOR` only the colours go. Bold and dim still show which pane has the focus.
fn coloured(colour: Color) -> Style {
    let is_wanted = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    if is_wanted { Style::new().fg(colour) } else { Style::new() }
}

/// The height of each pane. All get a few rows if they can, and the focused one is served first.
fn share(panes: &[Pane<'_>], focus: usize, height: usize) -> Vec<usize> {
    let (mut heights, mut left) = (vec![0; panes.len()], height);
    for most_rows in [UNFOCUSED_ROWS, usize::MAX] {
        for index in (focus..panes.len()).chain(0..focus) {
            // The extra row is a blank line before the next pane.
            let wanted = PANE_HEAD + (panes[index].len + 1).min(most_rows) - heights[index];
            if index == focus || heights[index] + left > PANE_HEAD {
                heights[index] += wanted.min(left);
                left -= wanted.min(left);
            }
        }
    }
    heights
}

/// The columns that fit in `width`, each with its index in the pane. The first is the name.
fn fit(pane: &Pane<'_>, width: u16) -> Vec<(usize, Column)> {
    let mut columns: Vec<_> = pane.columns.iter().copied().enumerate().collect();
    let widest = (0..pane.len).map(|row| pane.cell(row, 0).width()).max().unwrap_or(0) as u16;
    let (least, mut left) = (columns[0].1.width, width);
    columns.sort_by_key(|(_, column)| column.rank);
    columns.retain(|(_, column)| {
        let for_names = if column.rank < MINOR { least } else { widest.clamp(least, LONG_NAME) };
        let cost = if column.kind == Kind::Name { 0 } else { column.width + GAP };
        let fits = cost == 0 || left >= for_names + cost;
        left -= if fits { cost } else { 0 };
        fits
    });
    columns[0].1.width = left.min(widest.max(least));
    columns.sort_by_key(|(index, _)| *index);
    columns
}

/// A pane's title, its headings and at most `room` rows. Only the focused pane has an `offset`.
fn table(pane: &Pane<'_>, offset: Option<usize>, width: u16, room: usize) -> Vec<String> {
    let columns = fit(pane, width);
    let first = offset.unwrap_or(0);
    let end = pane.len.min(first + room);
    let title = match end - first {
        shown if shown == pane.len => format!("{} ({shown}) ", pane.title),
        _ => format!("{} ({} to {end} of {}) ", pane.title, first + 1, pane.len),
    };
    let rule = "─".repeat(usize::from(width).saturating_sub(title.width()));
    let look = if offset.is_some() { coloured(Color::Cyan).bold() } else { Style::new().dim() };

    let gap = " ".repeat(GAP.into());
    let headings: Vec<_> = columns.iter().map(|(_, it)| pad(it.heading.into(), it)).collect();
    let row = |row| {
        let cell = |(index, column): &(usize, Column)| match pad(pane.cell(row, *index), column) {
            text if column.kind == Kind::Sparkline => {
                coloured(Color::Cyan).apply_to(text).to_string()
            }
            text => text,
        };
        columns.iter().map(cell).collect::<Vec<_>>().join(&gap)
    };
    let head = [look.apply_to(title + &rule), style(headings.join(&gap)).bold()];
    head.iter().map(ToString::to_string).chain((first..end).map(row)).collect()
}

/// Makes a cell as wide as its column.
fn pad(text: String, column: &Column) -> String {
    let width = column.width.into();
    let side = if column.kind == Kind::Number { Alignment::Right } else { Alignment::Left };
    pad_str(&shorten(text, width), width, side, None).into_owned()
}

/// Drops the middle of a text that is too wide, because names often differ only at their ends.
fn shorten(text: String, width: usize) -> String {
    if text.width() <= width {
        return text;
    }
    let within = |mut room: usize| {
        move |c: &char| {
            room.checked_sub(c.width().unwrap_or(0)).inspect(|rest| room = *rest).is_some()
        }
    };
    let start: String = text.chars().take_while(within(width / 2)).collect();
    let end: Vec<_> = text.chars().rev().take_while(within(width.saturating_sub(1) / 2)).collect();
    start.chars().chain(['…']).chain(end.into_iter().rev()).collect()
}

fn daemon_line(Reading { namespace, status, .. }: &Reading) -> String {
    let facts = [
        format!("namespace {namespace}"),
        format!("up {}", report::age(status.uptime_us)),
        report::count(status.clients, "client"),
        report::count(status.objects, "object"),
        format!("pid {}", status.pid),
    ];
    let name = report::escape(&format!("brokerd {}  ", status.version));
    format!("{}{}", style(name).bold(), report::escape(&facts.join("  ")))
}

fn memory_line(reading: &Reading, width: u16) -> String {
    let arena = &reading.status.arena;
    let share = (arena.used_bytes as f64 / arena.budget_bytes as f64).min(1.0);
    let colour = match share {
        ..0.5 => Color::Green,
        ..0.75 => Color::Yellow,
        // Backlogs get no more than three quarters.
        _ => Color::Red,
    };
    let gauge = GAUGE_WIDTH.min(usize::from(width) / 6);
    let filled = (share * gauge as f64).ceil() as usize;
    let [used, budget, live, resident] =
        [arena.used_bytes, arena.budget_bytes, arena.live_bytes, arena.resident_bytes]
            .map(format_size);
    let waiting = match arena.waiting {
        0 => String::new(),
        requests => format!("  {} waiting", report::count(requests, "request")),
    };
    let spilled = match arena.spilled_bytes {
        0 => String::new(),
        bytes => format!("  spilled {}", format_size(bytes)),
    };
    format!(
        "{} {}{} {used} of {budget} ({:.0}%){}{spilled}  live {live}  resident {resident}",
        style("memory").bold(),
        coloured(colour).apply_to("█".repeat(filled)),
        style("░".repeat(gauge - filled)).dim(),
        100.0 * share,
        coloured(Color::Red).bold().apply_to(waiting),
    )
}

/// The summary and every row, for a pipe or a file.
pub fn plain_text(trends: &Trends, choice: &Choice) -> String {
    let reading = &trends.reading;
    let mut text = format!("{}\n{}\n", daemon_line(reading), memory_line(reading, u16::MAX));
    for pane in choice.panes(trends) {
        let shown = pane.columns.iter().enumerate().filter(|(_, c)| c.kind != Kind::Sparkline);
        let (indices, columns): (Vec<usize>, Vec<&Column>) = shown.unzip();
        let headings = columns.iter().map(|column| column.heading.to_owned()).collect();
        let rows = (0..pane.len).map(|row| indices.iter().map(|&at| pane.cell(row, at)).collect());
        let rows: Vec<Vec<_>> = [headings].into_iter().chain(rows).collect();
        let right_aligned: Vec<_> = columns.iter().map(|c| c.kind == Kind::Number).collect();
        text += &format!("\n{}\n{}", pane.title, report::align(&rows, &right_aligned));
    }
    text
}
