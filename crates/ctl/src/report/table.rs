//! Aligned columns. Every cell is escaped here, so no command can forget to.

use unicode_width::UnicodeWidthStr;

use super::text::escape;

pub struct Table<const N: usize> {
    right_aligned: [bool; N],
    rows: Vec<[String; N]>,
}

impl<const N: usize> Table<N> {
    /// A heading that starts with `>` aligns its column to the right.
    pub fn new(headings: [&str; N]) -> Self {
        Self {
            right_aligned: headings.map(|heading| heading.starts_with('>')),
            rows: vec![headings.map(|heading| heading.trim_start_matches('>').to_owned())],
        }
    }

    pub fn render(mut self, rows: impl IntoIterator<Item = [String; N]>) -> String {
        self.rows.extend(rows.into_iter().map(|row| row.map(|cell| escape(&cell))));
        align(&self.rows, &self.right_aligned)
    }
}

/// Lines up cells that have been escaped.
pub fn align(rows: &[impl AsRef<[String]>], right_aligned: &[bool]) -> String {
    let width_of = |column: usize| rows.iter().map(|row| row.as_ref()[column].width()).max();
    let widths: Vec<_> = (0..right_aligned.len()).filter_map(width_of).collect();
    let pad = |(column, cell): (usize, &String)| {
        let gap = " ".repeat(widths[column] - cell.width());
        if right_aligned[column] { gap + cell } else { format!("{cell}{gap}") }
    };
    let line = |row: &[String]| row.iter().enumerate().map(pad).collect::<Vec<_>>().join("  ");
    rows.iter().map(|row| format!("{}\n", line(row.as_ref()).trim_end())).collect()
}

/// Labels and their values, one pair to a line.
pub fn fields<'a>(pairs: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let table = Table { right_aligned: [false; 2], rows: Vec::new() };
    table.render(pairs.into_iter().map(|(label, value)| [label.to_owned(), value]))
}
