//! `brokerd --salvage`: puts a sound log in place of each damaged one, which is set aside.

use std::fmt::Write;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::loading::explain;
use super::{StateDir, worker};
use crate::server::Error;
use crate::server::error::Context;
use brokerd_log::{self as log, Catalog, Directory, ReadError};

/// Returns what to tell the operator.
pub fn salvage(path: &Path) -> Result<String, Error> {
    let owner = fs::metadata(path).cannot(format!("find the state directory {path:?}"))?.uid();
    if owner != rustix::process::geteuid().as_raw() {
        return Err(Error::new(format!(
            "{path:?} belongs to user {owner}, who could not use what another user salvages; run \
             this as that user"
        )));
    }
    let state_dir = StateDir::lock(path)?;
    let mut text = String::new();
    for path in state_dir.logs()? {
        match Catalog::verify(Directory::new(path.clone())) {
            Ok(_) => {}
            Err(
                error @ (ReadError::Damaged { .. } | ReadError::Newer { may_be_damage: true, .. }),
            ) => {
                text += &format!("{error}\n{}", rebuild(&state_dir.path, &path)?);
            }
            Err(error) => return Err(explain(&state_dir.path, &error)),
        }
    }
    Ok(if text.is_empty() { format!("nothing in {path:?} is damaged\n") } else { text })
}

fn rebuild(state_dir: &Path, path: &Path) -> Result<String, Error> {
    let explain = |error| explain(state_dir, &error);
    let mut damaged = Catalog::read_around_damage(Directory::new(path.into())).map_err(explain)?;
    let mut asides = (1..).map(|number| path.with_extension(format!("damaged-{number}")));
    let aside = asides.find(|aside| !aside.exists()).unwrap_or_default();

    // The new log is built where the old one will lie, and one step swaps the two.
    log::create_directory(&aside).cannot(format!("make {aside:?}"))?;
    let mut fresh =
        worker::continue_log(Catalog::read(Directory::new(aside.clone())).map_err(explain)?);
    let swapped = log::salvage(&mut damaged, &mut fresh).and_then(|made_up| {
        renameat_with(CWD, path, CWD, &aside, RenameFlags::EXCHANGE)?;
        Ok(made_up)
    });
    if swapped.is_err() {
        let _ = fs::remove_dir_all(&aside);
    }
    let made_up = swapped.cannot(format!("write the salvaged log to {aside:?}"))?;
    let parent = path.parent().unwrap_or(path);
    File::open(parent).and_then(|parent| parent.sync_all()).cannot(format!("sync {parent:?}"))?;

    let mut text = String::new();
    for run in &damaged.missing {
        let _ = match (run.start(), run.end()) {
            (first, last) if first == last => writeln!(text, "segment {first} is missing"),
            (first, last) => writeln!(text, "segments {first} to {last} are missing"),
        };
    }
    for gap in &damaged.gaps {
        let _ = writeln!(text, "left out {gap}");
    }
    for name in made_up {
        let _ = writeln!(text, "the messages of a queue whose name was lost are in {name:?}");
    }
    let messages = damaged.index.count();
    Ok(text + &format!("salvaged {messages} messages; the damaged files are now in {aside:?}\n"))
}
