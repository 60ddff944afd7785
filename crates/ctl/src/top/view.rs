//! Fits the summary and the panes to the terminal.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Row, Table};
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
const GLIMPSE: usize = 5;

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

    pub fn render(&mut self, frame: &mut Frame<'_>, trends: &Trends) {
        let parts = [1, 1].map(Constraint::Length).into_iter();
        let parts = parts.chain([Constraint::Fill(1), Constraint::Length(1)]);
        let [daemon, memory, mut rest, footer] = Layout::vertical(parts).areas(frame.area());
        frame.render_widget(daemon_line(&trends.reading), daemon);
        frame.render_widget(memory_line(&trends.reading, memory.width), memory);
        frame.render_widget(self.footer(), footer);

        let panes = self.choice.panes(trends);
        self.focus %= panes.len();
        let heights = share(&panes, self.focus, rest.height.into());
        for (index, (pane, height)) in panes.iter().zip(heights).enumerate() {
            let (room, is_focused) = (height.saturating_sub(PANE_HEAD), index == self.focus);
            if is_focused {
                (self.page, self.offset) = (room, self.offset.min(pane.len.saturating_sub(room)));
            }
            let area = Rect { height: height as u16, ..rest };
            frame.render_widget(table(pane, is_focused.then_some(self.offset), area), area);
            rest.y += area.height;
        }
    }

    fn footer(&self) -> Line<'static> {
        match &self.trouble {
            Some(trouble) => Line::from(report::escape(trouble)).red().bold(),
            None => [("q", "quit"), ("tab", "next table"), ("↑↓", "scroll"), ("s", "sort")]
                .into_iter()
                .flat_map(|(key, does)| [key.bold(), format!(" {does}   ").dim()])
                .collect(),
        }
    }
}

/// The height of each pane. The focused one comes first, but leaves the others a glimpse if it can.
fn share(panes: &[Pane<'_>], focus: usize, height: usize) -> Vec<usize> {
    let (mut heights, mut left) = (vec![0; panes.len()], height);
    for most_rows in [GLIMPSE, usize::MAX] {
        for index in (focus..panes.len()).chain(0..focus) {
            // One line more sets it off from the next.
            let wanted = PANE_HEAD + (panes[index].len + 1).min(most_rows) - heights[index];
            if index == focus || heights[index] + left > PANE_HEAD {
                heights[index] += wanted.min(left);
                left -= wanted.min(left);
            }
        }
    }
    heights
}

/// The columns that fit in `width`, each with its place in the pane. The first is the name.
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
    columns.sort_by_key(|(place, _)| *place);
    columns
}

/// Only the focused pane has an `offset`.
fn table(pane: &Pane<'_>, offset: Option<usize>, area: Rect) -> Table<'static> {
    let columns = fit(pane, area.width);
    let first = offset.unwrap_or(0);
    let end = pane.len.min(first + usize::from(area.height).saturating_sub(PANE_HEAD));
    let align = |text: String, column: &Column| match column.kind {
        Kind::Name | Kind::Text => Line::from(shorten(text, column.width.into())),
        Kind::Number => Line::from(text).right_aligned(),
        Kind::Sparkline => Line::from(text).cyan(),
    };
    let headings = columns.iter().map(|(_, column)| align(column.heading.into(), column).reset());
    let rows = (first..end).map(|row| {
        Row::new(columns.iter().map(|(place, column)| align(pane.cell(row, *place), column)))
    });

    let title = match end - first {
        shown if shown == pane.len => format!("{} ({shown}) ", pane.title),
        _ => format!("{} ({} to {end} of {}) ", pane.title, first + 1, pane.len),
    };
    let style = if offset.is_some() { Style::new().cyan().bold() } else { Style::new().dim() };
    Table::new(rows, columns.iter().map(|(_, column)| column.width))
        .column_spacing(GAP)
        .header(Row::new(headings.map(Stylize::bold)))
        .block(Block::new().borders(Borders::TOP).border_style(style).title(title))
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

fn daemon_line(Reading { namespace, status, .. }: &Reading) -> Line<'static> {
    let facts = [
        format!("namespace {namespace}"),
        format!("up {}", report::age(status.uptime_us)),
        report::count(status.clients, "client"),
        report::count(status.objects, "object"),
        format!("pid {}", status.pid),
    ];
    let name = report::escape(&format!("brokerd {}  ", status.version));
    Line::from(vec![name.bold(), report::escape(&facts.join("  ")).into()])
}

fn memory_line(reading: &Reading, width: u16) -> Line<'static> {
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
    Line::from(vec![
        "memory ".bold(),
        "█".repeat(filled).fg(colour),
        "░".repeat(gauge - filled).dim(),
        Span::from(format!(" {used} of {budget} ({:.0}%)", 100.0 * share)),
        waiting.red().bold(),
        Span::from(format!("  live {live}  resident {resident}")),
    ])
}

/// The summary and every row, for a pipe or a file.
pub fn plain_text(trends: &Trends, choice: &Choice) -> String {
    let reading = &trends.reading;
    let mut text = format!("{}\n{}\n", daemon_line(reading), memory_line(reading, u16::MAX));
    for pane in choice.panes(trends) {
        let shown = pane.columns.iter().enumerate().filter(|(_, c)| c.kind != Kind::Sparkline);
        let (places, columns): (Vec<usize>, Vec<&Column>) = shown.unzip();
        let headings = columns.iter().map(|column| column.heading.to_owned()).collect();
        let rows = (0..pane.len).map(|row| places.iter().map(|&at| pane.cell(row, at)).collect());
        let rows: Vec<Vec<_>> = [headings].into_iter().chain(rows).collect();
        let right_aligned: Vec<_> = columns.iter().map(|c| c.kind == Kind::Number).collect();
        text += &format!("\n{}\n{}", pane.title, report::align(&rows, &right_aligned));
    }
    text
}
