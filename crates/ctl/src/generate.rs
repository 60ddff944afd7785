//! `completions` and `man`, made from the definitions that parse the arguments.

use std::path::{Path, PathBuf};
use std::{fs, io};

use clap::{Args, Command, CommandFactory, ValueEnum};
use clap_complete::Shell;
use clap_mangen::Man;

use super::failure::{Context, Result};
use super::global;
use brokerd_command::Arguments;

#[derive(Clone, Copy, ValueEnum)]
enum Program {
    Brokerctl,
    Brokerd,
}

#[derive(Args)]
pub struct Completions {
    /// The shell
    shell: Shell,
    /// The command to complete
    #[arg(default_value = "brokerctl")]
    program: Program,
}

impl Completions {
    pub fn run(self, brokerctl: Command) -> Result<()> {
        let mut command = match self.program {
            Program::Brokerctl => brokerctl,
            Program::Brokerd => Arguments::command(),
        };
        // The generator would panic on a closed pipe.
        let (name, mut script) = (command.get_name().to_owned(), Vec::new());
        clap_complete::generate(self.shell, &mut command, name, &mut script);
        global::print(&script)
    }
}

#[derive(Args)]
pub struct ManPages {
    /// Where to put man1, such as ~/.local/share/man
    directory: PathBuf,
}

impl ManPages {
    pub fn run(self, brokerctl: Command) -> Result<()> {
        let directory = self.directory.join("man1");
        for command in [brokerctl, Arguments::command()] {
            let mut command = command.disable_help_subcommand(true);
            command.build();
            fs::create_dir_all(&directory)
                .and_then(|()| write_pages(&command, &directory))
                .cannot(format_args!("write to {directory:?}"))?;
        }
        Ok(())
    }
}

/// Writes the page of `command`, and one for each command under it.
fn write_pages(command: &Command, directory: &Path) -> io::Result<()> {
    Man::new(command.clone())
        .title(command.get_display_name().unwrap_or(command.get_name()).to_uppercase())
        // An empty date would be left out, and the source would take its place.
        .date(" ")
        .source(concat!("brokerd ", env!("CARGO_PKG_VERSION")))
        .generate_to(directory)?;
    command.get_subcommands().try_for_each(|command| write_pages(command, directory))
}
