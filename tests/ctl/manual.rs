use std::env;
use std::path::Path;

use crate::harness::{BROKERCTL, Running};
use crate::support::Daemon;

#[test]
fn the_manuals_examples_run_and_print_what_their_comments_say() {
    let daemon = Daemon::start();
    let binaries = Path::new(BROKERCTL).parent().unwrap();
    let path = format!("{}:{}", binaries.display(), env::var("PATH").unwrap());
    let pages =
        concat!(include_str!("../../docs/cli.md"), include_str!("../../docs/monitoring.md"));
    let examples: Vec<_> = pages.split("```sh\n").skip(1).collect();
    assert!(!examples.is_empty());
    for example in examples {
        let (script, _) = example.split_once("```").unwrap();
        let mut shell = daemon.command("sh");
        shell.env("PATH", &path).env("HOME", daemon.directory());
        let run = Running::start(shell.args(["-ec", script])).finish();
        let output = String::from_utf8(run.exits(0, &[]).stdout).unwrap();
        for promised in script.lines().filter_map(|line| line.strip_prefix("# ")) {
            assert!(output.contains(promised), "{script}\nprinted {output}");
        }
    }
}
