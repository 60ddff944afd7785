use std::fs;

use crate::harness::{Running, closed_pipe};
use crate::support::Daemon;

/// What bash offers for the last of `words`.
fn complete(daemon: &Daemon, words: &str) -> String {
    let program = words.split(' ').next().unwrap();
    daemon.file("completions", daemon.run(&format!("completions bash {program}")).ok());
    let script = format!(
        "source ./completions; COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
         _{program} {program} ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo -n ${{COMPREPLY[*]}}"
    );
    Running::start(daemon.command("bash").args(["-c", &script])).finish().ok()
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let daemon = Daemon::start();
    assert_eq!(complete(&daemon, "brokerctl metr"), "metrics");
    assert_eq!(complete(&daemon, "brokerctl queue create --max-att"), "--max-attempts");
    assert_eq!(complete(&daemon, "brokerctl top --sort d"), "depth");
    assert_eq!(complete(&daemon, "brokerd --arena"), "--arena-size");
}

#[test]
fn completions_need_no_daemon_and_no_reader() {
    let daemon = Daemon::start();
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let script = daemon.run(&format!("--socket absent.sock completions {shell}")).ok();
        assert!(script.contains("max-attempts"), "{shell}");
    }
    Running::writing_to(&mut daemon.ctl("completions zsh"), closed_pipe()).finish().ok();
    daemon.run("completions csh").exits(2, &["csh", "bash"]);
}

#[test]
fn there_is_a_man_page_for_every_command() {
    let daemon = Daemon::start();
    daemon.run("man share/man").ok();
    let page = |path: &str| {
        let roff = fs::read_to_string(daemon.directory().join("share/man").join(path)).unwrap();
        roff.replace("\\-", "-")
    };
    assert!(page("man1/brokerd.1").contains("--arena-size"));
    assert!(page("man1/brokerctl.1").contains("brokerctl-put(1)"));
    let create = page("man1/brokerctl-queue-create.1");
    for text in ["brokerctl queue create", "--max-items", "--socket"] {
        assert!(create.contains(text), "{create}");
    }
    daemon.file("plain", "");
    daemon.run("man plain").exits(2, &["plain/man1"]);
}
