//! The terminal, which is as it was once the `Screen` is dropped.

use std::io::{self, Write};

use console::truncate_str;
use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

/// Switches to the alternate screen, clears it, hides the cursor and stops lines from wrapping.
const ENTER: &str = "\x1b[?1049h\x1b[2J\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?1049l\x1b[?25h";

pub struct Screen {
    modes_before: Termios,
    /// The columns and rows of the last drawing, and its lines.
    size: (u16, u16),
    shown: Vec<String>,
}

impl Screen {
    pub fn enter() -> io::Result<Self> {
        let screen = Self { modes_before: tcgetattr(io::stdout())?, size: (0, 0), shown: vec![] };
        // Not raw mode: Ctrl-C and Ctrl-Z stay signals.
        let mut modes = screen.modes_before.clone();
        modes.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
        tcsetattr(io::stdout(), OptionalActions::Now, &modes)?;
        write(ENTER)?;
        // By itself, console would drop bold and dim too under `NO_COLOR`.
        console::set_colors_enabled(true);
        Ok(screen)
    }

    /// `render` gets the width and the height, and returns a line for each row. Only the lines
    /// that have changed are written, cut to the width.
    pub fn draw(&mut self, render: impl FnOnce(u16, u16) -> Vec<String>) -> io::Result<()> {
        let size = tcgetwinsize(io::stdout())?;
        let (width, height) = (size.ws_col, size.ws_row);
        if self.size != (width, height) {
            (self.size, self.shown) = ((width, height), Vec::new());
        }
        let (lines, mut output) = (render(width, height), String::new());
        for (row, line) in lines.iter().enumerate().take(height.into()) {
            if self.shown.get(row) != Some(line) {
                // Go to the row's start, and erase the row.
                output += &format!("\x1b[{};1H\x1b[2K", row + 1);
                output += &truncate_str(line, width.into(), "");
            }
        }
        self.shown = lines;
        write(&output)
    }
}

fn write(text: &str) -> io::Result<()> {
    io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush())
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = write(LEAVE);
        let _ = tcsetattr(io::stdout(), OptionalActions::Now, &self.modes_before);
    }
}
