//! `daemons`: the private daemons that Python has started for this user.
//!
//! They are found in `/proc`. Connecting would make this command a client, and so keep them alive.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::Serialize;

use super::failure::{Context, Result};
use super::global::Global;
use super::report::Table;

#[derive(Serialize)]
struct PrivateDaemon {
    socket: String,
    pid: u32,
    started_by: String,
    #[serde(skip)]
    parent: u32,
}

pub fn list(global: &Global) -> Result<()> {
    let processes = fs::read_dir("/proc").cannot("list the processes in /proc")?;
    let sockets = fs::read("/proc/net/unix").cannot("list the sockets in /proc/net/unix")?;
    let sockets = String::from_utf8_lossy(&sockets);
    // A daemon in another network namespace is out of reach.
    let is_reachable = |daemon: &PrivateDaemon| {
        sockets.lines().any(|line| line.rsplit(' ').next() == Some(&daemon.socket))
    };
    let mut daemons: Vec<_> =
        processes.filter_map(|entry| examine(&entry.ok()?.path())).filter(is_reachable).collect();
    // A supervisor has the same command line as its daemon.
    let supervisors: Vec<_> = daemons.iter().map(|daemon| daemon.parent).collect();
    daemons.retain(|daemon| !supervisors.contains(&daemon.pid));

    global.report(&daemons, || {
        let rows = daemons.iter().map(|daemon| {
            [daemon.socket.clone(), daemon.pid.to_string(), daemon.started_by.clone()]
        });
        Table::new(["SOCKET", ">PID", "STARTED BY"]).render(rows)
    })
}

fn examine(process: &Path) -> Option<PrivateDaemon> {
    let pid = process.file_name()?.to_str()?.parse().ok()?;
    let is_ours = process.metadata().ok()?.uid() == rustix::process::geteuid().as_raw();
    if !is_ours || fs::read(process.join("comm")).ok()? != b"brokerd\n" {
        return None;
    }
    let status = fs::read_to_string(process.join("status")).ok()?;
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())?;
    let command = fs::read(process.join("cmdline")).ok()?;
    let command = String::from_utf8_lossy(&command);
    command.split('\0').collect::<Vec<_>>().windows(4).find_map(|arguments| {
        let [label, "--private", "--socket", socket] = *arguments else { return None };
        let started_by = label.strip_prefix("brokerd for ")?.into();
        Some(PrivateDaemon { socket: socket.into(), pid, started_by, parent })
    })
}
