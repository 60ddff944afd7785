//! What the daemon does about signals, core dumps and clients that give up.

use std::io::Write;
use std::os::unix::net::UnixStream;

use brokerd_protocol::{Hello, Request, VERSION};

use crate::kit::*;

#[test]
fn a_client_that_gives_up_connecting_is_not_logged_as_a_shortage() {
    let daemon = Daemon::start();
    daemon.process.pause();
    let mut hello = Vec::new();
    Request::Hello(Hello { version: VERSION, map: true, ..Hello::default() }).encode(1, &mut hello);
    UnixStream::connect(&daemon.socket).unwrap().write_all(&hello).unwrap();
    daemon.process.signal(Signal::CONT);
    assert_eq!(daemon.client().status().unwrap().clients, 1);
    assert!(!daemon.log().contains("WARN"), "{}", daemon.log());
}

#[test]
fn connecting_to_a_paused_daemon_can_be_interrupted() {
    let daemon = Daemon::start();
    daemon.process.pause();
    let options = Client::options().socket(&daemon.socket);
    fails(Cancelled, options.interrupt(|| Err(Error::new(Cancelled, "enough"))).connect());
}

#[test]
fn no_shared_memory_goes_into_a_core_dump() {
    let daemon = Daemon::with_config("");
    let client = daemon.client();
    client.queue("jobs").unwrap().put(b"secret").unwrap();
    let maps = fs::read_to_string(format!("/proc/{}/smaps", client.status().unwrap().pid)).unwrap();
    let mappings: Vec<_> = maps.split("/memfd:brokerd-").skip(1).collect();
    for name in ["arena", "journal", "rings"] {
        assert!(mappings.iter().any(|mapping| mapping.starts_with(name)), "no {name}");
    }
    for mapping in mappings {
        let flags = mapping.lines().find(|line| line.starts_with("VmFlags:")).unwrap();
        assert!(flags.contains(" dd"), "{}", mapping.lines().next().unwrap());
    }
}

#[test]
fn a_schedulers_warnings_do_not_end_it() {
    let daemon = Daemon::with_config("");
    let client = daemon.client();
    let process = client.status().unwrap().pid;
    for signal in [Signal::USR1, Signal::USR2] {
        daemon.process.signal(signal);
        let pid = rustix::process::Pid::from_raw(process as i32).unwrap();
        rustix::process::kill_process(pid, signal).unwrap();
    }
    // This goes through both processes.
    daemon.reload("");
    assert_eq!(client.status().unwrap().pid, process);
}
