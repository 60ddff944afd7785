//! The terminal, which is as it was once the `Screen` is dropped.

use std::io::{self, BufWriter, Stdout, Write};

use ratatui::backend::TermionBackend;
use ratatui::style::Color;
use ratatui::{Frame, Terminal};
use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcsetattr};

const ENTER_ALTERNATE_SCREEN: &str = "\x1b[?1049h\x1b[2J";
const LEAVE_ALTERNATE_SCREEN: &str = "\x1b[?1049l";

pub struct Screen {
    terminal: Terminal<TermionBackend<BufWriter<Stdout>>>,
    modes_before: Termios,
    has_colour: bool,
}

impl Screen {
    pub fn enter() -> io::Result<Self> {
        let screen = Self {
            terminal: Terminal::new(TermionBackend::new(BufWriter::new(io::stdout())))?,
            modes_before: tcgetattr(io::stdout())?,
            has_colour: std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
        };
        // Not raw mode: Ctrl-C and Ctrl-Z stay signals.
        let mut modes = screen.modes_before.clone();
        modes.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
        tcsetattr(io::stdout(), OptionalActions::Now, &modes)?;
        io::stdout().write_all(ENTER_ALTERNATE_SCREEN.as_bytes())?;
        Ok(screen)
    }

    pub fn draw(&mut self, render: impl FnOnce(&mut Frame<'_>)) -> io::Result<()> {
        self.terminal.draw(|frame| {
            render(frame);
            if !self.has_colour {
                frame.buffer_mut().content.iter_mut().for_each(|cell| cell.fg = Color::Reset);
            }
        })?;
        Ok(())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = io::stdout().write_all(LEAVE_ALTERNATE_SCREEN.as_bytes());
        let _ = self.terminal.show_cursor();
        let _ = tcsetattr(io::stdout(), OptionalActions::Now, &self.modes_before);
    }
}
