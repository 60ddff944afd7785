//! Aligned columns. Every cell is escaped here, so no command can forget to.

use unicode_width::UnicodeWidthStr;

use super::escape;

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
        let widths: [usize; N] = std::array::from_fn(|column| {
            self.rows.iter().map(|row| row[column].width()).max().unwrap_or(0)
        });
        let line = |row: &[String; N]| {
            let cells: [String; N] = std::array::from_fn(|column| {
                let (cell, gap) = (&row[column], " ".repeat(widths[column] - row[column].width()));
                if self.right_aligned[column] { gap + cell } else { format!("{cell}{gap}") }
            });
            format!("{}\n", cells.join("  ").trim_end())
        };
        self.rows.iter().map(line).collect()
    }
}

/// Labels and their values, one pair to a line.
pub fn fields<'a>(pairs: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let table = Table { right_aligned: [false; 2], rows: Vec::new() };
    table.render(pairs.into_iter().map(|(label, value)| [label.to_owned(), value]))
}
